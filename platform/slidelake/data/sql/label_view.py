"""The `labels` relation of one session.

DuckDB takes seconds to plan any query on 20,000 columns, so a wide table shows only those that queries ask for.
"""

import functools
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from slidelake.data.sql.column_use import ColumnUse
from slidelake.data.sql.merged_labels import Labels
from slidelake.data.sql.stream import Source
from slidelake.data.store.schemas import USER_TABLES
from slidelake.data.store.store import Store
from slidelake.data.store.user_tables import StoredTable, decode, patients_by_cohort

ALWAYS_SHOWN = 200
"""This many of each table's columns are always shown, so that DuckDB can suggest one for a typo."""


@dataclass
class _Watch:
    """How queries are to see the labels for a while, and which columns they read meanwhile."""

    reading: int | None = None
    """This chooses among disputed values, as in `Labels.rows`."""
    only: Container[tuple[str, str]] | None = None
    """If given, only these patients have rows."""
    columns: set[str] = field(default_factory=set)


class LabelView:
    """Defines `labels` in a connection, and widens it as queries ask for more columns."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, store: Store) -> None:
        self._connection = connection
        stored = store[USER_TABLES].read(where=pc.field("kind") == "labels")
        rows = zip(stored.drop_columns("parquet").to_pylist(), stored["parquet"], strict=True)
        self._stored = [row | {"parquet": file.as_buffer()} for row, file in rows]  # as bytes, each would be copied
        self._cohorts = patients_by_cohort(store)
        self._asked: set[str] = set()
        self._hidden: set[str] | None = None
        self._watch = _Watch()
        self.shown = Labels([], {})

    def show(self, use: ColumnUse) -> None:
        """Define the relation with these columns, and all that it had before."""
        self._asked |= use.names
        everything = use.star or use.indirect
        if self._hidden is None or self._hidden & self._asked or (self._hidden and everything):
            tables, self._hidden = _decode(self._stored, None if everything else self._asked)
            self.shown = Labels(tables, self._cohorts)
            self._connection.register(
                "_labels", Source(self.shown.fields, functools.partial(_scan, self.shown, self._watch))
            )
            # OFFSET keeps conditions with DuckDB, which then asks for their columns as it does for all others.
            self._connection.execute("CREATE OR REPLACE TEMP VIEW labels AS FROM _labels OFFSET 0")

    @contextmanager
    def watching(
        self, *, reading: int | None = None, only: Container[tuple[str, str]] | None = None
    ) -> Iterator[set[str]]:
        """Yield the set of columns that queries read meanwhile. `_Watch` explains the arguments."""
        self._watch.reading = reading
        self._watch.only = only
        self._watch.columns = set()
        try:
            yield self._watch.columns
        finally:
            self._watch.reading = None
            self._watch.only = None
            self._watch.columns = set()


def _decode(stored: list[dict[str, Any]], asked: set[str] | None) -> tuple[list[StoredTable], set[str]]:
    """Read each table's first columns and those asked for. Also return the names of those left unread."""
    hidden: set[str] = set()

    def wanted(shown: list[str], name: str) -> bool:
        if asked is None or len(shown) < ALWAYS_SHOWN or name.casefold() in asked:
            shown.append(name)
            return True
        hidden.add(name.casefold())
        return False

    return [decode(row, functools.partial(wanted, [])) for row in stored], hidden


def _scan(labels: Labels, watch: _Watch, columns: list[str], where: pc.Expression | None) -> Iterator[pa.Table]:
    assert where is None, "the view's OFFSET holds conditions back"
    watch.columns.update(name for name in columns if name in labels.columns)
    for cohort, patients in labels.patients.items():
        rows = labels.rows(cohort, columns, watch.reading).select(columns)
        yield rows if watch.only is None else rows.filter([(cohort, patient) in watch.only for patient in patients])
