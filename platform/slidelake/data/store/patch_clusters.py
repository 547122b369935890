"""Patients' K-means clusters, kept under a digest of the patches that they were made from."""

import datetime
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slidelake.data.store.store import Store


def stored_clusterings(store: Store) -> set[str]:
    return set(store["clusters"].read(["clustering"])["clustering"].to_pylist())


def write_clusters(store: Store, slides: Iterable[Mapping[str, Any]]) -> None:
    now = datetime.datetime.now(datetime.UTC)
    store["clusters"].append(store["clusters"].rows({**slide, "time": now} for slide in slides))


def read_clusters(store: Store, clusterings: Collection[str]) -> dict[tuple[str, int], np.ndarray]:
    """Labels, by clustering and slide revision."""
    wanted = pc.field("clustering").isin(pa.array(clusterings, pa.string()))
    rows = store["clusters"].read(["clustering", "revision", "cluster"], where=wanted)
    keys = zip(rows["clustering"].to_pylist(), rows["revision"].to_pylist(), strict=True)
    return {key: labels.values.to_numpy() for key, labels in zip(keys, rows["cluster"], strict=True)}
