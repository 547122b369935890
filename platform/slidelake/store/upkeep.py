"""Checking a lake, and keeping it compact."""

import datetime
from collections import Counter
from collections.abc import Iterator

import numpy as np

from slidelake import remote
from slidelake.console import log
from slidelake.errors import counted, some
from slidelake.store import history
from slidelake.store.leases import end_expired_leases
from slidelake.store.ledger import Entry, is_intact
from slidelake.store.runs import read_runs
from slidelake.store.schemas import TABLES
from slidelake.store.search import build_index, lacks_rows
from slidelake.store.sheets import decode
from slidelake.store.store import Contents, Store, StoredExtractor, describe_unlisted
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
    problems += map(describe_unlisted, store.unlisted_tables())
    for extractor in store.extractors().values():
        problems += _check_table(store.vectors(extractor))
        try:
            if store.vectors(extractor).open() is None:
                problems.append(f"{extractor.name}: its table is missing. Restore it, or embed again.")
            else:
                found = [*_check_vectors(store.contents(extractor)), *_check_orphans(store, extractor)]
                problems += [f"{extractor.name}: {problem}" for problem in found]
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


def _check_orphans(store: Store, extractor: StoredExtractor) -> Iterator[str]:
    listed = {(state.cohort, state.slide) for state in history.current_slides(store)}
    orphans: dict[tuple[str, bool], list[str]] = {}
    for entry in history.unused_vectors(store, extractor).orphans:
        orphans.setdefault((entry.cohort, entry.key in listed), []).append(entry.slide)
    for (cohort, is_listed), slides in orphans.items():
        found = f"the vectors of {counted(len(slides), 'slide')} in {cohort} are orphans ({some(sorted(slides))})"
        if is_listed:
            yield (
                f"{found}: the slides table has another file or scale for them, as if it were older. "
                "Add the slides again as they were embedded to get the vectors back, or embed to replace them."
            )
        else:
            yield (
                f"{found}: the slides table does not list them, as if it were older. "
                "Run `slidelake recover` to get them back, or remove those slides."
            )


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
    """Drop the vectors of replaced slides, merge small fragments, and free old versions. Returns the bytes freed.

    Snapshots and leases stay, and so does whatever was current within `grace`, which a query may still be reading.
    """
    before = _size(store)
    history.begin_history(store)
    store.follow_patients()
    for extractor in store.extractors().values():
        _drop_replaced(store, extractor)
        repack(store.contents(extractor), index=index)
    if not grace:  # nothing is running, so a snapshot with no run is one that a killed run left
        store.release(but=[run.record["snapshot"] for run in read_runs(store)])
    end_expired_leases(store)
    for name in _APPENDED:
        merge_fragments(store[name])
    for table in store.tables():
        forget_versions(table, grace)
    return before - _size(store)


def _drop_replaced(store: Store, extractor: StoredExtractor) -> None:
    replaced, orphans = history.unused_vectors(store, extractor)
    store.vectors(extractor).commit(
        drop=[entry.key for entry in replaced],
        only_if=lambda ledger: all(ledger.get(entry.key) == entry for entry in replaced),
    )
    if orphans:
        kept = counted(len(orphans), "slide")
        log.warning("Kept the %s vectors of %s that the slides table does not match. Run check.", extractor.name, kept)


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
