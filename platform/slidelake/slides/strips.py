"""Reading and decoding a page in strips: tiles that lie side by side, as many as its codec takes in one call."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from slidelake.slides.codecs import Decoder
from slidelake.slides.layer import UNREADABLE, Size
from slidelake.slides.page import Page

_STRIP_PX = 4096  # of the stored page
_WHITE = (255, 255, 255)


class Strip(NamedTuple):
    """The decoded pixels of one strip, as (height, width, 3)."""

    pixels: np.ndarray
    damaged: np.ndarray | None = None
    """For each column of pixels, whether its tile could not be decoded. None if all could."""


class Strips(Protocol):
    """A source of one level's strips, which any thread may read."""

    page_size: Size
    tile_size: Size
    strip_size: Size
    tiles_per_strip: int

    def read(self, row: int, columns: Sequence[int]) -> Strip:
        """Read the strip that holds the tiles in these columns. The pixels of its other tiles are undefined."""


class Substitutes(NamedTuple):
    """Tiles whose pixels come from elsewhere."""

    tiles: Collection[int]
    make: Callable[[int], np.ndarray | None]  # A tile at any scale, or None if it cannot be made.


class StripReader:
    """The strips of a page. Its sizes are in pixels that are reduced by `factor`."""

    def __init__(self, page: Page, decoder: Decoder, factor: int, substitutes: Substitutes | None = None) -> None:
        self._page = page
        self._decoder = decoder
        self._substitutes = substitutes
        self.page_size = (-(-page.size[0] // factor), -(-page.size[1] // factor))
        self.tile_size = (page.tile[0] // factor, page.tile[1] // factor)
        self.tiles_per_strip = max(1, _STRIP_PX // max(page.tile)) if decoder.many else 1
        self.strip_size = (self.tiles_per_strip * self.tile_size[0], self.tile_size[1])

    def read(self, row: int, columns: Sequence[int]) -> Strip:
        """Decode the tiles in these columns: in one call if the codec can, and otherwise one by one."""
        width, height = self.tile_size
        indices = [row * self._page.columns + column for column in columns]
        places = [column % self.tiles_per_strip for column in columns]
        if self.tiles_per_strip == 1:
            tile = self._decode_one(indices[0])
            return _unreadable(self.tile_size) if tile is None else Strip(tile)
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
        """Return (tiles, height, width, 3), or None if any tile is damaged, missing or coded unlike the others."""
        assert self._decoder.many
        if self._substitutes and any(index in self._substitutes.tiles for index in indices):
            return None
        width, height = self.tile_size
        with suppress(ValueError):
            if (tiles := self._decoder.many(self._page.read(indices))).shape == (len(indices) * height, width, 3):
                return tiles.reshape(len(indices), height, width, 3)
        return None

    def _decode_one(self, index: int) -> np.ndarray | None:
        if self._substitutes and index in self._substitutes.tiles:
            made = self._substitutes.make(index)
            return None if made is None else cv2.resize(made, self.tile_size, interpolation=cv2.INTER_AREA)
        if not self._page.lengths[0, index]:  # never scanned
            return _filled(self.tile_size, _WHITE)
        try:
            tile = self._decoder.one(self._page.read([index]), index)
        except (ValueError, RuntimeError):
            return None
        width, height = self.tile_size
        rows_needed = min(height, self.page_size[1] - index // self._page.columns * height)  # the last may be short
        return tile if rows_needed <= len(tile) <= height and tile.shape[1:] == (width, 3) else None


class BlockReader:
    """The strips of a level that a library decodes: one block each, so that no block is decoded twice."""

    tiles_per_strip = 1

    def __init__(self, read_block: Callable[[int, int, int, int], np.ndarray], size: Size, block: Size) -> None:
        self._read_block = read_block  # takes left, top, width and height, which lie within the level
        self.page_size = size
        self.tile_size = self.strip_size = block

    def read(self, row: int, columns: Sequence[int]) -> Strip:
        """Read one block, and mark it as damaged if the library fails."""
        left = columns[0] * self.tile_size[0]
        top = row * self.tile_size[1]
        width = min(self.tile_size[0], self.page_size[0] - left)
        height = min(self.tile_size[1], self.page_size[1] - top)
        try:
            return Strip(self._read_block(left, top, width, height))
        except (ValueError, RuntimeError):
            return _unreadable(self.tile_size)


def _unreadable(size: Size) -> Strip:
    return Strip(_filled(size, UNREADABLE), np.ones(size[0], bool))


def _filled(size: Size, colour: tuple[int, int, int]) -> np.ndarray:
    return np.broadcast_to(np.array(colour, np.uint8), (size[1], size[0], 3))
