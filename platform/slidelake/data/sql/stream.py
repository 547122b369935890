"""Relations that Python computes while DuckDB reads them.

DuckDB sees a vector table as float32 and without its stale slides, and only what a query needs is read.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
from pyarrow import fs

from slidelake.data.store.schemas import PATCHES
from slidelake.data.store.slide_index import Entry
from slidelake.data.store.store import Contents
from slidelake.data.store.vectors import as_matrix

_NAMES = list(PATCHES)[: PATCHES.get_field_index("patch")]
_PATCH = list(PATCHES)[: PATCHES.get_field_index("revision")]
_BATCH_BYTES = 16 << 20
_SLIDES_PER_BATCH = 64
Scan = Callable[[list[str], pc.Expression | None], Iterable[pa.Table | pa.RecordBatch]]
"""A scan gives these columns of the rows that pass this filter."""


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
    """A relation whose rows are made only as DuckDB asks for them, with its choice of columns and filter."""

    def __init__(self, fields: Iterable[pa.Field], scan: Scan) -> None:
        self._schema = pa.schema(fields)
        self._scan = scan

    @property
    def schema(self) -> pa.Schema:
        """The relation's columns."""
        return self._schema

    def scanner(self, columns: Sequence[str] | None = None, filter: pc.Expression | None = None, **_: Any) -> _Scanner:
        """Start a scan. DuckDB calls this, as it would for any Arrow dataset."""
        schema = pa.schema(map(self.schema.field, columns)) if columns else self.schema
        parts = self._scan(schema.names, filter)
        batches = (batch for part in parts for batch in pa.table(part).cast(schema).to_batches())
        return _Scanner(pa.RecordBatchReader.from_batches(schema, batches))


def patches(extractors: Sequence[Contents]) -> Source:
    """Return the relation of all these extractors' patches, without their vectors."""

    def scan(columns: list[str], where: pc.Expression | None) -> Iterator[pa.Table | pa.RecordBatch]:
        for contents in extractors:
            yield from _scan_patches(contents, columns, where)

    return Source(_PATCH, scan)


def embeddings(contents: Contents) -> Source:
    """Return the relation of one extractor's vectors. DuckDB refuses float16, so they are float32."""
    return Source([*_PATCH, _vector(contents)], functools.partial(_scan_patches, contents))


def means(contents: Contents) -> Source:
    """Return the relation of each slide's mean vector. Averaging vectors in SQL would take minutes."""
    fields = [*_NAMES, pa.field("patches", pa.int64()), _vector(contents)]
    return Source(fields, functools.partial(_scan_means, contents))


def _vector(contents: Contents) -> pa.Field:
    return pa.field("embedding", pa.list_(pa.float32(), contents.table.dim))


def _narrow(contents: Contents, where: pc.Expression | None) -> tuple[pa.Table, pc.Expression | None]:
    """Return the slides to read, and the filter too if it asks about more than whole slides."""
    try:
        return contents.slides if where is None else contents.slides.filter(where), None
    except pa.ArrowInvalid:
        return _possible(contents.slides, PATCHES.append(_vector(contents)), where), where


def _possible(slides: pa.Table, schema: pa.Schema, where: pc.Expression) -> pa.Table:
    """Return the slides whose names a filter allows. Arrow works that out for files, so each poses as one."""
    if not (names := [field.name for field in _NAMES if field.name in str(where)]):
        return slides
    facts = [
        functools.reduce(operator.and_, (pc.field(name) == value for name, value in row.items()))
        for row in slides.select(names).to_pylist()
    ]
    numbers = list(map(str, range(len(slides))))
    files = pyarrow.dataset.FileSystemDataset.from_paths(
        numbers, schema, pyarrow.dataset.IpcFileFormat(), fs.LocalFileSystem(), facts
    )
    return slides.take(pa.array([int(file.path) for file in files.get_fragments(where)], pa.int64()))


def _in_batches(slides: pa.Table) -> Iterator[pa.Table]:
    return (slides.slice(start, _SLIDES_PER_BATCH) for start in range(0, len(slides), _SLIDES_PER_BATCH))


def _scan_patches(
    contents: Contents, columns: list[str], where: pc.Expression | None
) -> Iterator[pa.Table | pa.RecordBatch]:
    slides, where = _narrow(contents, where)
    if where is None and set(columns) <= set(slides.column_names):  # the slide index alone has the answer
        for batch in _in_batches(slides):
            yield batch.select(columns).take(np.repeat(np.arange(len(batch)), batch["patches"].to_numpy()))
    elif where is None and len(slides) <= _SLIDES_PER_BATCH:
        for row in slides.to_pylist():
            yield contents.table.slide(contents.dataset, Entry(**row), columns)
    elif len(slides):
        if contents.stale or len(slides) < len(contents.current):
            chosen = pc.field("revision").isin(slides["revision"].combine_chunks())
            where = chosen if where is None else where & chosen
        fragments = [contents.dataset.get_fragment(number) for number in slides["fragment"].unique().to_pylist()]

        def scanner(columns: list[str], where: pc.Expression | None) -> lance.LanceScanner:
            rows = _BATCH_BYTES // (4 * contents.table.dim if "embedding" in columns else 128)
            limits = {"batch_size": rows, "batch_readahead": 4, "io_buffer_size": 16 * _BATCH_BYTES}
            return contents.dataset.scanner(columns=columns, filter=where, fragments=fragments, **limits)

        def filtered_here(where: pc.Expression | None) -> Iterator[pa.RecordBatch]:
            needed = [field for field in contents.table.schema if field.name in columns or field.name in str(where)]
            lacking = [field for field in needed if field.name not in contents.dataset.schema.names]
            stored = [field.name for field in needed if field not in lacking]
            for batch in scanner(stored or ["patch"], None).to_batches():
                for field in lacking:
                    batch = batch.append_column(field, pa.nulls(len(batch), field.type))
                yield (batch if where is None else batch.filter(where)).select(columns)

        try:
            batches = scanner(columns, where).to_batches()
        except ValueError:  # Lance cannot take every filter, such as one on the vectors, nor a column that it lacks
            batches = filtered_here(where)
        yield from batches


def _scan_means(contents: Contents, columns: list[str], where: pc.Expression | None) -> Iterator[pa.Table]:
    slides, where = _narrow(contents, where)
    field = _vector(contents)

    def mean(row: dict[str, Any]) -> np.ndarray:
        vectors = contents.table.slide(contents.dataset, Entry(**row), ["embedding"])["embedding"]
        return as_matrix(vectors.cast(field.type)).mean(axis=0, dtype=np.float64)

    with ThreadPoolExecutor(min(8, pa.cpu_count())) as threads:
        for batch in _in_batches(slides):
            if "embedding" in columns or where is not None:
                batch = batch.append_column(field, pa.array(threads.map(mean, batch.to_pylist()), field.type))
            yield (batch if where is None else batch.filter(where)).select(columns)
