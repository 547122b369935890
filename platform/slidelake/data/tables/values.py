"""Reading a column of text: which cells are missing, and whether the rest are numbers, dates or booleans."""

import datetime
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

Mark = Literal[".", ","]
"""A decimal mark separates a number's whole part from its decimals."""

_OTHER: dict[Mark, Mark] = {".": ",", ",": "."}
_GROUPING = {mark: f"[{other} \u202f'’]" for mark, other in _OTHER.items()}
_WHOLE = r"0|[1-9]\d{0,14}"  # leading zeros and more digits are those of identifiers, which arithmetic would change
_GROUPED = {mark: rf"[1-9]\d{{0,2}}({grouping}\d{{3}})+" for mark, grouping in _GROUPING.items()}
_NUMBER = {
    mark: rf"^[-+]?(({_WHOLE}|{grouped})([{mark}]\d*)?|([1-9]\d*)?[{mark}]\d+)([eE][-+]?\d+)?$"
    for mark, grouped in _GROUPED.items()
}
_TO_ASCII = str.maketrans("−－０１２３４５６７８９．", "--0123456789.")
_DATE = re.compile(r"\w+[-/. ]+\w+[-/., ]+\d\d.*")
_DAY_FIRST = [f"%d{mark}%m{mark}{year}" for mark in "/.-" for year in ("%Y", "%y")]
_MONTH_FIRST = [f"%m{mark}%d{mark}{year}" for mark in "/-" for year in ("%Y", "%y")]
_DATE_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%Y-%m-%d 00:00:00", "%Y-%m-%dT00:00:00", *_DAY_FIRST, *_MONTH_FIRST]
_DATE_FORMATS += [form for month in ("%b", "%B") for form in (f"%d {month} %Y", f"%d-{month}-%Y", f"{month} %d, %Y")]
_DASHES = ["-", "−", "–", "—", "－"]
_WORDS = ["", "--", "'--", ".", "?", "na", "n/a", "nan", "null", "<na>", "#n/a", "#na", "#value!", "#div/0!"]
_WORDS += [f"[{why}]" for why in ("not available", "not applicable", "not evaluated", "unknown", "discrepancy")]
_SIGNS = re.compile(r"([1-4]? ?\(?(\++|\+/?[-−–]|[-−–]/?\+|±)\)?|\+[1-4])( ?\(.*| [^\W\d].*)?")
"""A stain is scored `+`, `+++`, `2+`, `+2`, `(+)` or `+/-`, perhaps with a remark, as in `+ (80%)`."""


def without_missing(cells: pa.Array) -> pa.Array:
    """Make missing cells NULL. A dash stays beside positive results, or if the column has nothing else."""
    values = _without(cells, _WORDS)
    if not _among(values, _DASHES).true_count or is_only_dashes(values) or has_signs(values):
        return values
    return _without(values, _DASHES)


def as_identifiers(cells: pa.Array) -> list[str | None]:
    """Return cells as texts, with None for those that are missing or a dash."""
    return _without(cells, _WORDS + _DASHES).to_pylist()


def has_signs(values: pa.Array) -> bool:
    """Return whether a column holds a positive result of a stain, such as `+` or `2+`."""
    if values.type != pa.string():
        return False
    signed = values.filter(pc.match_substring_regex(values, "[+＋±]")).unique()
    return any(map(_SIGNS.fullmatch, pc.utf8_normalize(signed, "NFKC").to_pylist()))


def is_only_dashes(values: pa.Array) -> bool:
    """Return whether a column has values, and all of them are dashes."""
    return values.type == pa.string() and _among(values, _DASHES).true_count == len(values) - values.null_count > 0


def _among(cells: pa.Array, words: list[str]) -> pa.Array:
    return pc.is_in(pc.ascii_lower(cells), pa.array(words, pa.string()))


def _without(cells: pa.Array, words: list[str]) -> pa.Array:
    found = _among(cells, words)
    return pc.if_else(found, pa.scalar(None, pa.string()), cells) if found.true_count else cells


class AmbiguousError(ValueError):
    """The column could be read in two ways, or only in part."""


def usual_mark(columns: Sequence[pa.Array]) -> Mark | None:
    """Return the decimal mark of a file's numbers, if they have only one. A single value may be a slip."""
    if not any(_contains(column, ",").true_count for column in columns):
        return None  # it could decide nothing
    shown = Counter[Mark]()
    for column in (_in_ascii(column.unique()) for column in columns):  # GDC repeats each patient's row
        fits = {mark: _written_with(column, mark) for mark in _OTHER}
        shown.update({mark: fits[other].false_count for mark, other in _OTHER.items() if not fits[mark].false_count})
    marks = [mark for mark, count in shown.items() if count > 1]
    return marks[0] if len(marks) == 1 else None


def parse(column: pa.Array, usual: Mark | None) -> pa.Array:
    """Convert a column if all its values agree on a type. `usual`, the file's decimal mark, decides doubts."""
    present = len(column) - column.null_count
    if not present:
        return pa.nulls(len(column))
    digits = _in_ascii(column)
    if mark := _decimal_mark(digits, usual):
        return _whole_if_possible(_as_numbers(digits, mark))
    distinct = set(column.unique().drop_null().to_pylist())
    if meaning := _booleans(distinct) or _dates(distinct):
        return pa.array([None if text is None else meaning[text] for text in column.to_pylist()])
    words = column.filter(pc.invert(_written_with(digits, usual or ".")))
    if len(words) < present / 2:
        raise AmbiguousError(f"{words[0].as_py()!r} is not a number, as most of its values are")
    return column


def _decimal_mark(column: pa.Array, usual: Mark | None) -> Mark | None:
    """Return a column's decimal mark, or None if it is not all numbers. A guess could be 1,000 times out."""
    if usual != "," and not _contains(column, ",").true_count:
        return None if _written_with(column, ".").false_count else "."
    fits = {mark: _written_with(column, mark) for mark in _OTHER}
    if not (possible := [mark for mark in fits if not fits[mark].false_count]):
        return None
    open_values = column.filter(pc.and_(*fits.values()))
    if not (doubtful := [mark for mark in fits if _contains(open_values, mark).true_count]):
        return possible[0]

    mark = doubtful[0]  # the mark of a value such as 2.001 or 1,234
    other = _OTHER[doubtful[0]]
    if doubtful == possible == [mark]:
        return mark
    if doubtful == [mark] and pc.and_not(_contains(column, mark), fits[mark]).true_count:  # as in 1.234,5
        return other
    # Programs write points in any country, so other columns never turn 2.001 into 2001.
    if doubtful == [","] and usual in possible:
        return usual
    value = open_values.filter(_contains(open_values, mark))[:1]
    readings = sorted(_as_numbers(value, mark)[0].as_py() for mark in fits)
    raise AmbiguousError(f"{value[0].as_py()!r} could be {readings[0]:.15g} or {readings[1]:.15g}")


def _contains(column: pa.Array, text: str) -> pa.Array:
    return pc.match_substring(column, text)


def _in_ascii(column: pa.Array) -> pa.Array:
    if not pc.string_is_ascii(column).false_count:
        return column
    return pa.array([text and text.translate(_TO_ASCII) for text in column.to_pylist()], pa.string())


def _written_with(column: pa.Array, mark: Mark) -> pa.Array:
    """Return whether each value is a number with this decimal mark."""
    return pc.match_substring_regex(column, _NUMBER[mark])


def _as_numbers(column: pa.Array, mark: Mark) -> pa.Array:
    if mark == ".":
        with suppress(pa.ArrowInvalid):  # most columns have no grouped thousands
            return column.cast(pa.float64())
    plain = pc.replace_substring_regex(column, _GROUPING[mark], "")
    return pc.replace_substring(plain, mark, ".").cast(pa.float64())


def _whole_if_possible(numbers: pa.Array) -> pa.Array:
    values = numbers.drop_null().to_numpy()
    return numbers.cast(pa.int64()) if (abs(values) < 2**53).all() and (values % 1 == 0).all() else numbers


def _booleans(values: set[str]) -> dict[str, Any] | None:
    return _convert(values, lambda value: {"true": True, "false": False}[value.casefold()])


def _dates(values: set[str]) -> dict[str, Any] | None:
    if not all(map(_DATE.fullmatch, values)):  # strptime takes far longer to say so
        return None
    readings = [
        reading
        for form in _DATE_FORMATS
        if (reading := _convert(values, lambda value: datetime.datetime.strptime(value, form).date()))  # noqa: B023
    ]
    for other in readings[1:]:
        if doubtful := sorted(value for value in values if other[value] != readings[0][value]):
            raise AmbiguousError(f"{doubtful[0]!r} could be day or month first (write dates as 2024-12-31)")
    if not readings:
        return None
    for value, day in sorted(readings[0].items()):  # strptime puts the years 00 to 68 in this century
        if day > datetime.date.today() and str(day.year) not in value:
            raise AmbiguousError(f"{value!r} could be in {day.year - 100} or {day.year} (write dates as 2024-12-31)")
    return readings[0]


def _convert(values: set[str], convert: Callable[[str], Any]) -> dict[str, Any] | None:
    with suppress(ValueError, KeyError):
        return {value: convert(value) for value in values}
    return None
