"""Users' own tables. Their columns are arbitrary, so each is kept whole, as Parquet, in one row."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from slidelake._util.iteration import grouped
from slidelake.data.store.identity import KeyedBy, Patients
from slidelake.data.store.schemas import USER_TABLES
from slidelake.data.store.store import Store
from slidelake.errors import SlidelakeError

Kind = Literal["labels", "manifest"]

_NOTES_KEY = b"slidelake_sheet"
_NOTES = ("overrules", "keyed_by", "origin")


@dataclass(frozen=True)
class StoredTable:
    """A label table, or a cohort's own manifest columns, as the lake keeps it."""

    cohort: str
    kind: Kind
    source: str
    rows: pa.Table
    """The first column is `slide` for a manifest. For labels it is `patient`: identifiers, for `row_patients`."""
    overrules: bool = False
    """If true, its values win where other tables disagree."""
    keyed_by: KeyedBy | None = None
    origin: str | None = None
    """This is a digest of the path that it was read from. Early lakes have neither this nor `keyed_by`."""


def decode(row: Mapping[str, Any], columns: Callable[[str], bool] | None = None) -> StoredTable:
    """Read a stored row as a table. With `columns`, only the first column and those that it accepts are read."""
    file = pq.ParquetFile(pa.BufferReader(row["parquet"]))
    schema = file.schema_arrow
    first, *others = schema.names
    rows = file.read([first, *filter(columns, others)] if columns else None)
    notes = json.loads((schema.metadata or {}).get(_NOTES_KEY, "{}"))
    return StoredTable(row["cohort"], row["kind"], row["source"], rows.replace_schema_metadata(), **notes)


def encode(table: StoredTable) -> dict[str, Any]:
    """Return the row that stores a table."""
    notes = json.dumps({name: getattr(table, name) for name in _NOTES})
    sink = pa.BufferOutputStream()
    pq.write_table(table.rows.replace_schema_metadata({_NOTES_KEY: notes}), sink, write_statistics=False)
    parquet = sink.getvalue().to_pybytes()
    return {"cohort": table.cohort, "kind": table.kind, "source": table.source, "parquet": parquet}


def read_user_tables(store: Store, kind: Kind, columns: Callable[[str], bool] | None = None) -> list[StoredTable]:
    """Read all cohorts' tables of one kind. `columns` is as for `decode`."""
    return [decode(row, columns) for row in store[USER_TABLES].read().filter(pc.field("kind") == kind).to_pylist()]


def read_identifiers(store: Store) -> list[StoredTable]:
    """Read the first column of each label table, which is quick however wide the tables are."""
    return read_user_tables(store, "labels", lambda _: False)


def read_namesakes(store: Store, cohort: str, name: str) -> dict[str, StoredTable]:
    """Read a cohort's label tables that have this name, with or without folders before it."""
    rows = store[USER_TABLES].read(where=(pc.field("cohort") == cohort) & (pc.field("kind") == "labels")).to_pylist()
    return {row["source"]: decode(row) for row in rows if f"/{row['source']}".endswith(f"/{name}")}


def put_user_table(store: Store, table: StoredTable, replaced: Collection[str]) -> None:
    """Store a table in place of the cohort's tables named in `replaced`."""
    encoded = encode(table)

    def put(rows: pa.Table) -> pa.Table:
        stored = {(row["cohort"], row["kind"], row["source"]): row for row in rows.to_pylist()}
        if (table.cohort, table.kind, table.source) in stored and table.source not in replaced:
            raise SlidelakeError(f"Another job has just added a table named {table.source}. Run this again.")
        for source in set(replaced) - {table.source}:
            stored.pop((table.cohort, table.kind, source), None)
        stored[table.cohort, table.kind, table.source] = encoded  # in its old place, which decides words' spelling
        return store[USER_TABLES].rows(stored.values())

    store[USER_TABLES].change(put)


def row_patients(table: StoredTable, patients: Patients) -> list[str | None]:
    """Return each row's patient, who need not be in the cohort, or None where that would be a guess."""
    identifiers = table.rows.column(0).to_pylist()
    if table.keyed_by is None:
        return [patients.find(identifier) for identifier in identifiers]
    return patients.of_column(identifiers, table.keyed_by)


def patients_by_cohort(store: Store) -> dict[str, Patients]:
    """Return the patients of each cohort that has slides."""
    rows = store["slides"].read(["cohort", "patient", "slide"]).to_pylist()
    return {cohort: Patients(slides) for cohort, slides in grouped((row["cohort"], row) for row in rows).items()}


def labelled_patients(store: Store) -> set[tuple[str, str]]:
    """Return the cohort and name of every patient who has a row in a label table."""
    cohorts = patients_by_cohort(store)
    return {
        (table.cohort, patient)
        for table in read_identifiers(store)
        for patient in row_patients(table, cohorts.get(table.cohort, Patients([])))
        if patient is not None
    }
