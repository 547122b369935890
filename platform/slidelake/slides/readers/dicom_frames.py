"""Where a DICOM file's frames lie in it, and which tile each of them is (DICOM PS3.5 A.4 and PS3.3 C.7.6.17)."""

import os
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from slidelake.slides.image import UnusualLayoutError

_ITEM = b"\xfe\xff\x00\xe0"
_ITEM_HEADER = 8


class Instance(NamedTuple):
    file: BinaryIO
    tags: Any
    pixel_data: int
    """Where that element starts."""


def read_instance(file: BinaryIO) -> Instance:
    import pydicom  # takes a moment, and few cohorts need it

    try:
        tags = pydicom.dcmread(file, stop_before_pixels=True)
    except pydicom.errors.InvalidDicomError:
        raise ValueError(f"{os.fspath(file.name).rpartition('/')[2]} is not DICOM") from None
    return Instance(file, tags, file.tell())


def frame_spans(instance: Instance) -> tuple[np.ndarray, np.ndarray]:
    """The offset and the length of each frame."""
    tags = instance.tags
    syntax = tags.file_meta.TransferSyntaxUID
    count = int(tags.get("NumberOfFrames") or 1)
    start = instance.pixel_data + (8 if syntax.is_implicit_VR else 12)
    if count > os.fstat(instance.file.fileno()).st_size:
        raise ValueError("it has fewer bytes than frames")
    if not syntax.is_compressed:
        length = tags.Rows * tags.Columns * 3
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
    """None if no item starts there."""
    header = os.pread(instance.file.fileno(), _ITEM_HEADER, position)
    return struct.unpack("<I", header[4:])[0] if len(header) == _ITEM_HEADER and header[:4] == _ITEM else None


def _walk_items(instance: Instance, position: int) -> list[int]:
    items = []
    while (length := _item_length(instance, position)) is not None:
        items.append(position)
        position += _ITEM_HEADER + length
    return items


def tile_numbers(parts: Sequence[Instance]) -> np.ndarray:
    """For each focal plane and tile of a level, the number of its frame, or -1 if it was not scanned."""
    tags = parts[0].tags
    columns = -(-tags.TotalPixelMatrixColumns // tags.Columns)
    rows = -(-tags.TotalPixelMatrixRows // tags.Rows)
    frames = [frame for part in parts for frame in part.tags.get("PerFrameFunctionalGroupsSequence", [])]
    placed = frames and "PlanePositionSlideSequence" in frames[0]
    if tags.get("DimensionOrganizationType") == "TILED_FULL" or not placed:
        planes = tags.get("TotalPixelMatrixFocalPlanes") or 1
        if sum(int(part.tags.get("NumberOfFrames") or 1) for part in parts) < planes * rows * columns:
            raise ValueError("some of its frames are missing")
        return np.arange(planes * rows * columns).reshape(planes, -1)
    positions = [frame.PlanePositionSlideSequence[0] for frame in frames]
    lefts = np.array([position.ColumnPositionInTotalImagePixelMatrix for position in positions]) - 1
    tops = np.array([position.RowPositionInTotalImagePixelMatrix for position in positions]) - 1
    column, off_across = np.divmod(lefts, tags.Columns)
    row, off_down = np.divmod(tops, tags.Rows)
    if off_across.any() or off_down.any():
        raise UnusualLayoutError
    tiles = row * columns + column
    inside = np.flatnonzero((column >= 0) & (column < columns) & (row >= 0) & (row < rows))
    # A scanner may give each tile the height at which it focused there. Planes are the frames that share a tile.
    heights = np.array([float(position.get("ZOffsetInSlideCoordinateSystem") or 0) for position in positions])
    ordered = inside[np.lexsort((heights[inside], tiles[inside]))]
    plane = np.arange(len(ordered)) - np.searchsorted(tiles[ordered], tiles[ordered])
    numbers = np.full((plane.max() + 1, rows * columns), -1)
    numbers[plane, tiles[ordered]] = ordered
    return np.where(numbers < 0, numbers[0], numbers)  # where a plane lacks a tile, the first stands in
