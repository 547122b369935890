"""Keeping the versions that a long reader uses from being freed. A lease is a tag whose name says when it expires."""

import os
import re
import secrets
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress

import lance

from slidelake.data.store.store import Store
from slidelake.data.store.table import Table

LEASE_S = 14 * 24 * 3600
"""A reader that is killed cannot end its lease."""
_LEASE = re.compile(r"lease-\w+-until-(\d+)")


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


def end_expired_leases(store: Store) -> None:
    for table in store.tables():
        if (dataset := table.open()) is not None:
            for tag in dataset.tags.list():
                if (found := _LEASE.fullmatch(tag)) and int(found[1]) < time.time():
                    _end([dataset], tag, os.getpid())
