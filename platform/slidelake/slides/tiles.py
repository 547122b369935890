"""The fast path: squares assembled from a TIFF's stored tiles, each tile decoded once."""

import os
import threading
from collections.abc import Iterator

import numpy as np
from tifffile import PLANARCONFIG, TiffPage

from slidelake.slides import codecs
from slidelake.slides.layer import UNREADABLE, Cutter

_LOCKS = 256


def tile_layers(page: TiffPage, downsample: float, *, trust_jfif: bool) -> list["TileLayer"]:
    """The page at its own resolution, and at each that its codec can reduce it to."""
    largest = int(np.argmax(page.databytecounts))
    sample = os.pread(page.parent.filehandle.fileno(), 4096, page.dataoffsets[largest])
    decoders = codecs.decoders(page, sample, trust_jfif=trust_jfif)
    return [TileLayer(page, decoder, factor, downsample * factor) for factor, decoder in decoders.items()]


class TileLayer:
    def __init__(self, page: TiffPage, decoder: codecs.Decoder, factor: int, downsample: float) -> None:
        self.downsample, self.reduced = downsample, factor > 1
        self._page, self._decoder = page, decoder
        self._file = page.parent.filehandle.fileno()
        stored = (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)
        self._size = (-(-page.imagewidth // factor), -(-page.imagelength // factor))
        self._tile = (stored[0] // factor, stored[1] // factor)
        self._columns, self._rows = -(-page.imagewidth // stored[0]), -(-page.imagelength // stored[1])
        self._planes = 3 if page.planarconfig == PLANARCONFIG.SEPARATE else 1

    def cutter(self, corners: np.ndarray, side: int) -> Cutter:
        origins = np.rint(corners / self.downsample).astype(np.int64)
        uses = self._count_uses(origins, side)
        held: dict[int, np.ndarray | None] = {}
        locks = [threading.Lock() for _ in range(_LOCKS)]

        def take(index: int) -> np.ndarray | None:
            """Decode a tile on its first use, and let go of it on its last."""
            with locks[index % _LOCKS]:
                tile = held.pop(index) if index in held else self._decode(index)
                uses[index] -= 1
                if uses[index] > 0:
                    held[index] = tile
                return tile

        def cut(run: slice) -> tuple[np.ndarray, np.ndarray]:
            wanted = origins[run]
            squares = np.empty((len(wanted), side, side, 3), np.uint8)
            squares[(wanted + side > self._size).any(axis=1)] = 255
            intact = np.ones(len(wanted), bool)
            for number, (x, y) in enumerate(wanted.tolist()):
                across = list(self._overlaps(x, side, axis=0))
                for row, tile_rows, square_rows in self._overlaps(y, side, axis=1):
                    for column, tile_columns, square_columns in across:
                        tile = take(row * self._columns + column)
                        if tile is None:
                            intact[number] = False
                        part = UNREADABLE if tile is None else tile[tile_rows, tile_columns]
                        squares[number, square_rows, square_columns] = part
            return squares, intact

        return cut

    def _overlaps(self, start: int, side: int, *, axis: int) -> Iterator[tuple[int, slice, slice]]:
        """Along one axis: each tile that a square meets, and the shared span in tile and in square."""
        step, stop = self._tile[axis], min(start + side, self._size[axis])
        for edge in range(start - start % step, stop, step):
            low, high = max(start, edge), min(stop, edge + step)
            yield edge // step, slice(low - edge, high - edge), slice(low - start, high - start)

    def _count_uses(self, origins: np.ndarray, side: int) -> list[int]:
        uses = np.zeros((self._rows, self._columns), np.int32)
        spans = np.hstack([origins // self._tile, (origins + side - 1) // self._tile + 1])
        for left, top, right, bottom in spans.tolist():
            uses[top:bottom, left:right] += 1
        return uses.ravel().tolist()

    def _decode(self, index: int) -> np.ndarray | None:
        page, (width, height) = self._page, self._tile
        if not page.databytecounts[index]:  # never scanned
            return np.broadcast_to(np.uint8(255), (height, width, 3))
        segments = range(index, len(page.dataoffsets), self._rows * self._columns)[: self._planes]
        stored = [os.pread(self._file, page.databytecounts[at], page.dataoffsets[at]) for at in segments]
        try:
            planes = [self._decoder(data, at) for data, at in zip(stored, segments, strict=True)]
        except (ValueError, RuntimeError):
            return None
        tile = planes[0] if len(planes) == 1 else np.dstack(planes)
        rows_needed = min(height, self._size[1] - index // self._columns * height)  # the last strip is short
        return tile if rows_needed <= len(tile) <= height and tile.shape[1:] == (width, 3) else None
