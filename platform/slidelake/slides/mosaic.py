"""Several scenes as one slide.

They lie in rows, in the file's order, with white between them. The first is at (0, 0). Their places on the glass are
not used: writers disagree on what a stage position means, and many give none.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from typing_extensions import override

from slidelake.slides.layer import Bounds, Cutter, Layer, Size, fine_enough
from slidelake.slides.pyramid import nearly_whole

# Stored x and y depend on these.
_ALIGNMENT = 1024  # so that a scene starts on a whole pixel of every level
_GAP = 512


def arrange(sizes: Sequence[Size]) -> list[Bounds]:
    """Lay out scenes of these sizes in rows, and return the bounds of each."""
    cells = [(_with_gap(width), _with_gap(height)) for width, height in sizes]
    row_width = 1.5 * math.sqrt(sum(width * height for width, height in cells))
    places = []
    left = top = bottom = 0
    for size, (width, height) in zip(sizes, cells, strict=True):
        if left and left + width / 2 > row_width:
            left = 0
            top = bottom
        places.append((left, top, *size))
        left += width
        bottom = max(bottom, top + height)
    return places


def _with_gap(length: int) -> int:
    return -(-(length + _GAP) // _ALIGNMENT) * _ALIGNMENT


def mosaic_layers(scenes: Sequence[tuple[Bounds, Sequence[Layer]]]) -> list[Layer]:
    """Make a layer of the whole mosaic for each layer of the largest scene."""
    _, leading = max(scenes, key=lambda scene: scene[0][2] * scene[0][3])
    return [MosaicLayer(scenes, nearly_whole(layer.downsample), reduced=layer.reduced) for layer in leading]


class MosaicLayer(Layer):
    """One resolution of several scenes, each read from its own cheapest layer that is fine enough."""

    def __init__(self, scenes: Sequence[tuple[Bounds, Sequence[Layer]]], downsample: float, *, reduced: bool) -> None:
        self.downsample = downsample
        self.reduced = reduced
        self._scenes = [
            (bounds, next(layer for layer in fine_enough(layers, downsample) if reduced or not layer.reduced))
            for bounds, layers in scenes
        ]

    @override
    def cutter(self, corners: np.ndarray, side: int) -> Cutter:
        parts = [_Part(bounds, layer, corners, side, self.downsample) for bounds, layer in self._scenes]

        def cut(run: slice) -> tuple[np.ndarray, np.ndarray]:
            start, stop, _ = run.indices(len(corners))
            squares = np.full((stop - start, side, side, 3), 255, np.uint8)
            intact = np.ones(stop - start, bool)
            for part in parts:
                part.paste(start, squares, intact)
            return squares, intact

        return cut


class _Part:
    """What one scene gives to the squares that meet it."""

    def __init__(self, bounds: Bounds, layer: Layer, corners: np.ndarray, side: int, downsample: float) -> None:
        local = corners - bounds[:2]
        self._numbers = np.flatnonzero(((local > -side * downsample) & (local < bounds[2:])).all(axis=1))
        local = local[self._numbers]
        # A square may be far larger than a small scene, whose only layer may be a fine one.
        self._side = min(side, math.ceil(max(bounds[2:]) / downsample))
        # A square that starts before the scene is cut from the scene's edge, and pasted further in.
        starts = np.rint(np.maximum(-local, 0) / downsample).astype(int)
        stops = np.minimum(np.ceil((bounds[2:] - local) / downsample).astype(int), side)
        self._starts = starts.tolist()
        self._stops = np.minimum(stops, starts + self._side).tolist()
        own_side = max(1, round(self._side * downsample / nearly_whole(layer.downsample)))
        self._cut = layer.cutter(np.maximum(local, 0), own_side)

    def paste(self, start: int, squares: np.ndarray, intact: np.ndarray) -> None:
        """Paste the scene's pixels into `squares`, the first of which has the number `start`."""
        for index in range(*np.searchsorted(self._numbers, [start, start + len(squares)])):
            (square,), (whole,) = self._cut(slice(index, index + 1))
            if len(square) != self._side:
                square = cv2.resize(square, (self._side, self._side), interpolation=cv2.INTER_AREA)
            left, top = self._starts[index]
            right, bottom = self._stops[index]
            number = self._numbers[index] - start
            squares[number, top:bottom, left:right] = square[: bottom - top, : right - left]
            intact[number] &= whole
