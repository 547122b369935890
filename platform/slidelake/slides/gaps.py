"""Tiles that are missing from an Aperio pyramid.

One that is missing from level 0 is white. But a coarser tile that was made from a missing one is sometimes corrupt,
and one that is itself missing may lie over tissue. Like OpenSlide, we make both anew from the level below.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from slidelake.slides.layer import Layer
from slidelake.slides.page import Page
from slidelake.slides.strips import Substitutes

_WHITE = np.full((1, 1, 3), 255, np.uint8)


@dataclass(frozen=True)
class Gaps:
    """The tiles of one level whose stored bytes are not used."""

    page: Page
    layer: Layer
    suspect: np.ndarray  # (rows, columns)
    blank: np.ndarray  # Those of them under which nothing was scanned.

    @classmethod
    def of_base(cls, page: Page, layer: Layer) -> Self:
        """Find the gaps of level 0, which are its missing tiles."""
        return cls(page, layer, _missing(page), _missing(page))

    def of_coarser(self, page: Page, layer: Layer) -> Self:
        """Find the gaps of the next coarser level."""
        return type(self)(page, layer, *self._spread(page, layer.downsample))

    def substitutes(self, page: Page, downsample: float) -> Substitutes | None:
        """Return how to make the next coarser level's suspect tiles from this level, if it has any."""
        suspect, blank = self._spread(page, downsample)
        width, height = (round(side * downsample / self.layer.downsample) for side in page.tile)

        def make(index: int) -> np.ndarray | None:
            row, column = divmod(index, page.columns)
            if blank[row, column]:
                return _WHITE
            corner = np.rint(np.array([[column, row]]) * page.tile * downsample).astype(np.int64)
            (square,), (intact,) = self.layer.cutter(corner, max(width, height))(slice(None))
            return square[:height, :width] if intact else None

        return Substitutes(frozenset(np.flatnonzero(suspect).tolist()), make) if suspect.any() else None

    def _spread(self, page: Page, downsample: float) -> tuple[np.ndarray, np.ndarray]:
        """Return `suspect` and `blank` of the next coarser level."""
        if not self.suspect.any():
            return _missing(page), np.zeros((page.rows, page.columns), bool)
        step = round(downsample / self.layer.downsample, 1)
        suspect = self.suspect
        scanned = ~self.blank
        for axis, count in enumerate((page.rows, page.columns)):
            edges = np.arange(count + 1) * step * page.tile[1 - axis] / self.page.tile[1 - axis]
            suspect = _any_between(suspect, edges, axis)
            scanned = _any_between(scanned, edges, axis)
        return suspect | _missing(page), ~scanned


def _missing(page: Page) -> np.ndarray:
    return (page.lengths[0] == 0).reshape(page.rows, page.columns)


def _any_between(marks: np.ndarray, edges: np.ndarray, axis: int) -> np.ndarray:
    """Say whether any cell is marked that lies, in whole or in part, between an edge and the next."""
    sums = np.insert(marks.cumsum(axis), 0, 0, axis)
    before = sums.take(np.floor(edges[:-1]).astype(int), axis, mode="clip")
    after = sums.take(np.ceil(edges[1:]).astype(int), axis, mode="clip")
    return after > before
