"""The files that make up a slide, and telling whether their bytes have changed."""

import hashlib
import os
from pathlib import Path

import xxhash

from slidelake._util import remote
from slidelake.errors import SlideError

_SAMPLES = 16
_SAMPLE_BYTES = 16_384
_SAMPLED_CHUNKS = 64
_BLOCK_BYTES = 4 << 20
_MISSING = "the file is not there. Run add-slides on the folder that now holds it, with its manifest if it has one"


def printable(path: str | os.PathLike[str]) -> str:
    """Return a path as text that can be shown and stored. Bytes that are not UTF-8 become `\\xe9`."""
    return os.fspath(path).encode(errors="surrogateescape").decode(errors="backslashreplace")


def require_utf8(path: str) -> None:
    """Refuse a slide whose path could not be stored as it is."""
    if printable(path) != path:
        raise SlideError("its name, or its folder's, is not UTF-8. Rename it, or set a UTF-8 locale")


def dicom_files(folder: Path) -> list[Path]:
    """List a folder's DICOM files, less the hidden ones."""
    return sorted(file for file in folder.iterdir() if file.suffix.lower() == ".dcm" and not file.name.startswith("."))


def stamp(uri: str) -> str:
    """Return a slide's total size and latest modification time. While these stay, its digest is not taken again."""
    parts = remote.with_data(uri) if remote.is_remote(uri) or is_zarr(uri) else map(str, members(Path(uri)))
    if not (infos := [info for member in parts for info in remote.list_files(member)]):
        raise SlideError(_MISSING)
    return f"{sum(info.size for info in infos)}:{max(info.mtime_ns for info in infos)}"


def stamped_bytes(stamp: str) -> int:
    """Return the size that a stamp holds."""
    return int(stamp.partition(":")[0])


def keeps_time(stamp: str, earlier: str) -> bool:
    """Say whether a stamp has the earlier one's time, perhaps rounded by an archive or a coarser file system."""
    lost_ns = int(earlier.partition(":")[2]) - int(stamp.partition(":")[2])
    return -1_000 < lost_ns < 1_000_000_000


def content_digest(path: Path) -> str:
    """Hash each file's size and evenly spread samples. This tells slides apart, but may miss an edit."""
    digest = hashlib.sha256()
    sampled = members(path)
    if is_zarr(path):  # it may have a million files
        digest.update(str(len(sampled)).encode())
        sampled = sampled[:: -(-len(sampled) // _SAMPLED_CHUNKS)]
    for member in sampled:
        with member.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(str(size).encode())
            for sample in range(_SAMPLES):
                file.seek(max(0, size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def whole_digest(path: Path) -> str:
    """Hash every byte of a slide's files."""
    digest = xxhash.xxh3_128()
    for member in members(path):
        with member.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()


def members(path: Path) -> list[Path]:
    """List the files that make up a slide."""
    found = [path]
    if path.is_dir():
        found = _files_below(path) if is_zarr(path) else dicom_files(path)
    if not found or not path.exists():
        raise SlideError(_MISSING)
    if (folder := data_folder(path)) is None:
        return found
    return found + (sorted(folder.glob("*.*")) if path.suffix.lower() == ".mrxs" else _files_below(folder))


def data_folder(path: Path) -> Path | None:
    """Return the folder in which an MRXS or a VSI slide keeps its pixels."""
    return next(map(Path, remote.with_data(str(path))[1:]), None)


def is_zarr(path: str | Path) -> bool:
    """Say whether a path names a Zarr folder."""
    return str(path).lower().endswith(".zarr")


def _files_below(folder: Path) -> list[Path]:
    return sorted(Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
