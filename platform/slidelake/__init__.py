"""Whole-slide images to a queryable store of patch embeddings and validated patient-level models."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from slidelake._util.version import __version__ as __version__

if TYPE_CHECKING:
    from slidelake.lake import Lake

# These libraries read their switches when imported, and the processes that we start inherit them.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_DISABLE_AGENT_HINT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("LANCE_LOG", "error")
os.environ.setdefault("LANCE_IO_CORE_RESERVATION", "0")  # or Lance computes on one core of two


def open(uri: str | os.PathLike[str] | None = None, **resources: Any) -> Lake:
    """Open the lake at a folder or `s3://` prefix; by default `$SLIDELAKE_LAKE`, or else `./lake`.

    Work goes to the Ray cluster at `address` or `$RAY_ADDRESS`; without one, a private local Ray starts.
    `cpus`, `gpus`, `memory_gb`, `scratch`, `autoscale` and `ray` are as the command line's options.
    """
    from slidelake.lake import Lake

    return Lake(uri or os.environ.get("SLIDELAKE_LAKE") or "lake", **resources)
