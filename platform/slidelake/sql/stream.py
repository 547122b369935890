"""Vector tables as DuckDB sees them: float32, without stale slides, and reading only what a query needs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset

from slidelake.store.schemas import PATCHES
from slidelake.store.store import Contents

PATCH_SCHEMA = pa.schema(list(PATCHES)[: PATCHES.get_field_index("revision")])
_BATCH_BYTES = 16 << 20


class PatchStream(pyarrow.dataset.Dataset):
    """DuckDB refuses float16, but hands any Arrow dataset the columns and the filter that it wants."""

    def __init__(self, extractors: Sequence[Contents], dim: int | None = None) -> None:
        """With `dim`, the vectors are shown too."""
        self._extractors, self._dim = extractors, dim

    @property
    def schema(self) -> pa.Schema:
        if self._dim is None:
            return PATCH_SCHEMA
        return PATCH_SCHEMA.append(pa.field("embedding", pa.list_(pa.float32(), self._dim)))

    def scanner(
        self, columns: Sequence[str] | None = None, filter: pc.Expression | None = None, **_: Any
    ) -> pyarrow.dataset.Scanner:
        schema = pa.schema([self.schema.field(name) for name in columns or self.schema.names])
        batches = (batch.cast(schema) for part in self._extractors for batch in _scan(part, schema.names, filter))
        return pyarrow.dataset.Scanner.from_batches(batches, schema=schema)


def _scan(contents: Contents, columns: list[str], where: pc.Expression | None) -> Iterator[pa.RecordBatch]:
    slides = contents.slides
    if where is not None:
        with suppress(pa.ArrowInvalid):  # raised where the filter asks about more than whole slides
            slides = slides.filter(where)
    if not slides.num_rows:
        return
    if contents.stale:
        fresh = ~pc.field("revision").isin([entry.revision for entry in contents.stale.values()])
        where = fresh if where is None else where & fresh
    yield from contents.dataset.to_batches(
        columns=columns,
        filter=where,
        fragments=[contents.dataset.get_fragment(number) for number in slides["fragment"].unique().to_pylist()],
        batch_size=_BATCH_BYTES // (4 * contents.table.dim if "embedding" in columns else 128),
        batch_readahead=4,
        io_buffer_size=16 * _BATCH_BYTES,
    )
