"""Finding slides on disk, and telling whether a slide's bytes have changed."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from slidelake import remote
from slidelake.errors import SlideError
from slidelake.slides.names import PICTURE_SUFFIXES, SLIDE_SUFFIXES

_SAMPLES, _SAMPLE_BYTES = 16, 16_384
_MISSING = "the file is not there. Run add-slides on the folder that now holds it, with its manifest if it has one"


def find_slides(folder: Path, *, pictures: bool) -> Iterator[Path]:
    """The slides below a folder. A folder of DICOM files is one slide."""
    suffixes = SLIDE_SUFFIXES | PICTURE_SUFFIXES if pictures else SLIDE_SUFFIXES
    entries = [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith(".")]
    if dicom_files(folder):
        yield folder
    mirax_data = {entry.stem for entry in entries if entry.suffix.lower() == ".mrxs"}
    for entry in entries:
        if entry.is_dir():
            if entry.name not in mirax_data:
                yield from find_slides(entry, pictures=pictures)
        elif entry.suffix.lower() in suffixes:
            yield entry


def dicom_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.[dD][cC][mM]"))


def slide_name(path: Path) -> str:
    is_folder = path.is_dir() or path.suffix[1:].isdigit()  # on S3, one that is named by a DICOM UID
    return path.name if is_folder else path.stem.removesuffix(".ome")


def stamp(uri: str) -> str:
    """Sizes and modification times. While these stand, the digest need not be taken again."""
    parts = remote.with_data(uri) if remote.is_remote(uri) else map(str, members(Path(uri)))
    if not (infos := [info for member in parts for info in remote.list_files(member)]):
        raise SlideError(_MISSING)
    return f"{sum(info.size for info in infos)}:{max(info.mtime_ns for info in infos)}"


def stamped_bytes(stamp: str) -> int:
    return int(stamp.partition(":")[0])


def content_digest(path: Path) -> str:
    """A digest of each file's size and evenly spread samples: reading a cohort whole would take hours."""
    digest = hashlib.sha256()
    for member in members(path):
        with member.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(str(size).encode())
            for sample in range(_SAMPLES):
                file.seek(max(0, size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def members(path: Path) -> list[Path]:
    """The files that make up a slide."""
    found = dicom_files(path) if path.is_dir() else [path]
    if not found or not path.exists():
        raise SlideError(_MISSING)
    return found + (sorted(path.with_suffix("").glob("*.*")) if path.suffix.lower() == ".mrxs" else [])
