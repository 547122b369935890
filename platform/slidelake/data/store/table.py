"""One Lance table, safe for many writers."""

import functools
import itertools
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import lance
import pyarrow as pa
import pyarrow.compute as pc
from lance.commit import CommitConflictError
from lance.fragment import write_fragments

from slidelake._util import remote
from slidelake.errors import InputError

T = TypeVar("T")

FORMAT_VERSION = 1
_FORMAT_KEY = b"slidelake_format"
_FROM_LANCE = "External error: "


class Table:
    """A Lance table that is created when it is first written to, or one version of it that is only read."""

    def __init__(self, root: str, name: str, schema: pa.Schema, version: int | None = None) -> None:
        """Name a table. With a `version`, it is read as it was then; 0 is from before it existed."""
        self.root = remote.resolve(root)
        self.name = name
        self.uri = f"{self.root}/{name}.lance"
        self.schema = schema.with_metadata({_FORMAT_KEY: str(FORMAT_VERSION)})
        self._version = version
        self._dataset: lance.LanceDataset | None = None

    def open(self) -> lance.LanceDataset | None:
        """Return the latest or the chosen version, or None if the table does not exist."""
        if self._version == 0:
            return None
        if self._dataset is not None:
            # Checking a version out shares the caches, and leaves earlier readers on theirs.
            if not self._version:
                self._dataset = self.reading(functools.partial(_latest, self._dataset))
            return self._dataset
        try:
            dataset = lance.dataset(self.uri, version=self._version, storage_options=remote.lance_options(self.uri))
        except ValueError as error:
            if "was not found" in str(error) and not self._version:
                return None
            raise OSError(f"{self.uri} cannot be read: {cause_of(error)}") from None
        stored = (dataset.schema.metadata or {}).get(_FORMAT_KEY)
        if stored is None:
            raise InputError(f"{self.uri} was not written by slidelake. Give the lake a folder of its own.")
        if int(stored) > FORMAT_VERSION:
            raise InputError(f"{self.uri} has format {int(stored)}, which is too new. Upgrade slidelake.")
        self._dataset = dataset
        return dataset

    def create(self, rows: pa.Table | None = None) -> lance.LanceDataset:
        """Open the table, making it first if need be, with any `rows`."""
        if (dataset := self.open()) is None:
            self._require_writable()
            options = remote.lance_options(self.uri)
            try:
                fragments = write_fragments(rows, self.uri, mode="create", storage_options=options) if rows else []
                # `write_dataset` would try again after losing a race, and empty the winner's table.
                first = lance.LanceOperation.Overwrite(self.schema, fragments)
                lance.LanceDataset.commit(self.uri, first, read_version=0, max_retries=0, storage_options=options)
            except (OSError, CommitConflictError):
                if self.open() is None:  # otherwise another writer made it first
                    raise
            dataset = self.open()
        assert dataset is not None
        return dataset

    def reading(self, read: Callable[[], T]) -> T:
        """Call `read`, waiting out an outage. Other failures are OSErrors, even Lance's ArrowInvalid."""

        def attempt() -> T:
            try:
                return read()
            except pa.ArrowInvalid as error:
                if not str(error).startswith(_FROM_LANCE):
                    raise
                if cause_of(error).startswith("KeyboardInterrupt"):  # Lance passes Ctrl-C on only as text
                    raise KeyboardInterrupt from None
                raise OSError(f"{self.uri} cannot be read: {cause_of(error)}") from None

        return remote.patiently(attempt, self.uri)

    def read(self, columns: Sequence[str] | None = None, where: pc.Expression | None = None) -> pa.Table:
        """Read rows into memory. A table that does not exist has none."""
        if (dataset := self.open()) is None:
            return self.schema.empty_table().select(columns or self.schema.names)
        return self._read(dataset, columns, where)

    def _read(
        self, dataset: lance.LanceDataset, columns: Sequence[str] | None = None, where: pc.Expression | None = None
    ) -> pa.Table:
        return self.padded(dataset, columns, lambda stored: dataset.to_table(columns=stored, filter=where))

    def padded(
        self, dataset: lance.LanceDataset, columns: Sequence[str] | None, read: Callable[[list[str]], pa.Table]
    ) -> pa.Table:
        """Call `read` for those of the columns that are stored, and fill any newer ones with NULL."""
        names = list(columns or self.schema.names)
        stored = dataset.schema.names
        # Some column must be read, for the number of rows.
        rows = self.reading(lambda: read([name for name in names if name in stored] or stored[:1]))
        for field in (self.schema.field(name) for name in names if name not in stored):
            rows = rows.append_column(field, pa.nulls(len(rows), field.type))
        return rows.select(names)

    def versions(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yield the rows of each version that has not been freed, oldest first."""
        if (dataset := self.open()) is not None:
            for version in dataset.versions():
                yield self._read(dataset.checkout_version(version["version"]), columns)

    def distinct(self, column: str) -> set[Any]:
        """Read the different values in a column."""
        return set(self.read([column])[column].to_pylist())

    def delete(self, where: str | pc.Expression) -> None:
        """Delete rows. Lance keeps the condition on disk, so it must never name a patient."""
        if (dataset := self.open()) is not None:
            dataset.delete(where)

    def rows(self, values: Iterable[Mapping[str, Any]]) -> pa.Table:
        """Return dictionaries as rows with this table's columns. Nothing is stored."""
        return pa.Table.from_pylist(list(values), schema=self.schema)

    def append(self, rows: pa.Table) -> None:
        """Add rows in one commit."""
        self._require_writable()
        if rows.num_rows:
            lance.write_dataset(rows.cast(self.schema), self._widened(), mode="append")

    def _widened(self) -> lance.LanceDataset:
        """Open the table, adding as NULL any columns that are newer than it. No row is rewritten."""
        for attempt in itertools.count():
            dataset = self.create()
            if not (lacking := [field for field in self.schema if field.name not in dataset.schema.names]):
                break
            self._require_writable()
            try:
                # On a handle of its own, since this moves the handle on, and readers hold the other.
                dataset.checkout_version(dataset.version).add_columns(pa.schema(lacking))
            except (OSError, CommitConflictError):
                if self.create().version == dataset.version:  # otherwise another writer came first
                    raise
                _back_off(attempt)
        return dataset

    def change(self, edit: Callable[[pa.Table], pa.Table]) -> None:
        """Replace all the rows of a small table with `edit` of them. `edit` runs again if another writer won."""

        def plan(dataset: lance.LanceDataset) -> lance.LanceOperation.BaseOperation | None:
            before = self._read(dataset)
            after = edit(before).cast(self.schema)
            if after.equals(before):
                return None
            fragments = write_fragments(after, dataset, mode="overwrite") if after.num_rows else []
            return lance.LanceOperation.Overwrite(self.schema, fragments)

        self.transact(plan)

    def transact(self, plan: Callable[[lance.LanceDataset], lance.LanceOperation.BaseOperation | None]) -> None:
        """Commit what `plan` makes of the latest version, and plan again if that is no longer the latest."""
        self._require_writable()
        for attempt in itertools.count():
            dataset = self.create()
            if (operation := plan(dataset)) is None:
                return
            with suppress(CommitConflictError):
                lance.LanceDataset.commit(dataset, operation, read_version=dataset.version, max_retries=0)
                return
            _back_off(attempt)

    def _require_writable(self) -> None:
        if self._version is not None:
            raise InputError("A snapshot cannot be changed. Use the lake itself.")


def _back_off(attempt: int) -> None:
    time.sleep(random.uniform(0, min(2.0, 0.01 * 2 ** min(attempt, 10))))


def _latest(dataset: lance.LanceDataset) -> lance.LanceDataset:
    return dataset if (latest := dataset.latest_version) == dataset.version else dataset.checkout_version(latest)


def cause_of(error: Exception) -> str:
    """Return Lance's message, without its wrappers and the places in its source."""
    return re.sub(rf"{_FROM_LANCE}|LanceError\(IO\): |Generic N/A error: |, /\S+\.rs:\d+:\d+", "", str(error))
