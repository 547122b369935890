"""Reading a user's table: CSV, TSV, a workbook or Parquet."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from slidelake._util.console import log
from slidelake.data.tables import values
from slidelake.data.tables.cells import read_cells, require_width
from slidelake.data.tables.values import as_identifiers, is_only_dashes, without_missing
from slidelake.errors import InputError, counted, some

Marks = dict[str, values.Mark | None]

_REPORTED_DOUBTS = 20


@dataclass(frozen=True)
class UserTable:
    """A table that was read from a user's file, with its columns converted to their types."""

    path: Path
    columns: dict[str, pa.Array]
    cells: dict[str, pa.Array]
    """These are the columns as the file has them."""
    doubts: dict[str, str]
    """These say why a column that looks like numbers or dates was left as text."""
    marks: Marks
    """For each column that was read from text, this is the decimal mark that the file suggests."""

    def texts(self, name: str) -> list[str | None]:
        """Return a column as it was written, for one that turns out to hold identifiers."""
        cells = self.cells[name]
        if cells.type != pa.string():
            cells = pa.array(map(_as_text, cells.to_pylist()), pa.string())
        return as_identifiers(cells)

    def find(self, *names: str) -> str | None:
        """Return the column with the first of these names that the table has, in any case and spacing."""
        exact = (name for name in names if name in self.columns)
        alike = (column for name in names for column in self.columns if _plain(column) == _plain(name))
        return next(exact, None) or next(alike, None)

    def require(self, *names: str, remedy: str) -> str:
        """Return the column that `find` gives, or refuse the table with this remedy."""
        if (column := self.find(*names)) is None:
            raise InputError(f"{self.path} has no column {names[0]!r}, only {some(self.columns, 12)}. {remedy}")
        return column

    def take(self, rows: Sequence[int]) -> "UserTable":
        """Keep some rows. A column that other rows, such as one of units, had kept as text is read again."""
        numbers = pa.array(rows, pa.int64())
        cells = {name: column.take(numbers) for name, column in self.cells.items()}
        kept = {name: column.take(numbers) for name, column in self.columns.items()}
        texts = {name: kept[name] for name in self.marks if kept[name].type == pa.string()}
        columns, doubts = _parse(texts, self.marks)
        return UserTable(self.path, kept | columns, cells, doubts, self.marks)

    def others(self, used: Collection[str | None], reserved: Collection[str]) -> dict[str, pa.Array]:
        """Return the columns besides `used`, renaming any that are `reserved`, and log how they were read."""
        kept = [name for name in self.columns if name not in used]
        doubted = [name for name in kept if name in self.doubts]
        for name in doubted[:_REPORTED_DOUBTS]:
            log.warning("%s: %s is kept as text, because %s.", self.path.name, name, self.doubts[name])
        if more := doubted[_REPORTED_DOUBTS:]:
            log.warning("%s: %s are kept as text too.", self.path.name, some(more))
        self._report_missing(kept)
        return dict(zip(_unique(kept, reserved, self.path), (self.columns[name] for name in kept), strict=True))

    def _report_missing(self, names: list[str]) -> None:
        found: dict[str, Counter[str]] = {}
        for name in names:
            if self.columns[name].null_count and self.cells[name].type == pa.string():
                for entry in self.cells[name].filter(self.columns[name].is_null()).value_counts().to_pylist():
                    if entry["values"]:
                        found.setdefault(entry["values"], Counter())[name] = entry["counts"]
        if found:
            lines = (f"  {word!r}: {counted(by.total(), 'cell')}, in {some(by, 3)}" for word, by in found.items())
            log.info("%s: these are read as missing.\n%s", self.path.name, "\n".join(lines))
        if dashes := [name for name in names if is_only_dashes(self.columns[name])]:
            log.info(
                "%s: there are only dashes in %s. They mean negative if another label table has + in that column, "
                "and otherwise missing.",
                self.path.name,
                some(dashes),
            )


def read_table(path: Path, sheet: str | None = None, *, encoding: str | None = None) -> UserTable:
    """Read a table in the format that its extension gives. `sheet` chooses one of a workbook's sheets."""
    try:
        return _from_parquet(path) if path.suffix.lower() == ".parquet" else _from_cells(path, sheet, encoding)
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {cause}. Check the path and the file.") from None


def _from_parquet(path: Path) -> UserTable:
    with pq.ParquetFile(path) as file:
        require_width(path, len(file.schema_arrow))
        table = file.read()
    names = _unique(table.column_names, (), path)
    cells = {name: _plain_type(column.combine_chunks()) for name, column in zip(names, table.columns, strict=True)}
    columns = {name: without_missing(own) if own.type == pa.string() else own for name, own in cells.items()}
    return UserTable(path, {name: _untyped_if_empty(column) for name, column in columns.items()}, cells, {}, {})


def _plain_type(column: pa.Array) -> pa.Array:
    """Convert a Parquet column to the type that a text file would give, so that the two kinds merge."""
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float64())
        return pc.if_else(pc.is_nan(column), None, column)  # pandas writes NaN for missing
    if pa.types.is_signed_integer(column.type):
        return column.cast(pa.int64())
    if pa.types.is_dictionary(column.type):
        return _plain_type(column.dictionary_decode())
    if column.type in (pa.string(), pa.large_string(), pa.string_view()):
        return pc.utf8_trim_whitespace(column.cast(pa.string()))
    return column


def _untyped_if_empty(column: pa.Array) -> pa.Array:
    return pa.nulls(len(column)) if column.null_count == len(column) else column


def _as_text(cell: object) -> str:
    return "" if cell is None else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _from_cells(path: Path, sheet: str | None, encoding: str | None) -> UserTable:
    read = read_cells(path, sheet, encoding)
    present = [without_missing(column) for column in read.columns]
    for index in read.padded:
        if index < len(present) and not pc.ascii_is_decimal(present[index]).false_count:
            present[index] = pc.replace_substring_regex(present[index], r"^0+(\d)", r"\1")
    used = [index for index, name in enumerate(read.header) if name or present[index].null_count < len(present[index])]
    names = _unique([" ".join(read.header[index].split()) or f"column_{index + 1}" for index in used], (), path)
    # A workbook's true numbers have no decimal mark of their own: they neither show the file's nor follow it.
    usual = values.usual_mark([present[index] for index in used if index not in read.numeric])
    positions = dict(zip(names, used, strict=True))
    marks = {name: None if index in read.numeric else usual for name, index in positions.items()}
    columns, doubts = _parse({name: present[index] for name, index in positions.items()}, marks)
    return UserTable(path, columns, {name: read.columns[index] for name, index in positions.items()}, doubts, marks)


def _parse(texts: dict[str, pa.Array], marks: Marks) -> tuple[dict[str, pa.Array], dict[str, str]]:
    columns = {}
    doubts = {}
    for name, column in texts.items():
        try:
            columns[name] = values.parse(column, marks[name])
        except values.AmbiguousError as doubt:
            columns[name] = column
            doubts[name] = str(doubt)
    return columns, doubts


def _unique(names: Sequence[str], reserved: Collection[str], path: Path) -> list[str]:
    """Number the names that are repeated or reserved. SQL ignores case, so this does too."""
    taken = set(reserved)
    repeats = Counter[str]()
    unique = []
    renamed = []
    for name in names:
        free = name
        while free.casefold() in taken:
            repeats[name] += 1
            free = f"{name}_{repeats[name] + 1}"
        taken.add(free.casefold())
        unique.append(free)
        if free != name:
            renamed.append(f"{name} is {free}")
    if renamed:
        log.warning("%s: some column names are taken, so in SQL %s.", path.name, some(renamed))
    return unique


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
