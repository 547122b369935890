"""The rows of a workbook's sheet, as text that loses nothing of a cell's value."""

import functools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import fastexcel
import pyarrow as pa
import pyarrow.compute as pc

from slidelake._util.console import log
from slidelake.errors import InputError

_STYLES = "xl/styles.xml"
_LITERAL = r'"[^"0]*"|\\[^0]|[-/ ]'
_PADDING = re.compile(rf"({_LITERAL})*00(0|{_LITERAL})*")
"""A number format that fills an identifier with zeros, such as `000` or `"P"00-000`."""


def read_worksheet(path: Path, sheet: str | None) -> tuple[Iterator[list[str]], set[int], set[int]]:
    """Read the named sheet, or else the first that holds a table. Return its rows, and `Cells.numeric` and `padded`."""
    try:
        book = fastexcel.read_excel(path)
        load = functools.cache(functools.partial(book.load_sheet, header_row=None, skip_rows=0))
        names = {name.casefold(): name for name in book.sheet_names}
        if sheet and sheet.casefold() not in names:
            raise InputError(f"{path} has no sheet {sheet!r}. Choose from: {', '.join(book.sheet_names)}.")
        chosen = [names[sheet.casefold()]] if sheet else book.sheet_names
        name = next((name for name in chosen if _holds_table(load(name, dtypes="string"))), chosen[0])
        if not sheet and len(names) > 1:
            log.info("%s: reading the sheet %s, of %d. Choose another with --sheet.", path.name, name, len(names))
        cells = load(name, dtypes="string")
        # Of the three readings, only the last is empty for digits that are stored as text.
        readings = [
            load(name, dtypes=kind).to_arrow().columns for kind in ("string", "float", "boolean") if cells.width
        ]
    except fastexcel.FastExcelError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path} is not a readable workbook ({cause}). Save it again, or as CSV.") from None
    columns = []
    numeric = set()
    padded = set()
    for column, (texts, numbers, truths) in enumerate(zip(*readings, strict=True)):
        stored = pc.if_else(pc.and_(truths.is_valid(), pc.match_substring_regex(texts, r"\d")), numbers, None)
        columns.append(_exact(texts, stored))
        if pc.not_equal(stored, pc.floor(stored)).true_count:
            numeric.add(column)
    for row, column, shown in _padded_cells(path, name):
        column -= cells.selected_columns[0].absolute_index
        columns[column][row] = shown
        padded.add(column)
    return map(list, zip(*columns, strict=True)), numeric, padded


def _holds_table(sheet: fastexcel.ExcelSheet) -> bool:
    """Return whether a sheet has several rows and columns, as a cover sheet does not."""
    return sheet.width > 1 and sum(any(row.values()) for row in sheet.to_arrow()[:1000].to_pylist()) > 1


def _exact(texts: pa.Array, numbers: pa.Array) -> list[str]:
    """Correct fastexcel's texts of numbers, in which 1.3e-11 would be 0, and 1e20 an identifier's digits."""
    written = pc.if_else(numbers.is_valid(), texts, None).cast(pa.float64())
    inexact = pc.or_(pc.not_equal(written, numbers), pc.greater(pc.abs(numbers), 2.0**53))
    return pc.if_else(inexact.fill_null(False), numbers.cast(pa.string()), texts).fill_null("").to_pylist()


def _padded_cells(path: Path, sheet: str) -> Iterator[tuple[int, int, str]]:
    """Yield the row, column and shown text of each cell that a format pads. Only then is slow openpyxl used."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        styles = ElementTree.fromstring(archive.read(_STYLES) if _STYLES in archive.namelist() else "<none/>")
    formats = {format.get("formatCode", "") for format in styles.iterfind(".//{*}numFmt")}
    if not (padding := set(filter(_PADDING.fullmatch, formats))):
        return
    import openpyxl

    with path.open("rb") as file:
        cells = openpyxl.load_workbook(file, read_only=True, data_only=True)[sheet]
        cells.reset_dimensions()  # some programs state them wrongly
        for cell in (cell for row in cells.iter_rows() for cell in row):
            if type(cell.value) is int and cell.value >= 0 and cell.number_format in padding:
                yield cell.row - 1, cell.column - 1, _shown(cell.value, cell.number_format)


def _shown(number: int, format: str) -> str:
    """Apply a number format. Each 0 in it takes a digit, and the first takes any that are left over."""
    first, *rest = re.sub(r'"([^"]*)"|\\(.)', r"\1\2", format).split("0")
    digits = str(number).zfill(len(rest))
    over = len(digits) - len(rest)
    return first + digits[:over] + "".join(digit + text for digit, text in zip(digits[over:], rest, strict=True))
