"""Reading and decoding a TIFF page in strips: tiles that lie side by side, as many as its codec takes in one call."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from tifffile import PLANARCONFIG, TiffPage

from slidelake.slides.codecs import Decoder
from slidelake.slides.layer import UNREADABLE

_STRIP_PX = 4096  # of the stored page
_WHITE = (255, 255, 255)


class Strip(NamedTuple):
    pixels: np.ndarray
    damaged: np.ndarray | None = None
    """For each column of pixels, whether its tile could not be decoded. None if all could."""


class StripReader:
    """Safe from any thread. Its sizes are (width, height), in pixels that are reduced by `factor`."""

    def __init__(self, page: TiffPage, decoder: Decoder, factor: int) -> None:
        self._page, self._decoder = page, decoder
        self._file = page.parent.filehandle.fileno()
        self._planes = 3 if page.planarconfig == PLANARCONFIG.SEPARATE else 1
        stored = (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)
        self.page_size = (-(-page.imagewidth // factor), -(-page.imagelength // factor))
        self.tile_size = (stored[0] // factor, stored[1] // factor)
        self.columns = -(-page.imagewidth // stored[0])
        self.rows = -(-page.imagelength // stored[1])
        self.tiles_per_strip = max(1, _STRIP_PX // max(stored)) if decoder.many else 1
        self.strip_size = (self.tiles_per_strip * self.tile_size[0], self.tile_size[1])

    def read(self, row: int, columns: Sequence[int]) -> Strip:
        """The strip that holds the tiles in these columns. Its other tiles are not read, and their pixels are noise."""
        (width, height), indices = self.tile_size, [row * self.columns + column for column in columns]
        places = [column % self.tiles_per_strip for column in columns]
        if self.tiles_per_strip == 1:
            tile = self._decode_one(indices[0])
            return Strip(self._filled(UNREADABLE), np.ones(width, bool)) if tile is None else Strip(tile)
        pixels = np.empty((height, self.tiles_per_strip, width, 3), np.uint8)
        damaged = np.zeros(self.tiles_per_strip, bool)
        if (tiles := self._decode_many(indices)) is not None:
            pixels[:, places] = tiles.swapaxes(0, 1)
        else:
            for place, index in zip(places, indices, strict=True):
                tile = self._decode_one(index)
                pixels[: height if tile is None else len(tile), place] = UNREADABLE if tile is None else tile
                damaged[place] = tile is None
        return Strip(pixels.reshape(height, -1, 3), damaged.repeat(width) if damaged.any() else None)

    def _decode_many(self, indices: list[int]) -> np.ndarray | None:
        """(tiles, height, width, 3), or None if any of them is damaged, missing or coded unlike the others."""
        assert self._decoder.many
        width, height = self.tile_size
        with suppress(ValueError):
            if (tiles := self._decoder.many(self._read(indices))).shape == (len(indices) * height, width, 3):
                return tiles.reshape(len(indices), height, width, 3)
        return None

    def _decode_one(self, index: int) -> np.ndarray | None:
        page, (width, height) = self._page, self.tile_size
        if not page.databytecounts[index]:  # never scanned
            return self._filled(_WHITE)
        segments = range(index, len(page.dataoffsets), self.rows * self.columns)[: self._planes]
        stored = self._read(segments)
        try:
            planes = [self._decoder.one(data, segment) for data, segment in zip(stored, segments, strict=True)]
        except (ValueError, RuntimeError):
            return None
        tile = planes[0] if len(planes) == 1 else np.dstack(planes)
        rows_needed = min(height, self.page_size[1] - index // self.columns * height)  # the last may be short
        return tile if rows_needed <= len(tile) <= height and tile.shape[1:] == (width, 3) else None

    def _read(self, segments: Sequence[int]) -> list[bytes]:
        """In one request if they lie close together, as a row's tiles usually do."""
        spans = [(self._page.dataoffsets[segment], self._page.databytecounts[segment]) for segment in segments]
        first, end = min(start for start, _ in spans), max(start + size for start, size in spans)
        if end - first > 2 * sum(size for _, size in spans):
            return [os.pread(self._file, size, start) for start, size in spans]
        block = os.pread(self._file, end - first, first)
        return [block[start - first : start - first + size] for start, size in spans]

    def _filled(self, colour: tuple[int, int, int]) -> np.ndarray:
        return np.broadcast_to(np.array(colour, np.uint8), (self.tile_size[1], self.tile_size[0], 3))
