"""Slides as users give them: files, folders and manifests."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from slidelake._util import remote
from slidelake._util.console import log
from slidelake._util.iteration import grouped
from slidelake.data.ingest.manifest import Listing, Matcher, read_manifest
from slidelake.data.tables.cells import EXCEL_SUFFIXES
from slidelake.errors import InputError, SlideError, counted, itemised, some
from slidelake.slides import files
from slidelake.slides.finding import find_objects, find_slides
from slidelake.slides.names import FEATURE_SUFFIXES

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", *EXCEL_SUFFIXES)
_NAMED = 50


def list_slides(
    paths: Sequence[str | os.PathLike[str]], *, pictures: bool, sheet: str | None, encoding: str | None
) -> tuple[list[Listing], dict[str, str]]:
    """List the slides that files, folders and manifests name, each once, and say why some rows name none."""
    places = [remote.resolve(path) for path in paths]
    manifests = [place for place in places if place.lower().endswith(TABLE_SUFFIXES)]
    passed_over: dict[str, str] = {}
    searched = (place for place in places if place not in manifests)
    found = dict.fromkeys(file for place in searched for file in _find(place, pictures, passed_over))
    listings: dict[str, Listing] = {}
    failures = {}
    for manifest in manifests:
        with remote.local_copy(manifest) as path:
            rows = read_manifest(path, sheet, encoding)
        matcher = Matcher(rows, found)
        for row in rows:
            place = row.file
            try:
                place = _place(row.file, manifest)
                file = place if place in found or not found else _locate(row, place, matcher)
            except (InputError, OSError) as error:
                failures[place] = str(error).rstrip(".")
                continue
            earlier = listings.get(file, row)
            if (earlier.patient, earlier.mpp) != (row.patient, row.mpp):
                raise InputError(f"{manifest} lists {file} twice, with another patient or mpp. Keep one.")
            listings[file] = replace(row, file=file)
    if others := {file: reason for file, reason in passed_over.items() if file not in listings and file not in found}:
        log.warning("%s", itemised(f"Passed over {counted(len(others), 'file')} that could be slides:", _lines(others)))
    return [*listings.values(), *(Listing(file) for file in found if file not in listings)], failures


def _find(place: str, pictures: bool, passed_over: dict[str, str]) -> list[str]:
    skipped: dict[str, str] = {}
    if remote.is_remote(place):
        found = list(find_objects([remote.S3 + info.path for info in remote.list_files(place)], skipped))
    elif Path(place).is_dir():
        found = [str(slide) for slide in find_slides(Path(place), pictures, skipped)]
    elif Path(place).exists():
        found = [_whole(place)]
    else:
        raise InputError(f"{files.printable(place)} is not there. Check the path.")
    if not found:
        summary = f"{files.printable(place)} holds no slides. Check the path; for PNG or JPEG pictures, give --mpp."
        raise InputError(itemised(summary, _lines(skipped)))
    passed_over.update(skipped)
    return found


def _lines(passed_over: dict[str, str]) -> list[str]:
    """Return a line for each reason, with the files that it applies to."""
    by_reason = grouped((reason, files.printable(file)) for file, reason in passed_over.items())
    return [f"{some(names, _NAMED)}: {reason}." for reason, names in by_reason.items()]


def _place(file: str, manifest: str) -> str:
    if "\0" in file:
        raise SlideError("it is not a path. Correct the manifest")
    absolute = remote.is_remote(file) or file.startswith(("/", "~/"))
    return _whole(remote.resolve(file if absolute else f"{manifest.rpartition('/')[0]}/{file}"))


def _locate(row: Listing, place: str, matcher: Matcher) -> str:
    """Look in the given folders for a row's slide, as other tools' tables give only its name or feature file."""
    namesakes = matcher.namesakes(row)
    meant = matcher.files(row)
    if not namesakes or (_may_be_slide(place) and remote.exists(place)):
        return place
    if len(meant) > 1:
        raise SlideError(f"it could be any of {some(meant, 3)}. Give its path in the manifest")
    if not meant:
        raise SlideError(f"the file is not there, and {namesakes[0]} may be another patient's. Correct the manifest")
    return meant[0]


def _may_be_slide(place: str) -> bool:
    """Rule out feature files and plain folders, which may lie beside the manifest under a slide's name."""
    if place.lower().endswith(FEATURE_SUFFIXES):
        return False
    return not Path(place).is_dir() or files.is_zarr(place) or bool(files.dicom_files(Path(place)))


def _whole(path: str) -> str:
    return path.rpartition("/")[0] if path.lower().endswith(".dcm") else path
