"""What studies store: runs with their results, and the fits and K-means clusters that later runs can reuse.

A run's results count from the moment that its row in `runs` is committed.
"""

import datetime
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slidelake.data.store.run_record import RunRecord
from slidelake.data.store.store import Store
from slidelake.data.store.table import Table
from slidelake.errors import unknown

SCORING = "ranked within folds"
FIRST_SCORING = "pooled over folds"
"""These say how a run's metrics were taken. The first release's runs do not record it."""


@dataclass(frozen=True)
class Run:
    """One finished run of a study."""

    id: str
    study: str
    time: datetime.datetime
    key: str
    """This is a digest of all that decides its results."""
    record: RunRecord


def read_runs(store: Store, study: str | None = None) -> list[Run]:
    """Read the runs of one study, or of all, oldest first."""
    rows = store["runs"].read(where=None if study is None else pc.field("study") == study).sort_by("time").to_pylist()
    return [Run(row["run"], row["study"], row["time"], row["key"], json.loads(row["record"])) for row in rows]


def latest_run(store: Store, study: str) -> Run:
    """Read a study's latest run, which must exist."""
    if not (runs := read_runs(store, study)):
        raise unknown("finished study", study, store["runs"].distinct("study"))
    return runs[-1]


def commit_run(store: Store, run: Run, predictions: pa.Table, metrics: pa.Table) -> None:
    """Store a run's results and then the run itself, which makes them visible."""
    store["predictions"].append(predictions)
    store["metrics"].append(metrics)
    row = {"run": run.id, "study": run.study, "time": run.time, "key": run.key, "record": json.dumps(run.record)}
    store["runs"].append(store["runs"].rows([row]))


def finished_fits(store: Store) -> set[str]:
    """Return the keys of all the stored fits."""
    return store["fits"].distinct("fit")


def read_fits(store: Store, keys: Collection[str], columns: list[str]) -> dict[str, dict[str, Any]]:
    """Read these columns of some fits, by key."""
    rows = store["fits"].read(["fit", *columns], where=pc.field("fit").isin(pa.array(keys, pa.string())))
    return {row["fit"]: row for row in reversed(rows.to_pylist())}  # of two racing writers, the first counts


def delete_runs(store: Store, runs: Collection[Run]) -> None:
    """Delete runs with their results, snapshots and patch scores, and the fits that no other run uses."""
    ids = {run.id for run in runs}
    every = read_runs(store)
    kept = [run for run in every if run.id not in ids]
    for run in every:
        if run.id in ids:
            later = [other.time for other in kept if other.study == run.study and other.time > run.time]
            delete_patch_scores(store, run.study, before=min(later, default=None))
    others = {fit for run in kept for fit in run.record["fits"]}
    delete_keys(store["fits"], "fit", {fit for run in runs for fit in run.record["fits"]} - others)
    store.release([run.record["snapshot"] for run in runs], but=[run.record["snapshot"] for run in kept])
    for name in ("predictions", "metrics", "runs"):
        delete_keys(store[name], "run", ids)


def scored_studies(store: Store) -> set[str]:
    """Return the studies that have patch scores. A model from another lake leaves those, but no run."""
    return store["patch_scores"].distinct("study")


def delete_patch_scores(store: Store, study: str, *, before: datetime.datetime | None = None) -> None:
    """Delete a study's patch scores, or only those from before a time."""
    own = pc.field("study") == study
    store["patch_scores"].delete(own if before is None else own & (pc.field("time") < before))


def delete_keys(table: Table, column: str, keys: Iterable[str | int]) -> None:
    """Delete the rows that have one of these digests in a column."""
    if listed := ", ".join(map(repr, keys)):
        table.delete(f"{column} IN ({listed})")


def stored_clusterings(store: Store) -> set[str]:
    """Return the keys of the stored clusterings. Each is a digest of the patches that it was made from."""
    return store["clusters"].distinct("clustering")


def write_clusters(store: Store, slides: Iterable[Mapping[str, Any]]) -> None:
    """Store the cluster of each patch, in a row for each slide."""
    now = datetime.datetime.now(datetime.UTC)
    store["clusters"].append(store["clusters"].rows({**slide, "time": now} for slide in slides))


def read_clusters(store: Store, clusterings: Collection[str]) -> dict[tuple[str, int], np.ndarray]:
    """Read each patch's cluster, by clustering and slide revision."""
    wanted = pc.field("clustering").isin(pa.array(clusterings, pa.string()))
    rows = store["clusters"].read(["clustering", "revision", "cluster"], where=wanted)
    keys = zip(rows["clustering"].to_pylist(), rows["revision"].to_pylist(), strict=True)
    return {key: labels.values.to_numpy() for key, labels in zip(keys, rows["cluster"], strict=True)}
