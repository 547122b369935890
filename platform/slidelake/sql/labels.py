"""Merging a lake's label tables. Rows that agree collapse; a value that is in dispute is NULL."""

import duckdb
import pyarrow as pa

from slidelake.sql.text import literal, quoted
from slidelake.store.sheets import Patients, Sheet, patients_by_cohort, read_sheets
from slidelake.store.store import Store

_ORIGIN = '"\x1fsource"'  # no user's column has this name
_NO_DISPUTES = """SELECT ''::TEXT cohort, ''::TEXT patient, ''::TEXT "column", []::TEXT[] "values",
    []::TEXT[] sources LIMIT 0"""


def define_labels(connection: duckdb.DuckDBPyConnection, store: Store) -> str:
    columns = _stack(connection, store)
    agreed = "".join(f", CASE WHEN min({c}) = max({c}) THEN min({c}) END AS {c}" for c in map(quoted, columns))
    return f"SELECT cohort, patient{agreed} FROM _label_rows GROUP BY cohort, patient"


def define_disputes(connection: duckdb.DuckDBPyConnection, store: Store) -> str:
    if not (columns := _stack(connection, store)):
        return _NO_DISPUTES
    found = ", ".join(
        f"CASE WHEN min({c}) <> max({c}) THEN {{'column': {literal(name)}, "
        f"'values': list_sort(list_distinct(list({c}::TEXT))), "
        f"'sources': list_sort(list_distinct(list(CASE WHEN {c} IS NOT NULL THEN {_ORIGIN} END)))}} END"
        for name, c in zip(columns, map(quoted, columns), strict=True)
    )
    return f"""SELECT cohort, patient, dispute.* FROM (
        SELECT cohort, patient, unnest([{found}]) AS dispute FROM _label_rows GROUP BY cohort, patient
    ) WHERE dispute IS NOT NULL"""


def mixed_columns(sheets: list[Sheet]) -> dict[str, dict[str, Sheet]]:
    """The columns that tables give as different kinds of value, and that are therefore text, with a table of each."""
    kinds: dict[str, dict[str, Sheet]] = {}
    for sheet in sheets:
        for field in sheet.rows.schema:
            if not pa.types.is_null(field.type):
                kinds.setdefault(field.name.casefold(), {})[_kind(field.type)] = sheet
    return {name: own for name, own in kinds.items() if len(own) > 1}


def _kind(type: pa.DataType) -> str:
    if pa.types.is_temporal(type):
        return "dates"
    return "numbers" if pa.types.is_primitive(type) or pa.types.is_decimal(type) else "text"


def _stack(connection: duckdb.DuckDBPyConnection, store: Store) -> list[str]:
    """Define `_label_rows`, every row of every table, and return the users' columns."""
    patients = patients_by_cohort(store)
    parts = [f"SELECT ''::TEXT cohort, ''::TEXT patient, ''::TEXT {_ORIGIN} WHERE false"]
    mixed = mixed_columns(sheets := read_sheets(store, "labels"))
    for number, sheet in enumerate(sheets):
        find = patients.get(sheet.cohort, Patients([])).find
        found = pa.array(map(find, sheet.rows["patient"].to_pylist()), pa.string())
        connection.register(f"_labels_{number}", sheet.rows.set_column(0, "patient", found))
        columns = (
            f"{quoted(name)}::TEXT AS {quoted(name)}" if name.casefold() in mixed else quoted(name)
            for name in sheet.rows.column_names
        )
        named = f"{literal(sheet.cohort)} cohort, {literal(sheet.source)} {_ORIGIN}"
        parts.append(f"SELECT {named}, {', '.join(columns)} FROM _labels_{number}")
    connection.execute(f"CREATE OR REPLACE TEMP VIEW _label_rows AS {' UNION ALL BY NAME '.join(parts)}")
    return connection.view("_label_rows").columns[3:]
