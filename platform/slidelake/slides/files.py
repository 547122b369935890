"""Finding slides on disk, and telling whether a slide's bytes have changed."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import xxhash

from slidelake import remote
from slidelake.errors import SlideError
from slidelake.slides.names import PICTURE_SUFFIXES, SLIDE_SUFFIXES

_SAMPLES, _SAMPLE_BYTES = 16, 16_384
_BLOCK_BYTES = 4 << 20
_MISSING = "the file is not there. Run add-slides on the folder that now holds it, with its manifest if it has one"


def find_slides(folder: Path, *, pictures: bool, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The slides below a folder. A folder of DICOM files is one slide."""
    if folder.resolve() in above:  # a link leads back here
        return
    suffixes = SLIDE_SUFFIXES | PICTURE_SUFFIXES if pictures else SLIDE_SUFFIXES
    try:
        entries = [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith(".")]
        folders = {entry for entry in entries if entry.is_dir()}
    except OSError:
        yield folder  # to be refused by name, with the cause, among the slides
        return
    if dicom_files(folder):
        yield folder
    mirax_data = {entry.stem for entry in entries if entry.suffix.lower() == ".mrxs"}
    for entry in entries:
        if entry in folders:
            if entry.name not in mirax_data:
                yield from find_slides(entry, pictures=pictures, above=(*above, folder.resolve()))
        elif entry.suffix.lower() in suffixes:
            yield entry


def printable(path: str | os.PathLike[str]) -> str:
    """A path as text that can be shown and stored: bytes that are not UTF-8 become `\\xe9`."""
    return os.fspath(path).encode(errors="surrogateescape").decode(errors="backslashreplace")


def require_utf8(path: str) -> None:
    if printable(path) != path:
        raise SlideError("its name, or its folder's, is not UTF-8. Rename it, or set a UTF-8 locale")


def dicom_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.suffix.lower() == ".dcm" and not file.name.startswith("."))


def stamp(uri: str) -> str:
    """Sizes and modification times. While these stand, the digest need not be taken again."""
    parts = remote.with_data(uri) if remote.is_remote(uri) else map(str, members(Path(uri)))
    if not (infos := [info for member in parts for info in remote.list_files(member)]):
        raise SlideError(_MISSING)
    return f"{sum(info.size for info in infos)}:{max(info.mtime_ns for info in infos)}"


def stamped_bytes(stamp: str) -> int:
    return int(stamp.partition(":")[0])


def keeps_time(stamp: str, earlier: str) -> bool:
    """Whether a stamp is the earlier one, or that one as an archive or a coarser file system has rounded it."""
    lost_ns = int(earlier.partition(":")[2]) - int(stamp.partition(":")[2])
    return -1_000 < lost_ns < 1_000_000_000


def content_digest(path: Path) -> str:
    """A digest of each file's size and evenly spread samples. It tells slides apart, but may miss an edit."""
    digest = hashlib.sha256()
    for member in members(path):
        with member.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(str(size).encode())
            for sample in range(_SAMPLES):
                file.seek(max(0, size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def whole_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    for member in members(path):
        with member.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()


def members(path: Path) -> list[Path]:
    """The files that make up a slide."""
    found = dicom_files(path) if path.is_dir() else [path]
    if not found or not path.exists():
        raise SlideError(_MISSING)
    return found + (sorted(path.with_suffix("").glob("*.*")) if path.suffix.lower() == ".mrxs" else [])
