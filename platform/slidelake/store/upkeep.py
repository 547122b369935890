"""Checking a lake, and keeping it compact."""

import datetime
from collections import Counter
from collections.abc import Iterator

import numpy as np

from slidelake import remote
from slidelake.store.runs import read_runs
from slidelake.store.search import build_index
from slidelake.store.store import Contents, Store
from slidelake.store.table import Table
from slidelake.store.vectors import FRAGMENT_BYTES, as_matrix

_APPENDED = ("clusters", "fits", "runs", "predictions", "metrics", "patch_scores")


def check(store: Store) -> list[str]:
    """Read everything that is stored, and say what is wrong with it."""
    problems = []
    for table in store.tables():
        try:
            if (dataset := table.open()) is not None:
                dataset.validate()
                for tag in dataset.tags.list():
                    dataset.checkout_version(tag).validate()
        except (OSError, ValueError) as error:
            problems.append(f"{table.uri} is damaged ({error}). Restore it from a backup.")
    if problems:
        return problems
    slides = store["slides"].read(["cohort", "slide"]).to_pydict().values()
    problems += [
        f"{key[1]} is in {key[0]} {n} times." for key, n in Counter(zip(*slides, strict=True)).items() if n > 1
    ]
    for extractor in store.extractors().values():
        problems += [f"{extractor.name}: {problem}" for problem in _check_vectors(store.contents(extractor))]
    return problems


def _check_vectors(contents: Contents) -> Iterator[str]:
    entries = [*contents.current.values(), *contents.stale.values()]
    if (rows := contents.dataset.count_rows()) != (expected := sum(entry.patches for entry in entries)):
        yield f"it has {rows:,} rows, but its slides have {expected:,} patches. Remove the extractor and embed again."
    for entry in entries:
        try:
            table = contents.table.slide(contents.dataset, entry, ["revision", "patch", "embedding"])
            whole = np.array_equal(table["patch"], np.arange(entry.patches))
            whole &= table["revision"].unique().to_pylist() == [entry.revision]
            cause = "are not whole" if not whole else None
            cause = cause or (None if np.isfinite(as_matrix(table["embedding"])).all() else "are not finite")
        except (OSError, ValueError):
            cause = "cannot be read"
        if cause:
            yield f"the vectors of {entry.slide} in {entry.cohort} {cause}. Remove them and embed again."


def compact(store: Store, *, grace: datetime.timedelta, index: bool) -> int:
    """Drop stale vectors, merge small fragments, and free old versions. Returns the bytes freed.

    Runs' snapshots stay, and so does whatever was current within `grace`, which a query may still be reading.
    """
    before = _size(store)
    store.follow_patients()
    for extractor in store.extractors().values():
        _drop_stale(store.contents(extractor))
        repack(store.contents(extractor), index=index)
    if not grace:  # nothing is running, so a snapshot with no run is one that a killed run left
        store.release(but=[run.record["snapshot"] for run in read_runs(store)])
    for name in _APPENDED:
        merge_fragments(store[name])
    for table in store.tables():
        forget_versions(table, grace)
    return before - _size(store)


def _drop_stale(contents: Contents) -> None:
    stale = contents.stale
    contents.table.commit(drop=stale, only_if=lambda ledger: all(ledger.get(key) == stale[key] for key in stale))


def merge_fragments(table: Table) -> None:
    if (dataset := table.open()) is not None:
        dataset.optimize.compact_files(materialize_deletions_threshold=0)


def repack(contents: Contents, *, index: bool = False) -> None:
    """Rewrite the fragments that have lost rows and, if there are several, the small ones."""
    indexed = bool(contents.dataset.describe_indices())
    fragments = contents.dataset.get_fragments()
    holed = {it.fragment_id for it in fragments if it.num_deletions}
    small = {it.fragment_id for it in fragments if 2 * contents.table.dim * it.physical_rows < FRAGMENT_BYTES / 4}
    chosen = holed | small if len(holed | small) > 1 else holed
    entries = [entry for entry in (contents.current | contents.stale).values() if entry.fragment in chosen]
    contents.table.rewrite(contents.dataset, sorted(entries, key=lambda entry: (entry.fragment, entry.start)))
    if index or (indexed and entries):
        build_index(contents.table)


def forget_versions(table: Table, grace: datetime.timedelta) -> None:
    if (dataset := table.open()) is None:
        return
    cutoff = datetime.datetime.now() - grace
    settled = [version["version"] for version in dataset.versions() if version["timestamp"] <= cutoff]
    if superseded := sorted(settled)[:-1]:
        dataset.cleanup_old_versions(versions=superseded, error_if_tagged_old_versions=False)


def _size(store: Store) -> int:
    return sum(info.size for table in store.tables() for info in remote.list_files(table.uri))
