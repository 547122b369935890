"""Hamamatsu NDPI. A level is one huge JPEG, whose restart intervals can each be decoded alone.

An interval is a few thousand pixels wide and 8 or 16 high. We stack those that lie under each other into a tile.
"""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import simplejpeg
from tifffile import TiffFile, TiffFileError, TiffPage

from slidelake.slides import codecs, jpeg
from slidelake.slides.image import Pyramid, UnusualLayoutError
from slidelake.slides.layer import Size
from slidelake.slides.page import Page, bytes_of
from slidelake.slides.pyramid import Level, build_pyramid
from slidelake.slides.readers.tiff_pages import is_rgb, size_of

_MAGNIFICATION_TAG = 65421  # the macro image and the map have a negative one
_FOCAL_PLANE_TAG = 65424
_TILE_HEIGHT = 128
_CHECKED_INTERVALS = 64


def ndpi_planes(path: Path, size: Size, resources: ExitStack) -> list[Pyramid]:
    """Return a pyramid for each focal plane. The plane on which the scanner focused comes first."""
    try:
        pages = [page.aspage() for page in resources.enter_context(TiffFile(path)).pages]
    except TiffFileError:
        raise UnusualLayoutError from None
    planes: dict[int, list[TiffPage]] = {}
    for page in pages:
        if page.tags.valueof(_MAGNIFICATION_TAG, 0) > 0 and page.jpegheader and is_rgb(page):
            planes.setdefault(page.tags.valueof(_FOCAL_PLANE_TAG, 0), []).append(page)
    if not planes or any(max(map(size_of, levels)) != size for levels in planes.values()):
        raise UnusualLayoutError
    return [build_pyramid([_level(page) for page in planes[offset]]) for offset in sorted(planes, key=abs)]


def _level(stored: TiffPage) -> Level:
    width, height = size_of(stored)
    stacked = _TILE_HEIGHT // stored.tilelength
    columns, remainder = divmod(width, stored.tilewidth)
    rows = -(-height // stored.tilelength)
    if remainder or len(stored.dataoffsets) != rows * columns:
        raise UnusualLayoutError

    def table(values: tuple[int, ...]) -> np.ndarray:
        """Arrange values as (intervals, tiles). The last tiles are filled up with copies of their last interval."""
        grid = np.pad(np.array(values, np.int64).reshape(rows, columns), [(0, -rows % stacked), (0, 0)], mode="edge")
        return grid.reshape(-1, stacked, columns).transpose(1, 0, 2).reshape(stacked, -1)

    read_bytes = bytes_of(stored.parent.filehandle.fileno())
    tile = (stored.tilewidth, _TILE_HEIGHT)
    page = Page((width, height), tile, table(stored.dataoffsets), table(stored.databytecounts), read_bytes)
    # Some files list their intervals wrongly. OpenSlide then searches for them.
    ends = (page.offsets + page.lengths).ravel()
    for end in ends[np.linspace(0, len(ends) - 1, _CHECKED_INTERVALS).astype(int)].tolist():
        if not jpeg.ends_interval(read_bytes(2, end - 2)):
            raise UnusualLayoutError
    header = jpeg.with_height(stored.jpegheader or b"", _TILE_HEIGHT)
    return Level(page, codecs.Coding({factor: _decoder(header, tile, factor) for factor in codecs.reductions(page)}))


def _decoder(header: bytes, tile: Size, factor: int) -> codecs.Decoder:
    def decode(intervals: list[bytes], _: int) -> np.ndarray:
        data = jpeg.with_restarts(header, [interval[:-2] for interval in intervals])
        return simplejpeg.decode_jpeg(data, min_width=tile[0] // factor, min_height=tile[1] // factor, strict=True)

    return codecs.Decoder(decode)
