"""A study's `slides` and `patches` conditions, as a model may carry them out of the lake: without anyone's name."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Self

from slidelake.data.sql.session import Session
from slidelake.data.sql.syntax import Node, columns_in, parse, quoted, unparse, walk
from slidelake.data.store.store import Store
from slidelake.errors import InputError

_WITHHELD = {"text": "(name withheld)", "number": "-1"}
_NAME_COLUMNS = {"patient", "slide", "uri"}
_NAMELESS_COLUMNS = {"cohort", "sample_type", "preparation", "site", "extractor"}
_LOGIC = {"CONJUNCTION_AND", "CONJUNCTION_OR", "OPERATOR_NOT", "CASE_EXPR"}
_ORDERINGS = re.compile(r"COMPARE_(LESS|GREATER|BETWEEN|NOT_BETWEEN)")
_SUBQUERY_TESTS = "where_clause"
_FEWEST_IDENTIFIERS = 5  # or else a cohort of two would make names of its stains
_WILDCARDS = re.compile(r"[%_*?|^$.+\\()\[\]{}]")


class Names:
    """What patients and their slides are called."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], other_columns: Iterable[str] = ()) -> None:
        self.columns = _NAME_COLUMNS.union(other_columns)
        self._by_patient: dict[str, set[str]] = {}
        for row in rows:
            names = (row[column].casefold() for column in self.columns if row.get(column))
            self._by_patient.setdefault(row["patient"].casefold(), set()).update(names)
        self._all = set().union(*self._by_patient.values())
        self._numbers = {name.lstrip("0") for name in self._all if name.isdigit()}

    @classmethod
    def in_lake(cls, store: Store, conditions: Iterable[str], patients: Iterable[str]) -> Self:
        """Collect a lake's names, and whatever else these conditions tell patients apart by, such as a surname."""
        tests = [test for condition in conditions for test in _tests(_parse(condition)) if not _is_ordering(test)]
        compared = {column for test in tests for column in _columns(test)} - _NAME_COLUMNS - _NAMELESS_COLUMNS
        identifiers = list(_identifiers(Session(store), compared)) if compared else []
        rows = [*store["slides"].read().to_pylist(), *({"patient": name} for name in patients), *identifiers]
        return cls(rows, compared.intersection(column for row in identifiers for column in row))

    def has_number(self, digits: str) -> bool:
        """Tell whether this number is a name, whatever zeros lead it."""
        return digits.lstrip("0") in self._numbers

    def has_patient_in(self, text: str) -> bool:
        """Tell whether the text holds a patient's name. A bare number proves nothing."""
        return any(_holds(text, name) for name in self._by_patient if not name.isdigit())

    def has_any_in(self, text: str) -> bool:
        """Tell whether the text is any of the names, or holds one as a word."""
        return text.casefold() in self._all or any(_holds(text, name) for name in self._all)

    def count_patients(self, part: str) -> int:
        """Count the patients who have this text in one of their names."""
        part = part.casefold()
        return sum(any(part in name for name in names) for names in self._by_patient.values())


def _identifiers(session: Session, columns: Collection[str]) -> Iterator[dict[str, str]]:
    """Yield patients' values in each column that has more than one value for every two patients of a cohort."""
    for relation in ("slides", "labels"):
        for column in columns:
            with suppress(InputError):  # it has no such column
                values = f"SELECT cohort, patient, {quoted(column)}::TEXT AS value FROM {relation}"
                sql = f"""SELECT patient, value AS {quoted(column)} FROM ({values})
                    WINDOW own AS (PARTITION BY cohort)
                    QUALIFY 2 * count(DISTINCT value) OVER own > count(DISTINCT patient) OVER own
                        AND count(DISTINCT value) OVER own >= {_FEWEST_IDENTIFIERS}"""
                yield from session.table(session.sql(sql)).to_pylist()


def _holds(text: str, name: str) -> bool:
    """Tell whether the text holds the name as a word of its own."""
    text = text.casefold()
    return name in text and bool(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", text))


def without_names(condition: str, names: Names) -> tuple[str, int]:
    """Return the condition without comments and with a stand-in for each name, and the number of those names.

    A stand-in matches nobody, so for new patients the condition means what it did.
    """
    tree = _parse(condition)
    named = [literal for test in _tests(tree) for literal in _naming_literals(test, names)]
    if not named and "--" not in condition and "/*" not in condition:
        return condition, 0
    for literal in named:
        literal["text"] = _WITHHELD["text" if literal["kind"] == "STRING" else "number"]
    return unparse(tree).removeprefix("SELECT "), len(named)


def _parse(condition: str) -> Node:
    return parse(f"SELECT ({condition}\n)")


def _columns(test: Node) -> set[str]:
    return {column.lower() for column in columns_in(test, skip=_SUBQUERY_TESTS)}


def _is_ordering(test: Node) -> bool:
    return bool(_ORDERINGS.match(test["type"]))


def _naming_literals(test: Node, names: Names) -> Iterator[Node]:
    nodes = list(walk(test, skip=_SUBQUERY_TESTS))
    columns = _columns(test)
    if columns and columns <= _NAMELESS_COLUMNS:  # even if a file made someone the patient `normal`
        return
    calls = [node for node in nodes if node.get("class") == "FUNCTION" and node["function_name"] != "list_value"]
    # The 2 of `split_part(slide, '-', 2)` is not patient 2.
    arguments = {id(argument["expression"]) for call in calls for argument in call["arguments"]}
    for node in nodes:
        if node.get("class") != "CONSTANT" or not (text := node["literal"].get("text")):
            continue
        if columns.isdisjoint(_NAME_COLUMNS if _is_ordering(test) else names.columns):
            is_name = names.has_patient_in(text)
        elif node["literal"]["kind"] != "STRING":
            is_name = id(node) not in arguments and names.has_number(text)
        else:
            is_name = _singles_out(text, names, is_pattern=id(node) in arguments)
        if is_name:
            yield node["literal"]


def _singles_out(text: str, names: Names, *, is_pattern: bool) -> bool:
    """`%-DX1` describes a kind of slide. Plain text that matches nobody is a name that the lake does not know."""
    if names.has_any_in(text):
        return True
    if not is_pattern:
        return names.count_patients(text) <= 1
    return any(names.count_patients(part) == 1 for part in _WILDCARDS.split(text) if part)


def _tests(tree: Any) -> Iterator[Node]:
    """Yield the tests that AND, OR, NOT and CASE join, and those within each subquery's WHERE."""
    if isinstance(tree, dict) and "class" in tree and tree["type"] not in _LOGIC:
        yield tree
        for node in walk(tree, skip=_SUBQUERY_TESTS):
            yield from _tests(node.get(_SUBQUERY_TESTS))
    elif isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _tests(child)
