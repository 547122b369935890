"""Manifests: tables that say whose each slide is, and what else is known of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from slidelake._util.console import log
from slidelake._util.iteration import grouped
from slidelake.data.store.identity import Lookup, is_summary, without_decimals
from slidelake.data.store.schemas import SLIDES, USER_TABLES
from slidelake.data.store.store import Store
from slidelake.data.store.user_tables import StoredTable, decode, encode
from slidelake.data.tables.reader import UserTable, read_table
from slidelake.errors import InputError, counted, some
from slidelake.slides.names import FEATURE_SUFFIXES, parse_barcode, read_sample_type, slide_name

_FILE = ("path", "uri", "file", "filename", "filepath", "wsi", "slide_path", "slide", "slide_id")
_PATIENT = ("patient", "patient_id", "case_id", "case", "subject", "subject_id")
_DESCRIPTIONS = ("sample_type", "preparation", "site")
_TISSUE = ("tissue_type", "specimen_type")  # GDC's and TCIA's, which may also hold words such as `biopsy`

_MAX_COLUMNS = 1_000  # each is a column of `slides`, which most queries read


@dataclass(frozen=True)
class Listing:
    """One slide, as the user gave it."""

    file: str
    patient: str | None = None
    mpp: float | None = None
    described: dict[str, str] | None = None
    """This is None for a file that no manifest lists."""
    own: pa.Table | None = None
    """This is the slide's row of the manifest's other columns."""


def read_manifest(path: Path, sheet: str | None, encoding: str | None) -> list[Listing]:
    """Read the slides that a manifest lists."""
    table = read_table(path, sheet, encoding=encoding)
    if len(table.columns) > _MAX_COLUMNS:
        raise InputError(
            f"{path} has {len(table.columns):,} columns, and a manifest may have {_MAX_COLUMNS:,}. "
            "Keep those that describe slides, and give the table to add-labels."
        )
    file = table.require(*_FILE, remedy="Name the column of slide files `path`.")
    patient = table.find(*_PATIENT)
    mpp = table.find("mpp")
    rows = _rows_of_slides(table, file, patient)
    table = table.take(rows)
    if mpp and pa.types.is_string(table.columns[mpp].type):
        cause = table.doubts.get(mpp, f"it holds {some(dict.fromkeys(filter(None, table.texts(mpp))))}")
        raise InputError(f"{path}: the {mpp} column must be µm/px, as numbers or empty, but {cause}.")
    own = table.others({file, patient, mpp, *map(table.find, _DESCRIPTIONS)}, reserved=SLIDES.names)
    own_rows = pa.table(own)
    names = [name.replace("\\", "/") for name in table.texts(file) if name]
    patients = without_decimals(table.texts(patient)) if patient else [None] * len(rows)
    scales = table.columns[mpp].to_pylist() if mpp else [None] * len(rows)
    return [
        Listing(name, patients[index], scales[index], described, own_rows.slice(index, 1) if own else None)
        for index, (name, described) in enumerate(zip(names, _descriptions(table, names), strict=True))
    ]


def _rows_of_slides(table: UserTable, file: str, patient: str | None) -> list[int]:
    """Return the rows that list slides. One that names neither a slide nor a patient holds units or totals."""
    names = table.texts(file)
    owners = table.texts(patient) if patient else names
    rows = []
    for index, (name, owner) in enumerate(zip(names, owners, strict=True)):
        if all(not text or is_summary(text) for text in (name, owner)):
            continue
        if not name or not owner:
            raise InputError(
                f"{table.path}: row {index + 1} below the header has no {patient if name else file}. "
                "Fill it in, or delete the row."
            )
        rows.append(index)
    if not rows:
        raise InputError(f"{table.path} has no slide in its {file} column. Check that it is the right file.")
    if others := len(names) - len(rows):
        log.info("%s: left out %s with neither a slide nor a patient.", table.path.name, counted(others, "row"))
    return rows


def _descriptions(table: UserTable, files: Sequence[str]) -> Iterable[dict[str, str]]:
    columns = {key: table.texts(name) for key in (*_DESCRIPTIONS, *_TISSUE) if (name := table.find(key))}
    for index, file in enumerate(files):
        texts = {key: text for key, column in columns.items() if (text := column[index])}
        described = {key: texts[key] if key == "site" else texts[key].lower() for key in _DESCRIPTIONS if key in texts}
        if sample_type := _sample_type(texts, file):
            described["sample_type"] = sample_type
        yield described


def _sample_type(texts: dict[str, str], file: str) -> str | None:
    if stated := read_sample_type(texts.get("sample_type", "")):
        return stated
    tissue = next(filter(None, (read_sample_type(texts.get(key, "")) for key in _TISSUE)), None)
    barcode = parse_barcode(slide_name(file))
    if tissue and tissue != "normal" and barcode and barcode.sample_type not in (None, "normal"):
        return barcode.sample_type  # GDC's `Tumor` says less than the name's `primary` or `metastatic`
    return tissue


class Matcher:
    """Finds the file that a manifest's row means, where it gives a name or a path that is not there."""

    def __init__(self, listings: Sequence[Listing], files: Iterable[str]) -> None:
        self._files = grouped((slide_name(file), file) for file in files)
        self._found_folders = {_folder(file) for namesakes in self._files.values() for file in namesakes} - {""}
        self._names = Lookup((name, name) for name in self._files)
        owners = grouped((_folder(listing.file), listing.patient or listing.file) for listing in listings)
        self._own_folders = {folder for folder, names in owners.items() if folder and len(set(names)) == 1}
        self._taken = self._own_folders | {listing.patient for listing in listings}

    def namesakes(self, listing: Listing) -> list[str]:
        """Return the files that have the row's slide name, in any folder."""
        return self._files.get(self._names.get(slide_name(listing.file)) or "", [])

    def files(self, listing: Listing) -> list[str]:
        """Return the files that a row may mean. A patient's folder counts: `P1/HE.tif` is not `P2/HE.tif`."""
        namesakes = self.namesakes(listing)
        folder = _folder(listing.file)
        if parse_barcode(slide_name(listing.file)):
            return namesakes
        if folder in self._found_folders:
            return [file for file in namesakes if _folder(file) == folder]
        if folder not in self._own_folders:
            return namesakes
        # Slides and their features are kept in different trees, so then only another patient's folder counts.
        other_kind = [file for file in namesakes if _is_features(file) != _is_features(listing.file)]
        return [file for file in other_kind if _folder(file) == listing.patient or _folder(file) not in self._taken]


def _folder(file: str) -> str:
    return PurePosixPath(file).parent.name


def _is_features(file: str) -> bool:
    return file.lower().endswith(FEATURE_SUFFIXES)


def store_own_columns(store: Store, cohort: str, own: dict[str, pa.Table]) -> None:
    """Keep manifests' own columns, by slide name. A column given again for a slide replaces its value."""
    table = store[USER_TABLES]
    same = (pc.field("cohort") == cohort) & (pc.field("kind") == "manifest")

    def update(stored: pa.Table) -> pa.Table:
        rows: dict[str, dict[str, Any]] = {}
        for earlier in stored.filter(same).to_pylist():
            rows = {row["slide"]: row for row in decode(earlier).rows.to_pylist()}
        names = {name.casefold(): name for row in [{"slide": ""}, *rows.values()] for name in row}
        for slide, values in own.items():
            given = {names.setdefault(key.casefold(), key): value for key, value in values.to_pylist()[0].items()}
            rows[slide] = rows.get(slide, {"slide": slide}) | given
        merged = pa.table({name: _column([row.get(name) for row in rows.values()]) for name in names.values()})
        return pa.concat_tables(
            [stored.filter(~same), table.rows([encode(StoredTable(cohort, "manifest", "", merged))])]
        )

    if own:
        table.change(update)


def _column(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except pa.ArrowException:  # numbers in one manifest, and words in another
        return pa.array([None if value is None else str(value) for value in values])
