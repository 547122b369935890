"""Where a DICOM file's frames lie in it, and which tile each of them is (DICOM PS3.5 A.4 and PS3.3 C.7.6.17)."""

import mmap
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from slidelake.errors import SlideError
from slidelake.slides.image import UnusualLayoutError

_ITEM = b"\xfe\xff\x00\xe0"
_ITEM_HEADER = 8
_FRAME_GROUPS = 0x52009230
_PIXEL_DATA = 0x7FE00010
# pydicom takes a quarter of a minute to parse the groups of 100,000 frames. So we search their bytes for three tags.
_AFTER_GROUPS = re.compile(rb"\xe0\x7f(?:\x01\x00OV|\x10\x00)")  # the extended offset table, or the pixel data
_COLUMN = re.compile(rb"\x48\x00\x1e\x02(?:SL\x04\x00|\x04\x00\x00\x00)(....)", re.DOTALL)
_ROW = re.compile(rb"\x48\x00\x1f\x02(?:SL\x04\x00|\x04\x00\x00\x00)(....)", re.DOTALL)
_Z_OFFSET = re.compile(rb"\x40\x00\x4a\x07.... *([-+.\deE]*\d)", re.DOTALL)


class Instance(NamedTuple):
    """One open DICOM file, and its tags."""

    file: BinaryIO
    tags: Any
    frame_groups: bytes  # The Per-Frame Functional Groups Sequence, as it is stored.
    pixel_data: int  # The offset of the Pixel Data element.


def read_instance(file: BinaryIO) -> Instance:
    """Read a DICOM file's tags, leaving its per-frame groups unparsed."""
    from pydicom import errors, filereader  # takes a moment, and few cohorts need it

    try:
        tags = filereader.read_partial(file, stop_when=lambda tag, *_: tag >= _FRAME_GROUPS)
    except errors.InvalidDicomError:
        name = Path(file.name).name
        raise SlideError(f"its file {name} is not DICOM. Copy that again or, if it is a stray, remove it") from None
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        after = _AFTER_GROUPS.search(content, file.tell())
        frame_groups = file.read(after.start() - file.tell()) if after else b""
    implicit = tags.file_meta.TransferSyntaxUID.is_implicit_VR
    tags.update(filereader.read_dataset(file, implicit, True, stop_when=lambda tag, *_: tag >= _PIXEL_DATA))
    return Instance(file, tags, frame_groups, file.tell())


def frame_spans(instance: Instance) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset and the length of each frame, in bytes."""
    tags = instance.tags
    syntax = tags.file_meta.TransferSyntaxUID
    count = int(tags.get("NumberOfFrames") or 1)
    start = instance.pixel_data + (8 if syntax.is_implicit_VR else 12)
    file_size = os.fstat(instance.file.fileno()).st_size
    if count > file_size:
        raise ValueError("it has fewer bytes than frames")
    if not syntax.is_compressed:
        length = tags.Rows * tags.Columns * 3
        if start + length * count > file_size:
            raise ValueError("it is cut short")
        return start + length * np.arange(count), np.full(count, length)
    table_length = _item_length(instance, start) or 0
    first = start + _ITEM_HEADER + table_length
    if extended := tags.get("ExtendedOffsetTable"):
        items = first + np.frombuffer(extended, "<u8").astype(np.int64)
    else:
        table = os.pread(instance.file.fileno(), table_length, start + _ITEM_HEADER)
        items = first + np.frombuffer(table, "<u4").astype(np.int64)
    if len(items) != count or (np.diff(items) <= 0).any():  # the table is optional, and overflows at 4 GB
        items = np.array(_walk_items(instance, first), np.int64)
    if len(items) < count:
        raise ValueError("it is cut short")
    lengths = np.append(np.diff(items) - _ITEM_HEADER, _item_length(instance, int(items[-1])) or 0)
    if not lengths[-1]:
        raise ValueError("it is cut short")
    longest = int(np.argmax(lengths))
    in_fragments = _item_length(instance, int(items[-1] + _ITEM_HEADER + lengths[-1])) is not None
    if in_fragments or len(items) > count or _item_length(instance, int(items[longest])) != lengths[longest]:
        raise UnusualLayoutError
    return items + _ITEM_HEADER, lengths


def _item_length(instance: Instance, position: int) -> int | None:
    """Return the length of the item that starts at `position`, or None if none does."""
    header = os.pread(instance.file.fileno(), _ITEM_HEADER, position)
    return struct.unpack("<I", header[4:])[0] if len(header) == _ITEM_HEADER and header[:4] == _ITEM else None


def _walk_items(instance: Instance, position: int) -> list[int]:
    items = []
    while (length := _item_length(instance, position)) is not None:
        items.append(position)
        position += _ITEM_HEADER + length
    return items


def tile_numbers(parts: Sequence[Instance]) -> np.ndarray:
    """Return the frame of each focal plane and tile of a level, or -1 for a tile that was not scanned."""
    tags = parts[0].tags
    columns = -(-tags.TotalPixelMatrixColumns // tags.Columns)
    rows = -(-tags.TotalPixelMatrixRows // tags.Rows)
    frames = sum(int(part.tags.get("NumberOfFrames") or 1) for part in parts)
    groups = b"".join(part.frame_groups for part in parts)
    lefts, tops = (np.frombuffer(b"".join(tag.findall(groups)), "<i4").astype(np.int64) - 1 for tag in (_COLUMN, _ROW))
    if tags.get("DimensionOrganizationType") == "TILED_FULL" or not len(lefts):
        planes = tags.get("TotalPixelMatrixFocalPlanes") or 1
        if frames < planes * rows * columns:
            raise ValueError("some of its frames are missing")
        return np.arange(planes * rows * columns).reshape(planes, -1)
    column, off_across = np.divmod(lefts, tags.Columns)
    row, off_down = np.divmod(tops, tags.Rows)
    if not len(lefts) == len(tops) == frames or off_across.any() or off_down.any():
        raise UnusualLayoutError
    tiles = row * columns + column
    inside = np.flatnonzero((column >= 0) & (column < columns) & (row >= 0) & (row < rows))
    # A scanner may give each tile the height at which it focused there. Planes are the frames that share a tile.
    heights = np.array([float(height) for height in _Z_OFFSET.findall(groups)])
    heights = heights if len(heights) == frames else np.zeros(frames)
    ordered = inside[np.lexsort((heights[inside], tiles[inside]))]
    plane = np.arange(len(ordered)) - np.searchsorted(tiles[ordered], tiles[ordered])
    numbers = np.full((plane.max() + 1, rows * columns), -1)
    numbers[plane, tiles[ordered]] = ordered
    return np.where(numbers < 0, numbers[0], numbers)  # where a plane lacks a tile, the first stands in
