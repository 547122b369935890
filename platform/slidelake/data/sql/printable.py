"""Converting a query's result to types that Python can print."""

import duckdb
from duckdb.sqltypes import VARCHAR, DuckDBPyType

from slidelake.data.sql.syntax import quoted

# Python has no date for 'infinity' or a year past 9999, and Arrow gives some of the others as raw bytes.
_WRITTEN_BY_DUCKDB = ("date", "time", "interval", "bit", "bignum", "uhugeint", "union", "variant", "geometry")


def printable(result: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
    """Return the same columns, with dates, times and rarer types as the text that DuckDB writes."""
    types = [_printable_type(type) for type in result.types]
    if types == result.types:
        return result
    columns = enumerate(zip(result.columns, types, strict=True), 1)
    return result.select(", ".join(f"#{number}::{type} AS {quoted(name)}" for number, (name, type) in columns))


def _printable_type(type: DuckDBPyType) -> DuckDBPyType:
    if type.id.startswith(_WRITTEN_BY_DUCKDB):
        return VARCHAR
    if type.id not in ("list", "array", "struct", "tuple", "map"):
        return type
    # An array's children include its length, and a tuple's have no names.
    children = enumerate(type.children, 1)
    given = {name or f"element{index}": child for index, (name, child) in children if isinstance(child, DuckDBPyType)}
    wanted = {name: _printable_type(child) for name, child in given.items()}
    if wanted == given:
        return type
    if type.id in ("struct", "tuple"):
        return duckdb.struct_type(wanted)
    return duckdb.map_type(*wanted.values()) if type.id == "map" else duckdb.list_type(*wanted.values())
