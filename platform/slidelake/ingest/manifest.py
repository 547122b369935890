"""A table that says, for each slide, whose it is and what else is known of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from slidelake.errors import InputError
from slidelake.store.schemas import SLIDES
from slidelake.store.sheets import Sheet, decode, encode
from slidelake.store.store import Store
from slidelake.tables.cells import EXCEL_SUFFIXES
from slidelake.tables.reader import read_table

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", *EXCEL_SUFFIXES)
_FILE = ("path", "uri", "file", "filename", "filepath", "wsi", "slide_path", "slide", "slide_id")
_PATIENT = ("patient", "patient_id", "case_id", "case", "subject", "subject_id")
_DESCRIPTIONS = ("sample_type", "preparation", "site")


@dataclass(frozen=True)
class Listing:
    """One slide, as the user gave it."""

    file: str
    patient: str | None = None
    mpp: float | None = None
    described: dict[str, str] | None = None
    own: pa.Table | None = None
    """One row of the manifest's own columns."""


def read_manifest(path: Path, sheet: str | None) -> list[Listing]:
    table = read_table(path, sheet)
    file = table.require(*_FILE, remedy="Name the column of slide files `path`.")
    patient, mpp = table.find(*_PATIENT), table.find("mpp")
    if mpp and pa.types.is_string(table.columns[mpp].type):
        cause = table.doubts.get(mpp, "it holds text")
        raise InputError(f"{path}: the {mpp} column must be µm/px, as numbers or empty, but {cause}.")
    described = {key: column for key in _DESCRIPTIONS if (column := table.find(key))}
    own = table.others({file, patient, mpp, *described.values()}, reserved=SLIDES.names)
    own_rows = pa.table(own)
    listings = []
    for at, name in enumerate(table.texts[file]):
        if name is None or (patient and table.texts[patient][at] is None):
            lacking = patient if name else file
            raise InputError(f"{path}: row {at + 1} below the header has no {lacking}. Fill it in, or delete the row.")
        texts = {key: text for key, column in described.items() if (text := table.texts[column][at])}
        listings.append(
            Listing(
                file=name.replace("\\", "/"),
                patient=table.texts[patient][at] if patient else None,
                mpp=table.columns[mpp][at].as_py() if mpp else None,
                described={key: text if key == "site" else text.lower() for key, text in texts.items()},
                own=own_rows.slice(at, 1) if own else None,
            )
        )
    return listings


def store_own_columns(store: Store, cohort: str, own: dict[str, pa.Table]) -> None:
    """Keep manifests' own columns, by slide name. A column given again for a slide replaces its value."""
    table, same = store["sheets"], (pc.field("cohort") == cohort) & (pc.field("kind") == "manifest")

    def update(sheets: pa.Table) -> pa.Table:
        rows: dict[str, dict[str, Any]] = {}
        for earlier in sheets.filter(same).to_pylist():
            rows = {row["slide"]: row for row in decode(earlier).rows.to_pylist()}
        names = {name.casefold(): name for row in [{"slide": ""}, *rows.values()] for name in row}
        for slide, values in own.items():
            given = {names.setdefault(key.casefold(), key): value for key, value in values.to_pylist()[0].items()}
            rows[slide] = rows.get(slide, {"slide": slide}) | given
        merged = pa.table({name: _column([row.get(name) for row in rows.values()]) for name in names.values()})
        return pa.concat_tables([sheets.filter(~same), table.rows([encode(Sheet(cohort, "manifest", "", merged))])])

    if own:
        table.change(update)


def _column(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except pa.ArrowException:  # numbers in one manifest, and words in another
        return pa.array([None if value is None else str(value) for value in values])
