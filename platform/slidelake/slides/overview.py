"""A small picture of a slide's scanned area. The label and macro images are never read."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from slidelake.errors import SlideError
from slidelake.slides.layer import UNREADABLE
from slidelake.slides.slide import Slide

OVERVIEW_MPP = 8.0
_MAX_PIXELS = 200_000_000  # 113 mm square; a glass slide is 25 × 75
_BLOCK = 128

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


@dataclass(frozen=True)
class Overview:
    """An RGB picture of the scanned area, whose top left is at `origin` in level-0 pixels."""

    pixels: np.ndarray
    unreadable: np.ndarray
    origin: tuple[int, int]
    downsample: float

    def locate(self, level0: np.ndarray) -> np.ndarray:
        """Convert level-0 (x, y) positions to the picture's pixels."""
        located = np.rint((level0 - self.origin) / self.downsample).astype(np.int64)
        return np.clip(located, 0, self.pixels.shape[1::-1])


def read_overview(slide: Slide, mpp: float, mapper: Mapper = map, *, at_mpp: float = OVERVIEW_MPP) -> Overview:
    """Read a slide of `mpp` µm/px at `at_mpp`, block by block. What cannot be decoded is white, and is marked."""
    left, top, width, height = slide.bounds
    downsample = max(1.0, at_mpp / mpp)
    across = math.ceil(width / downsample)
    down = math.ceil(height / downsample)
    if across * down > _MAX_PIXELS:
        size = f"{width * mpp / 1000:.0f} × {height * mpp / 1000:.0f} mm"
        raise SlideError(f"at {mpp:.4g} µm/px it would measure {size}. Correct its scale in a manifest")
    pixels = np.empty((down, across, 3), np.uint8)
    unreadable = np.zeros((down, across), bool)
    blocks = np.mgrid[0:down:_BLOCK, 0:across:_BLOCK].reshape(2, -1).T[:, ::-1]
    for layer in slide.layers_for(downsample):  # what is damaged in one layer may be whole in a finer one
        side = round(_BLOCK * downsample / layer.downsample)
        cut = layer.cutter(np.rint(blocks * downsample).astype(np.int64) + np.array([left, top]), side)

        def paste(number: int, cut: Any = cut, blocks: np.ndarray = blocks) -> bool:
            (square,), (intact,) = cut(slice(number, number + 1))
            x, y = blocks[number]
            small = cv2.resize(square, (_BLOCK, _BLOCK), interpolation=cv2.INTER_AREA)[: down - y, : across - x]
            pixels[y : y + _BLOCK, x : x + _BLOCK] = small
            unreadable[y : y + _BLOCK, x : x + _BLOCK] = False if intact else (small == UNREADABLE).all(axis=2)
            return not intact

        blocks = blocks[list(mapper(paste, range(len(blocks))))]
        if not len(blocks):
            break
    pixels[unreadable] = 255
    return Overview(pixels, unreadable, (left, top), downsample)
