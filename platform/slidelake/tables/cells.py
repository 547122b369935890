"""A table file as a header and rows of text, however it was saved."""

import csv
import functools
import io
import statistics
from collections import Counter
from contextlib import suppress
from pathlib import Path

import charset_normalizer

from slidelake.console import log
from slidelake.errors import InputError
from slidelake.outputs import unescaped

EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_BYTES = 200 << 20
_SEPARATORS = "\t;,|"
_SAMPLED_ROWS = 200

Row = list[str]


def read_cells(path: Path, sheet: str | None, encoding: str | None) -> tuple[Row, list[Row]]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MB. Keep the columns and rows that you need.")
    lines = _from_excel(path, sheet) if path.suffix.lower() in EXCEL_SUFFIXES else _from_text(path, encoding)
    rows = [(number, [cell.replace("\u00a0", " ").strip() for cell in row]) for number, row in enumerate(lines, 1)]
    rows = [(number, row) for number, row in rows if any(row)]
    if len(rows) < 2:
        raise InputError(f"{path} has no rows below a header. Check that it is the right file.")
    at = _find_header([row for _, row in rows[:_SAMPLED_ROWS]])
    header, body = rows[at][1], []
    for number, row in rows[at + 1 :]:
        if any(row[len(header) :]):
            raise InputError(
                f"{path}, line {number}: {_reach(row)} values, under a header of {len(header)}. "
                "Put quotes around values that hold the separator, or name the extra column."
            )
        if row != header and not (_is_comment(row) and _reach(row) < _reach(header)):
            body.append(row[: len(header)] + [""] * (len(header) - len(row)))
    return [header[0].lstrip("# "), *header[1:]], body


def _from_excel(path: Path, sheet: str | None) -> list[Row]:
    import fastexcel

    try:
        book = fastexcel.read_excel(path)
        names = {name.casefold(): name for name in book.sheet_names}
        if sheet and sheet.casefold() not in names:
            raise InputError(f"{path} has no sheet {sheet!r}. Choose from: {', '.join(book.sheet_names)}.")
        chosen = [names[sheet.casefold()]] if sheet else book.sheet_names
        load = functools.cache(lambda name: book.load_sheet(name, header_row=None, dtypes="string"))
        name = next((it for it in chosen if min(load(it).width, load(it).height) > 1), chosen[0])  # not a cover sheet
        cells = load(name)
        if not sheet and len(names) > 1:
            log.info("%s: reading the sheet %s, of %d. Choose another with --sheet.", path.name, name, len(names))
        columns = cells.to_arrow().columns if cells.width else []
    except fastexcel.FastExcelError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path} is not a readable workbook ({cause}). Save it again, or as CSV.") from None
    return [[cell or "" for cell in row] for row in zip(*(column.to_pylist() for column in columns), strict=True)]


def _decode(path: Path, encoding: str | None) -> str:
    content = path.read_bytes()
    if encoding:
        try:
            return content.decode(encoding).removeprefix("\ufeff")
        except (LookupError, UnicodeError) as error:
            raise InputError(f"{path} cannot be read as {encoding} ({error}). Check --encoding.") from None
    if 0 not in content[:4]:  # as UTF-16 would have
        with suppress(UnicodeDecodeError):  # a guess may prefer another encoding even for valid UTF-8
            return content.decode("utf-8-sig")
    if (guess := charset_normalizer.from_bytes(content).best()) is None:
        raise InputError(f"{path} is not text. Save it as CSV, TSV, xlsx or Parquet.")
    if not guess.encoding.startswith("utf"):
        log.warning("%s is not UTF-8, and is read as %s. Check its accented letters.", path.name, guess.encoding)
    return str(guess)


def _from_text(path: Path, encoding: str | None) -> list[Row]:
    text = _decode(path, encoding)
    separator = max(_SEPARATORS, key=lambda separator: _regularity(text, separator))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        rows = [list(map(unescaped, row)) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None
    for number, row in enumerate(rows, 1):
        if row and row[-1].count("\n") > 1 and number == len(rows) and not text.rstrip().endswith('"'):
            raise InputError(f"{path}, row {number}: a quote is never closed. Close or remove it.")
    return rows


def _regularity(text: str, separator: str) -> int:
    """How many of the first rows a separator splits into the same number of cells."""
    sample = io.StringIO(text[: csv.field_size_limit()], newline="")
    widths = Counter(len(row) for row in csv.reader(sample, delimiter=separator) if len(row) > 1)
    return max(widths.values(), default=0)


def _find_header(rows: list[Row]) -> int:
    """The first row that is as wide as the data: titles and notes above it are not."""
    width = statistics.median_high(_reach(row) for row in rows)
    wide = [at for at, row in enumerate(rows) if _reach(row) >= width and sum(map(bool, row)) > width / 2]
    first = next((at for at in wide if not _is_comment(rows[at])), 0)
    # cBioPortal puts `#` rows above its header, and other tools put the `#` on the header itself.
    holds_data = sum(cell[:1].isdigit() for cell in rows[first]) >= max(1, width / 3)
    return first - 1 if first - 1 in wide and holds_data else first


def _reach(row: Row) -> int:
    return max((at for at, cell in enumerate(row, 1) if cell), default=0)


def _is_comment(row: Row) -> bool:
    return row[0].startswith("#") and row[0].upper() != "#N/A"
