"""Results, on standard output or in a file."""

from __future__ import annotations

import io
import itertools
import json
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slidelake.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

_SHOWN_ROWS, _SHOWN_ITEMS, _BATCH_ROWS = 1000, 4, 4096


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    parquet = "parquet"


FormatOption = Annotated[Format | None, typer.Option(help="By default a table, or as the name after --out says.")]
OutOption = Annotated[Path | None, typer.Option(help="Write to this file.")]


def write(result: Any, format: Format | None = None, out: Path | None = None) -> None:
    """`result` is an Arrow table or a DuckDB relation, which is streamed."""
    import pyarrow as pa

    from slidelake.outputs import replacing
    from slidelake.sql.failure import sql_errors

    format = format or (Format.__members__.get(out.suffix[1:].lower(), Format.csv) if out else Format.table)
    if format == Format.parquet and not out and sys.stdout.isatty():
        raise InputError("Parquet is not for a terminal. Give --out FILE.")
    with sql_errors(), ExitStack() as files:
        reader = result.to_reader(_BATCH_ROWS) if isinstance(result, pa.Table) else result.to_arrow_reader(_BATCH_ROWS)
        file = sys.stdout
        if isinstance(file, io.TextIOWrapper):  # a batch job's locale may be ASCII
            file.reconfigure(encoding="utf-8")
        if out:
            file = files.enter_context(files.enter_context(replacing(out)).open("w", newline="", encoding="utf-8"))
        _write(reader.schema, _batches(reader), format, file)


def _batches(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    try:
        yield from reader
    except OSError as error:  # how Arrow passes on DuckDB's errors
        raise InputError(f"The query failed. {error}") from None


def _write(schema: pa.Schema, batches: Iterator[pa.RecordBatch], format: Format, file: Any) -> None:
    import pyarrow.parquet as pq

    from slidelake.outputs import write_csv

    rows = (row for batch in batches for row in zip(*(column.to_pylist() for column in batch.columns), strict=True))
    if format == Format.parquet:
        with pq.ParquetWriter(file.buffer, schema) as writer:
            for batch in batches:
                writer.write(batch)
    elif format == Format.csv:
        write_csv(file, schema.names, rows)
    elif format == Format.json:
        file.write("[")
        names = [f"{name}_{at + 1}" if name in schema.names[:at] else name for at, name in enumerate(schema.names)]
        for number, row in enumerate(rows):
            record = _finite(dict(zip(names, row, strict=True)))
            file.write(("," if number else "") + "\n" + json.dumps(record, default=_plain, ensure_ascii=False))
        file.write("\n]\n")
    else:
        file.write(_aligned(schema.names, itertools.islice(rows, _SHOWN_ROWS)))
        if next(rows, None):
            print(f"Only the first {_SHOWN_ROWS:,} rows are shown. For all, give --format csv.", file=sys.stderr)


def _plain(value: Any) -> Any:
    if not isinstance(value, Decimal):
        return str(value)
    return int(value) if value == value.to_integral_value() else float(value)  # DuckDB sums integers as decimals


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _aligned(header: list[str], rows: Iterable[tuple[Any, ...]]) -> str:
    cells = [header, *([_short(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["─" * width for width in widths])
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells)


def _short(value: Any) -> str:
    if isinstance(value, list):
        more = f", … {len(value):,} in all" if len(value) > _SHOWN_ITEMS else ""
        return f"[{', '.join(map(_short, value[:_SHOWN_ITEMS]))}{more}]"
    text = "NULL" if value is None else f"{value:.6g}" if isinstance(value, float) and abs(value) < 1e6 else str(value)
    return text if text.isprintable() else repr(text)  # control characters must not reach the terminal
