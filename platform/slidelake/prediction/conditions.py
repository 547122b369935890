"""A study's `slides` and `patches` conditions, as a model may carry them out of the lake: without anyone's name."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import duckdb

Node = dict[str, Any]
"""A part of DuckDB's parse of a condition."""

_WITHHELD = {"text": "(name withheld)", "number": "-1"}
_NAME_COLUMNS = {"patient", "slide", "uri"}
_NAMELESS_COLUMNS = {"cohort", "sample_type", "preparation", "site", "extractor"}
_LOGIC = {"CONJUNCTION_AND", "CONJUNCTION_OR", "OPERATOR_NOT", "CASE_EXPR"}
_WILDCARDS = re.compile(r"[%_*?|^$.+\\()\[\]{}]")


class Names:
    """What patients and their slides are called."""

    def __init__(self, slides: Iterable[Mapping[str, Any]]) -> None:
        self._by_patient: dict[str, set[str]] = {}
        for row in slides:
            own = (row[column].casefold() for column in _NAME_COLUMNS if row.get(column))
            self._by_patient.setdefault(row["patient"].casefold(), set()).update(own)
        self._all = set().union(*self._by_patient.values())
        self._numbers = {name.lstrip("0") for name in self._all if name.isdigit()}

    def has_number(self, digits: str) -> bool:
        return digits.lstrip("0") in self._numbers

    def has_patient_in(self, text: str) -> bool:
        """A bare number proves nothing."""
        return any(_holds(text, name) for name in self._by_patient if not name.isdigit())

    def has_any_in(self, text: str) -> bool:
        return text.casefold() in self._all or any(_holds(text, name) for name in self._all)

    def count_patients(self, part: str) -> int:
        """Those who have this text in one of their names."""
        part = part.casefold()
        return sum(any(part in name for name in own) for own in self._by_patient.values())


def _holds(text: str, name: str) -> bool:
    """As a word of its own."""
    text = text.casefold()
    return name in text and bool(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", text))


def without_names(condition: str, names: Names) -> tuple[str, int]:
    """The condition without its comments, and with a stand-in for each name; and how many names there were.

    A stand-in matches nobody, so for new patients the condition means what it did.
    """
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        [(parsed,)] = database.execute("SELECT json_serialize_sql(?)", [f"SELECT ({condition}\n)"]).fetchall()
        tree = json.loads(parsed)
        named = [literal for test in _tests(tree) for literal in _naming_literals(test, names)]
        if not named and "--" not in condition and "/*" not in condition:
            return condition, 0
        for literal in named:
            literal["text"] = _WITHHELD["text" if literal["kind"] == "STRING" else "number"]
        [(text,)] = database.execute("SELECT json_deserialize_sql(?)", [json.dumps(tree)]).fetchall()
    return text.removeprefix("SELECT "), len(named)


def _naming_literals(test: Node, names: Names) -> Iterator[Node]:
    nodes = list(_nodes(test))
    columns = {node["column_names"][-1].lower() for node in nodes if node.get("class") == "COLUMN_REF"}
    if columns and columns <= _NAMELESS_COLUMNS:  # even if a file made someone the patient `normal`
        return
    calls = [node for node in nodes if node.get("class") == "FUNCTION" and node["function_name"] != "list_value"]
    # The 2 of `split_part(slide, '-', 2)` is not patient 2.
    arguments = {id(argument["expression"]) for call in calls for argument in call["arguments"]}
    for node in nodes:
        if node.get("class") != "CONSTANT" or not (text := node["literal"].get("text")):
            continue
        if columns.isdisjoint(_NAME_COLUMNS):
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
    """What AND, OR, NOT and CASE join, and the same within each subquery's WHERE."""
    if isinstance(tree, dict) and "class" in tree and tree["type"] not in _LOGIC:
        yield tree
        for node in _nodes(tree):
            yield from _tests(node.get("where_clause"))
    elif isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _tests(child)


def _nodes(tree: Any) -> Iterator[Node]:
    """All of a test's own parts. A subquery's WHERE holds other tests."""
    if isinstance(tree, dict):
        yield tree
        tree = [child for key, child in tree.items() if key != "where_clause"]
    if isinstance(tree, list):
        for child in tree:
            yield from _nodes(child)
