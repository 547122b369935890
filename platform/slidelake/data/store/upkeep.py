"""Compacting a lake, and the leases that keep a long reader's versions from being freed meanwhile."""

import datetime
import os
import re
import secrets
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress

import lance

from slidelake._util import remote
from slidelake._util.console import log
from slidelake.data.store import history
from slidelake.data.store.runs import read_runs
from slidelake.data.store.search import build_index, lacks_rows
from slidelake.data.store.store import Contents, Store, StoredExtractor
from slidelake.data.store.table import Table
from slidelake.data.store.vectors import FRAGMENT_BYTES
from slidelake.errors import counted

_APPENDED = ("clusters", "fits", "runs", "predictions", "metrics", "patch_scores")
LEASE_S = 14 * 24 * 3600
"""A lease is a tag whose name says when it expires, because a reader that is killed cannot end it."""
_LEASE = re.compile(r"lease-\w+-until-(\d+)")


def compact(store: Store, *, grace: datetime.timedelta, index: bool) -> int:
    """Drop the vectors of replaced slides, merge small fragments, and free old versions. Returns the bytes freed.

    Snapshots and leases stay, and so does whatever was current within `grace`, which a query may still be reading.
    """
    before = _size(store)
    history.begin_history(store)
    store.follow_patients()
    for extractor in store.extractors().values():
        drop_replaced(store, extractor)
        repack(store.contents(extractor), index=index)
    if not grace:  # nothing is running, so a snapshot with no run is one that a killed run left
        store.release(but=[run.record["snapshot"] for run in read_runs(store)])
    for name in _APPENDED:
        merge_fragments(store[name])
    for table in store.tables():
        _end_expired_leases(table)
        forget_versions(table, grace)
    return before - _size(store)


def drop_replaced(store: Store, extractor: StoredExtractor) -> None:
    """Remove the vectors of slides that have been replaced. Orphans are kept, with a warning."""
    replaced, orphans = history.unused_vectors(store, extractor)
    store.vectors(extractor).commit(
        drop=[entry.key for entry in replaced],
        only_if=lambda slide_index: all(slide_index.get(entry.key) == entry for entry in replaced),
    )
    if orphans:
        kept = counted(len(orphans), "slide")
        log.warning("Kept the %s vectors of %s that the slides table does not match. Run check.", extractor.name, kept)


def merge_fragments(table: Table) -> None:
    """Merge a table's small fragments, and leave their deleted rows out."""
    if (dataset := table.open()) is not None:
        dataset.optimize.compact_files(materialize_deletions_threshold=0)


def repack(contents: Contents, *, index: bool = False) -> None:
    """Rewrite the fragments that have lost rows and, if there are several, the small ones. Renew any index."""
    indexed = contents.dataset.has_index
    fragments = contents.dataset.get_fragments()
    full_rows = FRAGMENT_BYTES / (2 * contents.table.dim)
    trimmed = {fragment.fragment_id for fragment in fragments if fragment.num_deletions}
    small = {fragment.fragment_id for fragment in fragments if fragment.physical_rows < full_rows / 4}
    chosen = trimmed | small if len(trimmed | small) > 1 else trimmed
    entries = [entry for entry in (contents.current | contents.stale).values() if entry.fragment in chosen]
    contents.table.rewrite(contents.dataset, sorted(entries, key=lambda entry: (entry.fragment, entry.start)))
    if index or (indexed and lacks_rows(contents.table)):
        build_index(contents.table)


def forget_versions(table: Table, grace: datetime.timedelta) -> None:
    """Free the untagged versions that were superseded more than `grace` ago."""
    if (dataset := table.open()) is None:
        return
    cutoff = datetime.datetime.now() - grace
    old = [version["version"] for version in dataset.versions() if version["timestamp"] <= cutoff]
    if superseded := sorted(old)[:-1]:
        dataset.cleanup_old_versions(versions=superseded, error_if_tagged_old_versions=False)


def _size(store: Store) -> int:
    return sum(info.size for table in store.tables() for info in remote.list_files(table.uri))


def lease(holder: object, tables: Iterable[Table]) -> None:
    """Keep these tables' versions while `holder` lives. A user who may only read the lake gets no lease."""
    tag = f"lease-{secrets.token_hex(8)}-until-{int(time.time()) + LEASE_S}"
    datasets = [dataset for table in tables if (dataset := table.open()) is not None]
    weakref.finalize(holder, _end, datasets, tag, os.getpid())
    with suppress(OSError, ValueError):
        for dataset in datasets:
            dataset.tags.create(tag, dataset.version)


def _end(datasets: list[lance.LanceDataset], tag: str, process: int) -> None:
    if os.getpid() == process:  # a forked child has a copy of the holder, and must not call Lance
        for dataset in datasets:
            with suppress(OSError, ValueError):  # a purge may have ended it
                dataset.tags.delete(tag)


def _end_expired_leases(table: Table) -> None:
    if (dataset := table.open()) is not None:
        for tag in dataset.tags.list():
            if (found := _LEASE.fullmatch(tag)) and int(found[1]) < time.time():
                _end([dataset], tag, os.getpid())
