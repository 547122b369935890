"""A column of text as numbers, dates or booleans, where every value agrees on which."""

import datetime
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

MISSING = {"", "-", "--", "'--", ".", "?", "na", "n/a", "nan", "null", "<na>", "#n/a", "#na", "#value!", "#div/0!"}
MISSING |= {f"[{why}]" for why in ("not available", "not applicable", "not evaluated", "unknown", "discrepancy")}

_WHOLE = r"[-+]?(0|[1-9]\d*)"
_GROUPS = r"[-+]?[1-9]\d{{0,2}}([{0}]\d{{3}})+"
_SPACES = " \u202f'’"
_TO_ASCII = str.maketrans("−－０１２３４５６７８９．", "--0123456789.")
_DAY_FIRST = [f"%d{mark}%m{mark}{year}" for mark in "/.-" for year in ("%Y", "%y")]
_MONTH_FIRST = [f"%m{mark}%d{mark}{year}" for mark in "/-" for year in ("%Y", "%y")]
_DATE_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%Y-%m-%d 00:00:00", "%Y-%m-%dT00:00:00", *_DAY_FIRST, *_MONTH_FIRST]
_DATE_FORMATS += [form for month in ("%b", "%B") for form in (f"%d {month} %Y", f"%d-{month}-%Y", f"{month} %d, %Y")]


class AmbiguousError(ValueError):
    """The column could be read in two ways, or only in part."""


def present(cells: Sequence[str]) -> list[str | None]:
    return [None if cell.casefold() in MISSING else cell for cell in cells]


def decimal_marks(values: Sequence[str | None]) -> set[str]:
    """The decimal mark that a column proves its file to use, if any."""
    distinct = {value for value in values if value is not None}
    readable = {mark for mark in ".," if _as_numbers(distinct, mark) is not None}
    return readable if len(readable) == 1 else set()


def parse(values: Sequence[str | None], marks: set[str]) -> pa.Array:
    """`marks` are the decimal marks that the file's other columns prove."""
    distinct = {value for value in values if value is not None}
    if not distinct:
        return pa.nulls(len(values))
    meaning = _booleans(distinct) or _numbers(distinct, marks) or _dates(distinct)
    if meaning is None:
        words = [value for value in values if value is not None and _as_numbers({value}, ".") is None]
        if 0 < len(words) < 0.2 * (len(values) - values.count(None)):
            raise AmbiguousError(f"{words[0]!r} is not a number, as most of its values are")
        return pa.array(values, pa.string())
    return pa.array([None if value is None else meaning[value] for value in values])


def _booleans(values: set[str]) -> dict[str, Any] | None:
    return _convert(values, lambda value: {"true": True, "false": False}[value.casefold()])


def _numbers(values: set[str], marks: set[str]) -> dict[str, Any] | None:
    point, comma = _as_numbers(values, "."), _as_numbers(values, ",")
    if point is None or comma is None or point == comma:
        return point or comma
    doubtful = min(value for value in values if point[value] != comma[value])
    if marks == {","}:
        return comma
    if marks == {"."} or (not marks and "." in doubtful):
        return point
    raise AmbiguousError(f"{doubtful!r} could be {point[doubtful]} or {comma[doubtful]}")


def _as_numbers(values: set[str], mark: str) -> dict[str, Any] | None:
    grouping = _SPACES + ("," if mark == "." else ".")
    whole = f"({_WHOLE}|{_GROUPS.format(grouping)})"
    pattern = re.compile(rf"({whole}([{mark}]\d*)?|[-+]?[{mark}]\d+)([eE][-+]?\d+)?", re.ASCII)
    plain = str.maketrans(mark, ".", grouping)

    def convert(value: str) -> float:
        # Leading zeros and very long numbers are identifiers, which arithmetic would change.
        if not pattern.fullmatch(value := value.translate(_TO_ASCII)) or (value.isdigit() and len(value) > 15):
            raise ValueError
        return float(value.translate(plain))

    numbers = _convert(values, convert)
    if numbers and all(number.is_integer() and abs(number) < 2**53 for number in numbers.values()):
        return {text: int(number) for text, number in numbers.items()}
    return numbers


def _dates(values: set[str]) -> dict[str, Any] | None:
    readings = [
        reading
        for form in _DATE_FORMATS
        if (reading := _convert(values, lambda value: datetime.datetime.strptime(value, form).date()))  # noqa: B023
    ]
    for other in readings[1:]:
        if doubtful := sorted(value for value in values if other[value] != readings[0][value]):
            raise AmbiguousError(f"{doubtful[0]!r} could be day or month first (write dates as 2024-12-31)")
    return readings[0] if readings else None


def _convert(values: set[str], convert: Callable[[str], Any]) -> dict[str, Any] | None:
    with suppress(ValueError, KeyError):
        return {value: convert(value) for value in values}
    return None
