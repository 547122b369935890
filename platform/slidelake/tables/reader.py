"""Reading a user's table: CSV, TSV, a workbook or Parquet."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from slidelake.console import log
from slidelake.errors import InputError, some
from slidelake.tables import values
from slidelake.tables.cells import read_cells


@dataclass(frozen=True)
class UserTable:
    path: Path
    columns: dict[str, pa.Array]
    texts: dict[str, list[str | None]]
    """Each column as it was written, for those that turn out to be identifiers."""
    doubts: dict[str, str]
    """Why a column that looks like numbers or dates was left as text."""
    marks: set[str]
    """The decimal marks that the file is known to use."""

    def find(self, *names: str) -> str | None:
        """The column with the first of these names that the table has, whatever its case and spacing."""
        exact = (name for name in names if name in self.columns)
        alike = (column for name in names for column in self.columns if _plain(column) == _plain(name))
        return next(exact, None) or next(alike, None)

    def require(self, *names: str, remedy: str) -> str:
        if (column := self.find(*names)) is None:
            raise InputError(f"{self.path} has no column {names[0]!r}, only {some(self.columns, 12)}. {remedy}")
        return column

    def take(self, rows: Sequence[int]) -> "UserTable":
        """Some rows. A column that others, such as a row of units, had kept as text is read again."""
        texts = {name: [column[at] for at in rows] for name, column in self.texts.items()}
        columns, doubts = _parse({name: texts[name] for name in self.doubts}, self.marks)
        kept = {name: column.take(rows) for name, column in self.columns.items()}
        return UserTable(self.path, kept | columns, texts, doubts, self.marks)

    def others(self, used: Collection[str | None], reserved: Collection[str]) -> dict[str, pa.Array]:
        """The columns besides `used`, renamed where their name is `reserved`."""
        kept = [name for name in self.columns if name not in used]
        for name in self.doubts.keys() & kept:
            log.warning("%s: %s is kept as text, because %s.", self.path.name, name, self.doubts[name])
        return dict(zip(_unique(kept, reserved, self.path), (self.columns[name] for name in kept), strict=True))


def read_table(path: Path, sheet: str | None = None, *, encoding: str | None = None) -> UserTable:
    try:
        return _from_parquet(path) if path.suffix.lower() == ".parquet" else _from_cells(path, sheet, encoding)
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {cause}. Check the path and the file.") from None


def _from_parquet(path: Path) -> UserTable:
    table = pq.ParquetFile(path).read()
    columns, texts = {}, {}
    for name, column in zip(_unique(table.column_names, (), path), table.columns, strict=True):
        cells = [None if cell != cell else cell for cell in column.to_pylist()]  # pandas writes NaN for missing
        texts[name] = values.present(["" if cell is None else _as_text(cell) for cell in cells])
        columns[name] = pa.array(texts[name] if any(isinstance(cell, str) for cell in cells) else cells)
    return UserTable(path, columns, texts, {}, set())


def _as_text(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def _from_cells(path: Path, sheet: str | None, encoding: str | None) -> UserTable:
    header, rows = read_cells(path, sheet, encoding)
    cells = [values.present([row[at] for row in rows]) for at in range(len(header))]
    used = [at for at, name in enumerate(header) if name or any(cells[at])]
    names = _unique([" ".join(header[at].split()) or f"column_{at + 1}" for at in used], (), path)
    texts = {name: cells[at] for name, at in zip(names, used, strict=True)}
    marks = set().union(*map(values.decimal_marks, texts.values()))
    columns, doubts = _parse(texts, marks)
    return UserTable(path, columns, texts, doubts, marks)


def _parse(texts: dict[str, list[str | None]], marks: set[str]) -> tuple[dict[str, pa.Array], dict[str, str]]:
    columns, doubts = {}, {}
    for name, column in texts.items():
        try:
            columns[name] = values.parse(column, marks)
        except values.AmbiguousError as doubt:
            columns[name], doubts[name] = pa.array(column, pa.string()), str(doubt)
    return columns, doubts


def _unique(names: Sequence[str], reserved: Collection[str], path: Path) -> list[str]:
    """SQL ignores case, so names that differ only in it are repeats too."""
    taken, unique, renamed = set(reserved), [], []
    for name in names:
        free, number = name, 1
        while free.casefold() in taken:
            free = f"{name}_{(number := number + 1)}"
        taken.add(free.casefold())
        unique.append(free)
        renamed += [f"{name} is {free}"] if free != name else []
    if renamed:
        log.warning("%s: some column names are taken, so in SQL %s.", path.name, some(renamed))
    return unique


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
