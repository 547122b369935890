"""Writing a command's result to standard output or a file."""

from __future__ import annotations

import io
import itertools
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slidelake.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

_SHOWN_ROWS = 1000
_SHOWN_ITEMS = 4
_BATCH_ROWS = 4096

Format = StrEnum("Format", ["table", "csv", "json", "parquet"])
FormatOption = Annotated[Format | None, typer.Option(help="By default, a table, or the format of --out's extension.")]
OutOption = Annotated[Path | None, typer.Option(help="Write to this file.")]


def write(result: Any, format: Format | None = None, out: Path | None = None) -> None:
    """Write an Arrow table, or stream a DuckDB relation, to the file `out` or to standard output."""
    import pyarrow as pa

    from slidelake._util.outputs import replacing
    from slidelake.data.sql.failure import sql_errors
    from slidelake.data.sql.printable import printable

    format = format or (Format.__members__.get(out.suffix[1:].lower(), Format.csv) if out else Format.table)
    if format == Format.parquet and not out and sys.stdout.isatty():
        raise InputError("Parquet cannot be shown in a terminal. Give --out FILE.")
    with sql_errors(), ExitStack() as stack:
        if isinstance(result, pa.Table):
            reader = result.to_reader(_BATCH_ROWS)
        else:
            reader = (result if format == Format.parquet else printable(result)).to_arrow_reader(_BATCH_ROWS)
        stack.enter_context(reader)  # closing it ends a query that has more rows than are wanted
        if out:
            file = stack.enter_context(stack.enter_context(replacing(out)).open("w", newline="", encoding="utf-8"))
        else:
            file = stack.enter_context(_standard_output())
        _write(reader.schema, _batches(reader), format, file)


@contextmanager
def _standard_output() -> Iterator[Any]:
    """Yield standard output. A reader that stops early, as `head` does, is not a failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale may be ASCII
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        yield sys.stdout
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits


def _batches(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    from slidelake.data.sql.failure import failure

    try:
        yield from reader
    except OSError as error:  # how Arrow passes on DuckDB's errors
        raise failure(error) from None


def _write_parquet(schema: pa.Schema, batches: Iterator[pa.RecordBatch], file: Any) -> None:
    import pyarrow.parquet as pq

    try:
        writer = pq.ParquetWriter(file.buffer, schema)
    except NotImplementedError as error:
        raise InputError(f"Parquet cannot hold one of the columns ({error}). Cast it, as in ::TEXT.") from None
    with writer:
        for batch in batches:
            writer.write(batch)


def _write(schema: pa.Schema, batches: Iterator[pa.RecordBatch], format: Format, file: Any) -> None:
    from slidelake._util.outputs import write_csv

    rows = (row for batch in batches for row in zip(*(column.to_pylist() for column in batch.columns), strict=True))
    if format == Format.parquet:
        _write_parquet(schema, batches, file)
    elif format == Format.csv:
        write_csv(file, schema.names, rows)
    elif format == Format.json:
        file.write("[")
        names = _unique_names(schema.names)
        for number, row in enumerate(rows):
            record = _without_nan(dict(zip(names, row, strict=True)))
            file.write(("," if number else "") + "\n" + json.dumps(record, default=_json_value, ensure_ascii=False))
        file.write("\n]\n")
    else:
        file.write(_aligned(schema.names, itertools.islice(rows, _SHOWN_ROWS)))
        if next(rows, None):
            print(f"Only the first {_SHOWN_ROWS:,} rows are shown. For all, give --format csv.", file=sys.stderr)


def _unique_names(names: list[str]) -> list[str]:
    """Add its column's number to a name that is repeated, as JSON keys must differ."""
    keys: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        while name in keys:
            name += f"_{number}"
        keys[name] = None
    return list(keys)


def _json_value(value: Any) -> Any:
    if not isinstance(value, Decimal):
        return str(value)
    return int(value) if value == value.to_integral_value() else float(value)  # DuckDB sums integers as decimals


def _without_nan(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_nan, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _aligned(header: list[str], rows: Iterable[tuple[Any, ...]]) -> str:
    cells = [header, *([_cell_text(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["─" * width for width in widths])
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells)


def _cell_text(value: Any) -> str:
    if isinstance(value, list):
        more = f", … {len(value):,} in all" if len(value) > _SHOWN_ITEMS else ""
        return f"[{', '.join(map(_cell_text, value[:_SHOWN_ITEMS]))}{more}]"
    if isinstance(value, float) and abs(value) < 1e6:
        return f"{value:.6g}"
    text = "NULL" if value is None else str(value)
    return text if text.isprintable() else repr(text)  # control characters must not reach the terminal
