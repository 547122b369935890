"""slidelake turns whole-slide images into a store of patch embeddings, and into validated patient-level models."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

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
os.environ.setdefault("LANCE_IO_CORE_RESERVATION", "0")  # otherwise Lance computes on only one core of two


def open(
    uri: str | os.PathLike[str] | None = None,
    *,
    address: str | None = None,
    cpus: int | None = None,
    gpus: int | None = None,
    autoscale: bool = False,
    memory_gb: float | None = None,
    scratch: str | os.PathLike[str] | None = None,
    ray: bool = True,
) -> Lake:
    """Open a lake. A new one is created when slides, features or labels are first added to it.

    Parameters
    ----------
    uri : str or path, optional
        A folder or an `s3://` prefix. By default `$SLIDELAKE_LAKE`, or else `./lake`.
    address : str, optional
        The Ray cluster to work on. By default `$RAY_ADDRESS`, or else a private Ray that starts and stops with each
        call that needs one. If your program has called `ray.init`, that Ray is used and left running.
    cpus, gpus : int, optional
        Use at most this many cores and GPUs. By default, all of them.
    autoscale : bool, default=False
        Ask the cluster for `gpus` even if it does not have them yet, and wait.
    memory_gb : float, optional
        The memory for bags on each machine. By default, half of what is free.
    scratch : str or path, optional
        A folder on each machine's own disk, for copies of slides and for bags that exceed memory.
    ray : bool, default=True
        If false, work in this process, on one device. That starts sooner, but a slide that crashes ends the process.

    Returns
    -------
    Lake
        The lake, with a method for each command.

    Examples
    --------
    >>> import slidelake
    >>> lake = slidelake.open("lake", ray=False)
    """
    from slidelake.lake import Lake

    return Lake(
        uri or os.environ.get("SLIDELAKE_LAKE") or "lake",
        address=address,
        cpus=cpus,
        gpus=gpus,
        autoscale=autoscale,
        memory_gb=memory_gb,
        scratch=scratch,
        ray=ray,
    )
