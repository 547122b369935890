"""Relations that Python computes while DuckDB reads them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset

Scan = Callable[[list[str], pc.Expression | None], Iterable[pa.Table | pa.RecordBatch]]
"""Gives these columns of the rows that pass this filter."""


@dataclass(frozen=True)
class _Scanner:
    """Stands in for Arrow's scanner, so that only DuckDB's threads run a scan.

    Python aborts or hangs if a thread calls it while it shuts down. DuckDB waits for its own threads before then.
    Arrow's scanner reads ahead on another, which goes on after a query has all the rows that it wants.
    """

    reader: pa.RecordBatchReader

    def to_reader(self) -> pa.RecordBatchReader:
        return self.reader


class Source(pyarrow.dataset.Dataset):
    """DuckDB hands any Arrow dataset the columns and the filter that it wants. Rows are made only when it pulls."""

    def __init__(self, fields: Iterable[pa.Field], scan: Scan) -> None:
        self._schema, self._scan = pa.schema(fields), scan

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def scanner(self, columns: Sequence[str] | None = None, filter: pc.Expression | None = None, **_: Any) -> _Scanner:
        schema = pa.schema(map(self.schema.field, columns)) if columns else self.schema
        parts = self._scan(schema.names, filter)
        batches = (batch for part in parts for batch in pa.table(part).cast(schema).to_batches())
        return _Scanner(pa.RecordBatchReader.from_batches(schema, batches))
