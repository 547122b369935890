"""A table file as a header and columns of text, however it was saved."""

import itertools
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slidelake.errors import InputError

EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_BYTES = 200 << 20
MAX_COLUMNS = 25_000
_SAMPLED_ROWS = 200
_CELLS_PER_BATCH = 1 << 20

Row = list[str]


@dataclass(frozen=True)
class Cells:
    """A table's header, and its columns as text."""

    header: Row
    columns: list[pa.Array]
    numeric: set[int]
    """These columns of a workbook have decimals that are stored as numbers, and not as text."""
    padded: set[int]
    """In these columns of a workbook a number format adds zeros. Such a cell is given as it is shown."""


def read_cells(path: Path, sheet: str | None, encoding: str | None) -> Cells:
    """Read a text file or a workbook's sheet, without the titles, notes and empty rows around the table."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MB. Keep the columns and rows that you need.")
    if path.suffix.lower() in EXCEL_SUFFIXES:
        from slidelake.data.tables.workbook import read_worksheet

        lines, numeric, padded = read_worksheet(path, sheet)
    else:
        from slidelake.data.tables.delimited import text_rows

        lines = text_rows(path, encoding)
        numeric = set()
        padded = set()
    rows = _filled(lines, path)
    sample = list(itertools.islice(rows, _SAMPLED_ROWS))
    if len(sample) < 2:
        raise InputError(f"{path} has no rows below a header. Check that it is the right file.")
    index = _find_header([row for _, row in sample])
    header = sample[index][1]
    columns = _transpose(_body(itertools.chain(sample[index + 1 :], rows), header, path), len(header))
    return Cells([header[0].lstrip("# "), *header[1:]], columns, numeric, padded)


def require_width(path: Path, columns: int) -> None:
    """Refuse a table that has too many columns."""
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{path} has {columns:,} columns, and a table may have {MAX_COLUMNS:,}. Keep the ones that you need."
        )


def _filled(lines: Iterable[Row], path: Path) -> Iterator[tuple[int, Row]]:
    """Yield the rows that are not empty, each with its number."""
    for number, line in enumerate(lines, 1):
        if any(row := list(map(str.strip, line))):
            require_width(path, _reach(row))
            yield number, row


def _body(rows: Iterable[tuple[int, Row]], header: Row, path: Path) -> Iterator[Row]:
    for number, row in rows:
        if any(row[len(header) :]):
            raise InputError(
                f"{path}, line {number}: {_reach(row)} values, under a header of {len(header)}. "
                "Put quotes around values that hold the separator, or name the extra column."
            )
        # A row of the patient `#12` has all its separators, even if its last cells are empty.
        is_note = _is_comment(row) and (len(row) < _reach(header) or _reach(row) == 1 < _reach(header))
        if row != header and not is_note:
            yield row[: len(header)] + [""] * (len(header) - len(row))


def _transpose(rows: Iterable[Row], width: int) -> list[pa.Array]:
    """Turn rows into columns, a batch at a time. As Python's strings, they take ten times the file's size."""
    cells = itertools.chain.from_iterable(rows)
    batches = iter(lambda: list(itertools.islice(cells, _CELLS_PER_BATCH)), [])
    chunks = (pc.replace_substring(pa.array(batch, pa.string()), "\u00a0", " ") for batch in batches)
    flat = pa.chunked_array(chunks, pa.string()).combine_chunks()
    return [flat.take(np.arange(column, len(flat), width)) for column in range(width)]


def _find_header(rows: list[Row]) -> int:
    """Find the first row that is as wide as the data, which titles and notes above it are not."""
    width = statistics.median_high(_reach(row) for row in rows)
    wide = [index for index, row in enumerate(rows) if _reach(row) >= width and sum(map(bool, row)) > width / 2]
    first = next((index for index in wide if not _is_comment(rows[index])), 0)
    # cBioPortal puts `#` rows above its header, and other tools put the `#` on the header itself.
    holds_data = sum(cell[:1].isdigit() for cell in rows[first]) >= max(1, width / 3)
    return first - 1 if first - 1 in wide and holds_data else first


def _reach(row: Row) -> int:
    return next((index for index in range(len(row), 0, -1) if row[index - 1]), 0)


def _is_comment(row: Row) -> bool:
    return row[0].startswith("#") and row[0].upper() != "#N/A"
