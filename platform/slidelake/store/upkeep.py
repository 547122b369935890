"""Checking a lake, and keeping it compact."""

import datetime
from collections import Counter
from collections.abc import Iterator

import numpy as np

from slidelake import remote
from slidelake.store.ledger import Entry, is_intact
from slidelake.store.runs import read_runs
from slidelake.store.schemas import TABLES
from slidelake.store.search import build_index, lacks_rows
from slidelake.store.sheets import decode
from slidelake.store.store import Contents, Store, StoredExtractor
from slidelake.store.table import Table
from slidelake.store.vectors import FRAGMENT_BYTES

_APPENDED = ("clusters", "fits", "runs", "predictions", "metrics", "patch_scores")


def check(store: Store) -> list[str]:
    """Read everything that is stored, and say what is wrong with it."""
    problems = [problem for name in TABLES for problem in _check_table(store[name])]
    if problems:
        return problems
    slides = Counter(zip(*store["slides"].read(["cohort", "slide"]).to_pydict().values(), strict=True))
    problems += [f"{slide} is in {cohort} {count} times." for (cohort, slide), count in slides.items() if count > 1]
    for extractor in store.extractors().values():
        problems += _check_table(store.vectors(extractor))
        try:
            if store.vectors(extractor).open() is None:
                problems.append(f"{extractor.name}: its table is missing. Restore it, or embed again.")
            else:
                problems += [f"{extractor.name}: {problem}" for problem in _check_vectors(store.contents(extractor))]
        except (OSError, ValueError):
            problems.append(f"{extractor.name}: its slides cannot be listed. Restore it, or remove the extractor.")
    return problems


def _check_table(table: Table) -> Iterator[str]:
    try:
        if (dataset := table.open()) is None:
            return
        for version in [dataset.version, *dataset.tags.list()]:
            dataset.checkout_version(version).validate()
        if table.name in TABLES:  # vectors are read slide by slide
            for batch in dataset.to_batches(batch_size=16 if table.name == "fits" else None):
                for row in batch.to_pylist() if table.name == "sheets" else ():
                    decode(row)
    except (OSError, ValueError) as error:
        yield f"{table.uri} is damaged ({str(error).split(', /')[0]}). Restore it from a backup."


def _check_vectors(contents: Contents) -> Iterator[str]:
    entries = [*contents.current.values(), *contents.stale.values()]
    if (rows := contents.dataset.count_rows()) != (expected := sum(entry.patches for entry in entries)):
        yield f"it has {rows:,} rows, but its slides have {expected:,} patches. Remove the extractor and embed again."
    for entry in entries:
        if fault := _fault(contents, entry):
            yield f"the vectors of {entry.slide} in {entry.cohort} {fault}. Remove them, and embed or import again."


def _fault(contents: Contents, entry: Entry) -> str | None:
    try:
        rows = contents.table.slide(contents.dataset, entry)
    except (OSError, ValueError):
        return "cannot be read"
    revisions = rows["revision"].unique().to_pylist()
    if revisions != [entry.revision] or not np.array_equal(rows["patch"], np.arange(entry.patches)):
        return "are not whole"
    return None if is_intact(contents.dataset, entry, rows) else "have changed since they were written"


def compact(store: Store, *, grace: datetime.timedelta, index: bool) -> int:
    """Drop stale vectors, merge small fragments, and free old versions. Returns the bytes freed.

    Runs' snapshots stay, and so does whatever was current within `grace`, which a query may still be reading.
    """
    before = _size(store)
    store.follow_patients()
    for extractor in store.extractors().values():
        _drop_stale(store, extractor)
        repack(store.contents(extractor), index=index)
    if not grace:  # nothing is running, so a snapshot with no run is one that a killed run left
        store.release(but=[run.record["snapshot"] for run in read_runs(store)])
    for name in _APPENDED:
        merge_fragments(store[name])
    for table in store.tables():
        forget_versions(table, grace)
    return before - _size(store)


def _drop_stale(store: Store, extractor: StoredExtractor) -> None:
    contents = store.contents(extractor)
    good = store.reassigned(contents, imported=extractor.imported)  # by another writer, just now
    stale = {key: entry for key, entry in contents.stale.items() if entry not in good}
    contents.table.commit(drop=stale, only_if=lambda ledger: all(ledger.get(key) == stale[key] for key in stale))


def merge_fragments(table: Table) -> None:
    if (dataset := table.open()) is not None:
        dataset.optimize.compact_files(materialize_deletions_threshold=0)


def repack(contents: Contents, *, index: bool = False) -> None:
    """Rewrite the fragments that have lost rows and, if there are several, the small ones. Renew any index."""
    indexed = contents.dataset.has_index
    fragments = contents.dataset.get_fragments()
    holed = {it.fragment_id for it in fragments if it.num_deletions}
    small = {it.fragment_id for it in fragments if 2 * contents.table.dim * it.physical_rows < FRAGMENT_BYTES / 4}
    chosen = holed | small if len(holed | small) > 1 else holed
    entries = [entry for entry in (contents.current | contents.stale).values() if entry.fragment in chosen]
    contents.table.rewrite(contents.dataset, sorted(entries, key=lambda entry: (entry.fragment, entry.start)))
    if index or (indexed and lacks_rows(contents.table)):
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
