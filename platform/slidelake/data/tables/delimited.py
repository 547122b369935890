"""The rows of a CSV or TSV file."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import chardet

from slidelake._util.console import log
from slidelake._util.outputs import unescaped
from slidelake.errors import InputError

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_SEPARATORS = "\t;,|"


def _decode(path: Path, encoding: str | None) -> str:
    content = path.read_bytes()
    name = encoding or chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1)["encoding"]
    if name is None:
        raise InputError(f"{path} is not text. Save it as CSV, TSV, xlsx or Parquet.")
    try:
        text = content.decode(name)
    except (LookupError, UnicodeError) as error:
        raise InputError(
            f"{path} cannot be read as {name} ({error}). Save it as UTF-8, or name its --encoding."
        ) from None
    if not (encoding or text.isascii() or name.lower().startswith("utf")):
        log.warning(
            "%s is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8, or name its --encoding.",
            path.name,
        )
    return text.removeprefix("\ufeff")


def text_rows(path: Path, encoding: str | None) -> Iterator[list[str]]:
    """Yield the rows of a file, working out its separator and, unless it is given, its encoding."""
    text = _decode(path, encoding)
    separator = max(_SEPARATORS, key=lambda separator: _regularity(text, separator))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    may_be_escaped = "'" in text
    row: list[str] = []
    try:
        for number, row in enumerate(reader, 1):  # noqa: B007 (both are used after it)
            yield list(map(unescaped, row)) if may_be_escaped else row
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None
    if row and row[-1].count("\n") > 1 and not text.rstrip().endswith('"'):
        raise InputError(f"{path}, row {number}: a quote is never closed. Close or remove it.")


def _regularity(text: str, separator: str) -> tuple[int, int]:
    """Count how many of the first rows a separator splits into the same number of cells.

    The sample of a very wide table has no two such rows, and then the number of cells decides.
    """
    sample = io.StringIO(text[: csv.field_size_limit()], newline="")
    widths = Counter(len(row) for row in csv.reader(sample, delimiter=separator) if len(row) > 1)
    rows = max(widths.values(), default=0)
    return rows, max(widths) if rows == 1 else 0
