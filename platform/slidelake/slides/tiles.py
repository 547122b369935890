"""The fast path: squares assembled from a file's stored tiles, each tile decoded once."""

import threading
from collections.abc import Iterator

import numpy as np
from typing_extensions import override

from slidelake.slides.layer import Cutter, Layer
from slidelake.slides.strips import Strip, Strips

_LOCKS = 1024


class TileLayer(Layer):
    """A layer that is read from strips of stored tiles. What lies beyond its edge is white."""

    def __init__(self, strips: Strips, downsample: float, *, reduced: bool = False) -> None:
        self.downsample = downsample
        self.reduced = reduced
        self._strips = strips

    @override
    def cutter(self, corners: np.ndarray, side: int) -> Cutter:
        origins = np.rint(corners / self.downsample).astype(np.int64)
        cache = _StripCache(self._strips, origins, side)

        def cut(run: slice) -> tuple[np.ndarray, np.ndarray]:
            wanted = origins[run]
            squares = np.empty((len(wanted), side, side, 3), np.uint8)
            squares[(wanted + side > self._strips.page_size).any(axis=1)] = 255
            intact = np.ones(len(wanted), bool)
            for number, (x, y) in enumerate(wanted.tolist()):
                across = list(self._overlaps(x, side, axis=0))
                for row, strip_rows, square_rows in self._overlaps(y, side, axis=1):
                    for column, strip_columns, square_columns in across:
                        strip = cache.take(row, column)
                        squares[number, square_rows, square_columns] = strip.pixels[strip_rows, strip_columns]
                        if strip.damaged is not None and strip.damaged[strip_columns].any():
                            intact[number] = False
            return squares, intact

        return cut

    def _overlaps(self, start: int, side: int, *, axis: int) -> Iterator[tuple[int, slice, slice]]:
        """Yield each strip that a square meets along one axis, and the shared span in the strip and in the square."""
        step = self._strips.strip_size[axis]
        stop = min(start + side, self._strips.page_size[axis])
        for edge in range(start - start % step, stop if start < stop else 0, step):
            low = max(start, edge)
            high = min(stop, edge + step)
            yield edge // step, slice(low - edge, high - edge), slice(low - start, high - start)


class _StripCache:
    """Decodes a strip when the first square needs it, and lets go of it after the last."""

    def __init__(self, strips: Strips, origins: np.ndarray, side: int) -> None:
        self._strips = strips
        self._needed = _count_squares(origins, side, strips.tile_size, strips.page_size) > 0
        self._uses = _count_squares(origins, side, strips.strip_size, strips.page_size).tolist()
        self._held: dict[tuple[int, int], Strip] = {}
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def take(self, row: int, column: int) -> Strip:
        place = row, column
        with self._locks[hash(place) % _LOCKS]:
            strip = self._held.pop(place) if place in self._held else self._read(row, column)
            self._uses[row][column] -= 1
            if self._uses[row][column] > 0:
                self._held[place] = strip
            return strip

    def _read(self, row: int, column: int) -> Strip:
        first = column * self._strips.tiles_per_strip
        needed = self._needed[row, first : first + self._strips.tiles_per_strip].tolist()
        return self._strips.read(row, [first + place for place, wanted in enumerate(needed) if wanted])


def _count_squares(origins: np.ndarray, side: int, cell: tuple[int, int], page: tuple[int, int]) -> np.ndarray:
    """Count the squares that meet each cell of a grid over the page."""
    origins = origins[(origins < page).all(axis=1)]
    left, top = (origins // cell).T
    right, bottom = ((np.minimum(origins + side, page) - 1) // cell + 1).T
    # Each square is marked at its corners; summing along both axes fills it in.
    marks = np.zeros((-(-page[1] // cell[1]) + 1, -(-page[0] // cell[0]) + 1), np.int32)
    for rows, columns, sign in [(top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)]:
        np.add.at(marks, (rows, columns), sign)
    return marks.cumsum(axis=0).cumsum(axis=1)[:-1, :-1]
