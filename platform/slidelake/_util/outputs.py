"""Writing files for users: whole or not at all, under safe names, and with no spreadsheet formulas."""

import csv
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from slidelake._util.settings import digest
from slidelake.errors import InputError

_NUMBER = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?")
_FORMULA = re.compile(r"'*[-=+@\t\r]")  # with apostrophes too, so that the one that we add can be told from a user's


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft, which takes the place of `path` only once it is whole."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def file_name(text: str) -> str:
    """Turn a user's text into one harmless part of a path. Different texts stay different."""
    safe = re.sub(r"[^\w.-]|^\.", "_", text).encode()[:100].decode(errors="ignore")
    return safe if safe == text and text else f"{safe}-{digest(text)[:8]}"


def write_csv(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a CSV file, with an apostrophe before any text that a spreadsheet would run as a formula."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and is_formula(value) else value

    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(cell, header))
    writer.writerows(map(cell, row) for row in rows)


def unescaped(cell: str) -> str:
    """Return a cell without the apostrophe that `write_csv` gave it."""
    return cell[1:] if cell.startswith("'") and is_formula(cell[1:]) else cell


def is_formula(text: str) -> bool:
    """Return whether a spreadsheet would run this text, or would once an apostrophe is taken off."""
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)
