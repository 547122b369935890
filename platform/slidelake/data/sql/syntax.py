"""SQL as text and as DuckDB's syntax trees: quoting users' words, and reading a query without running it."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import duckdb


def quoted(name: str) -> str:
    """Quote a name as an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    """Quote a text as an SQL string."""
    return "'" + text.replace("'", "''") + "'"


def mentions(sql: str, name: str) -> bool:
    """Return whether a name occurs in the SQL as a whole word, in any case."""
    return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", sql, re.IGNORECASE) is not None


Node = dict[str, Any]


def parse(sql: str, connection: duckdb.DuckDBPyConnection | None = None, *, compact: bool = False) -> Node:
    """Return a query's syntax tree, which with `compact` has no empty fields. A `connection` saves starting one.

    What DuckDB cannot serialise, such as a PIVOT or EXPLAIN, gives a tree that holds only an error.
    """
    return json.loads(_call(f"json_serialize_sql(?, skip_null := {compact}, skip_empty := {compact})", sql, connection))


def unparse(tree: Node) -> str:
    """Turn a syntax tree back into SQL, without its comments."""
    return _call("json_deserialize_sql(?)", json.dumps(tree))


@functools.cache
def _parser() -> duckdb.DuckDBPyConnection:
    """Return an empty database. Starting one takes fifty times as long as parsing a query."""
    return duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})


def _call(call: str, argument: str, connection: duckdb.DuckDBPyConnection | None = None) -> str:
    with (connection or _parser()).cursor() as cursor:
        [(result,)] = cursor.execute(f"SELECT {call}", [argument]).fetchall()
    return str(result)


def walk(tree: Any, *, skip: str | None = None) -> Iterator[Node]:
    """Yield every node of a tree, except those under the key `skip`."""
    pending = [tree]
    while pending:
        part = pending.pop()
        if isinstance(part, dict):
            yield part
            part = [child for key, child in part.items() if key != skip]
        if isinstance(part, list):
            pending += reversed(part)


def reference(node: Node) -> list[str]:
    """Return the parts of a column's name. In `stage.upper()`, they are parsed as the function's schema."""
    return list(
        node["qualified_name"]["path"][:-1] if node.get("class") == "FUNCTION" else node.get("column_names", [])
    )


def columns_in(tree: Any, *, skip: str | None = None) -> list[str]:
    """Return the columns that a tree names, as they are spelt there and without their relations' names."""
    expressions = (node for node in walk(tree, skip=skip) if node.get("class") in ("COLUMN_REF", "FUNCTION"))
    return [name for node in expressions for name in reference(node)[-1:]]
