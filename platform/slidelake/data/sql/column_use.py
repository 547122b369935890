"""Which columns of a relation a query asks for, by DuckDB's own parse of it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import duckdb

from slidelake.data.sql.syntax import Node, mentions, parse, reference, walk


@dataclass(frozen=True)
class ColumnUse:
    """How a query uses the columns of one relation."""

    names: frozenset[str] = frozenset()
    """These are all the column names in the query, of whichever relation, in lower case."""
    star: bool = False
    """This is true if a `*` passes on all of the relation's columns."""
    indirect: bool = False
    """This is true if it may use a column by a pattern or position, or in SQL that is built from text."""


def column_use(connection: duckdb.DuckDBPyConnection, sql: str, texts: Iterable[str], relation: str) -> ColumnUse:
    """Work out which columns of `relation` a query uses. `texts` are its parameters, which may hold SQL too."""
    try:
        tree = parse(sql, connection, compact=True)
    except RecursionError:
        return ColumnUse(indirect=True)
    if tree["error"]:
        return ColumnUse(indirect=True)
    nodes = list(walk(tree))
    tables = [node for node in nodes if _is_table(node, relation)]
    aliases = {relation, *map(_alias, tables)}
    selects = [node for node in nodes if node.get("type") == "SELECT_NODE"]
    # ORDER BY ALL is parsed as a star too, of the columns that are selected.
    ordered = [node["expression"] for node in nodes if "null_order" in node and "expr" not in node["expression"]]
    selected = [item for select in selects for item in select["select_list"] if not item.get("columns")]
    plain = set(map(id, [*ordered, *selected]))
    texts = [*texts, *(node.get("text", "") for node in nodes if node.get("kind") == "STRING")]
    star = any(_passes_on(select, relation, aliases) for select in selects)
    # After a star, any subquery or common table expression may hold the relation's columns.
    holders = [node for node in nodes if node.get("type") in ("BASE_TABLE", "SUBQUERY")] if star else tables
    row_names = {relation, *map(_alias, holders)}
    return ColumnUse(
        names=frozenset(name.casefold() for node in nodes for name in _column_names(node)),
        star=star,
        indirect=any(mentions(text, relation) for text in texts)
        or any(_runs_built_text(node) for node in nodes)
        or any("column_name_alias" in table for table in holders)
        or (star and any("aliases" in node for node in nodes))  # as in WITH t(a, b)
        or any(node.get("class") == "STAR" and id(node) not in plain for node in nodes)
        or any(_reaches_unnamed_columns(node, row_names) for node in nodes),
    )


def _is_table(node: Node, relation: str) -> bool:
    return node.get("type") == "BASE_TABLE" and node["table_name"].casefold() == relation


def _alias(table: Node) -> str:
    return str(table.get("alias") or table.get("table_name", "")).casefold()


def _column_names(node: Node) -> list[str]:
    renamed = [entry["key"]["column"] for entry in node.get("rename_list", [])]
    return [*reference(node), *node.get("using_columns", []), *renamed]


def _joined(table: Node) -> Iterator[Node]:
    if table["type"] == "JOIN":
        yield from _joined(table["left"])
        yield from _joined(table["right"])
    else:
        yield table


def _passes_on(select: Node, relation: str, aliases: set[str]) -> bool:
    stars = {item.get("relation_name", "").casefold() for item in select["select_list"] if item["class"] == "STAR"}
    from_relation = any(_is_table(table, relation) for table in _joined(select["from_table"]))
    return bool(stars & aliases) or ("" in stars and from_relation)


def _runs_built_text(node: Node) -> bool:
    """Return whether a node calls `query` with SQL that cannot be seen in one constant or parameter."""
    return node.get("function_name") in ("query", "query_table") and any(
        argument["expression"]["class"] not in ("CONSTANT", "PARAMETER") for argument in node.get("arguments", [])
    )


def _reaches_unnamed_columns(node: Node, row_names: set[str]) -> bool:
    whole_row = any(name.casefold() in row_names for name in reference(node)[-1:])
    return whole_row or node.get("type") in ("POSITIONAL_REFERENCE", "PIVOT") or node.get("ref_type") == "NATURAL"
