"""Finding the slides in a folder, and the files that look like slides but are passed over."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from slidelake._util import remote
from slidelake.slides import files
from slidelake.slides.names import FEATURE_SUFFIXES, PICTURE_SUFFIXES, SLIDE_SUFFIXES, UNREAD_FORMATS, slide_name

_PICTURES = "A PNG or JPEG picture is added from a folder only with --mpp"
_PICTURES_ON_S3 = "A PNG or JPEG picture on S3 is added only from a manifest"
_CONVERTED = "This format cannot be read, and the slide of the same name is taken instead"
_TIFF = "This is a TIFF file without a slide's extension. If it is a whole slide, rename it"
_DICOM = "This is a DICOM file without the extension .dcm. If it is part of a slide, rename it"
_PACKED = "This looks like a packed slide. Unpack it"
_LARGE = "This is as large as a slide, but in no known format. If it is one, unpack it or export it as OME-TIFF"
_SMALLEST_SLIDE_BYTES = 20_000_000
_ARCHIVES = (".zip", ".gz", ".tar", ".tgz", ".7z", ".bz2", ".xz")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NO_SLIDES = {".dcm", ".csv", ".tsv", ".txt", ".xml", ".json", ".geojson", ".npy", ".npz", *FEATURE_SUFFIXES}


def find_slides(folder: Path, pictures: bool, skipped: dict[str, str], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the slides below a folder, and note in `skipped` why files that could be slides are not among them.

    A folder of DICOM files is one slide, and so is a Zarr folder.
    """
    if folder.resolve() in above:  # a link leads back here
        return
    if files.is_zarr(folder):
        yield folder
        return
    try:
        entries = [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith(".")]
        folders = {entry for entry in entries if entry.is_dir()}
    except OSError:
        yield folder  # to be refused by name, with the cause, among the slides
        return
    if files.dicom_files(folder):
        yield folder
    data = {files.data_folder(entry) for entry in entries}
    slides = _slide_files([entry for entry in entries if entry not in folders], pictures, skipped)
    for entry in entries:
        if entry in slides:
            yield entry
        elif entry in folders and entry not in data:
            yield from find_slides(entry, pictures, skipped, above=(*above, folder.resolve()))


def find_objects(uris: Sequence[str], skipped: dict[str, str]) -> Iterator[str]:
    """Yield the slides among the objects below an S3 prefix, judged by their names alone."""
    data = tuple(f"{folder}/" for uri in uris for folder in remote.with_data(uri)[1:])
    for uri in uris:
        suffix = PurePosixPath(uri).suffix.lower()
        if zarr := re.match(r".*?\.zarr(?=/)", uri, re.IGNORECASE):
            yield zarr[0]
        elif suffix == ".dcm":
            yield uri.rpartition("/")[0]
        elif suffix in SLIDE_SUFFIXES:
            yield uri
        elif suffix in PICTURE_SUFFIXES and not uri.startswith(data):
            skipped[uri] = _PICTURES_ON_S3


def _slide_files(entries: Sequence[Path], pictures: bool, skipped: dict[str, str]) -> set[Path]:
    suffixes = {entry: entry.suffix.lower() for entry in entries}
    readable = {slide_name(entry) for entry in entries if suffixes[entry] in SLIDE_SUFFIXES - UNREAD_FORMATS.keys()}
    # A VMS or VMU slide keeps its pixels, its map and its macro image in files that begin with its name.
    hamamatsu = tuple(entry.stem for entry in entries if suffixes[entry] in (".vms", ".vmu"))
    slides = set()
    for entry, suffix in suffixes.items():
        reason = None
        if suffix in UNREAD_FORMATS and slide_name(entry) in readable:
            reason = _CONVERTED
        elif suffix in (*PICTURE_SUFFIXES, ".ngr") and entry.name.startswith(hamamatsu):
            continue
        elif suffix in SLIDE_SUFFIXES or (pictures and suffix in PICTURE_SUFFIXES):
            slides.add(entry)
        elif suffix in PICTURE_SUFFIXES:
            reason = _PICTURES
        elif suffix in _ARCHIVES and SLIDE_SUFFIXES.intersection(map(str.lower, entry.suffixes)):
            reason = _PACKED
        elif suffix not in _NO_SLIDES:
            reason = _by_content(entry)
        if reason:
            skipped[str(entry)] = reason
    return slides


def _by_content(path: Path) -> str | None:
    if not path.is_file() or path.name == "DICOMDIR":  # reading a pipe would wait for ever
        return None
    try:
        with path.open("rb") as file:
            start = file.read(132)
        size = path.stat().st_size
    except OSError:
        return None
    if start[128:] == b"DICM":
        return _DICOM
    if start.startswith(_TIFF_SIGNATURES):
        return _TIFF
    return _LARGE if size >= _SMALLEST_SLIDE_BYTES else None
