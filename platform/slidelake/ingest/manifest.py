"""Slides as users give them: files, folders, and manifests, which say whose each is and what else is known."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from slidelake import remote
from slidelake.errors import InputError, some
from slidelake.slides import files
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


def list_slides(paths: Sequence[str | os.PathLike[str]], *, mpp: float | None, sheet: str | None) -> list[Listing]:
    """The slides that files, folders and manifests name, each once."""
    given = {path: list(_list(path, pictures=mpp is not None, sheet=sheet)) for path in map(remote.resolve, paths)}
    seen = [it.file for found in given.values() for it in found if it.described is None]
    by_name = {files.slide_name(Path(file)): file for file in reversed(seen)}
    listings: dict[str, Listing] = {}
    for path, found in given.items():
        if not found:
            raise InputError(f"{path} holds no slides. Check the path; for PNG or JPEG pictures, give --mpp.")
        for listing in (_located(it, by_name) for it in found):
            earlier = listings.get(listing.file)
            both = earlier and earlier.described is not None and listing.described is not None
            if earlier and both and (earlier.patient, earlier.mpp) != (listing.patient, listing.mpp):
                raise InputError(f"{path} lists {listing.file} twice, with another patient or mpp. Keep one.")
            if not earlier or listing.described is not None:  # a manifest knows more than a folder
                listings[listing.file] = listing
    return list(listings.values())


def _located(listing: Listing, by_name: dict[str, str]) -> Listing:
    """Other tools' tables give a slide's name, or its feature file's: look for it in the folders given."""
    path = Path(listing.file)
    if listing.described is None or not by_name or remote.exists(listing.file):
        return listing
    return replace(listing, file=by_name.get(path.name) or by_name.get(files.slide_name(path), listing.file))


def _list(path: str, *, pictures: bool, sheet: str | None) -> Iterator[Listing]:
    if path.lower().endswith(TABLE_SUFFIXES):
        with remote.local_copy(path) as manifest:
            listings = read_manifest(manifest, sheet)
        for listing in listings:
            absolute = remote.is_remote(listing.file) or listing.file.startswith(("/", "~"))
            file = listing.file if absolute else f"{path.rpartition('/')[0]}/{listing.file}"
            yield replace(listing, file=_whole(remote.resolve(file)))
    elif remote.is_remote(path):
        objects = (remote.S3 + info.path for info in remote.list_files(path))
        yield from (Listing(_whole(it)) for it in objects if it.lower().endswith((*files.SLIDE_SUFFIXES, ".dcm")))
    elif Path(path).is_dir():
        yield from (Listing(str(file)) for file in files.find_slides(Path(path), pictures=pictures))
    elif Path(path).exists():
        yield Listing(_whole(path))
    else:
        raise InputError(f"{path} is not there. Check the path.")


def _whole(path: str) -> str:
    return path.rpartition("/")[0] if path.lower().endswith(".dcm") else path


def read_manifest(path: Path, sheet: str | None) -> list[Listing]:
    table = read_table(path, sheet)
    file = table.require(*_FILE, remedy="Name the column of slide files `path`.")
    patient, mpp = table.find(*_PATIENT), table.find("mpp")
    if mpp and pa.types.is_string(table.columns[mpp].type):
        cause = table.doubts.get(mpp, f"it holds {some(dict.fromkeys(filter(None, table.texts[mpp])))}")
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
