"""The general path: squares read one at a time through OpenSlide."""

import threading
from collections.abc import Callable

import numpy as np
from openslide import AbstractSlide, OpenSlideError
from PIL import Image

from slidelake.slides.layer import UNREADABLE, Cutter


class RegionLayer:
    def __init__(self, reopen: Callable[[], AbstractSlide], level: int, downsample: float) -> None:
        self.downsample, self.reduced = downsample, False
        self._reopen, self._level = reopen, level

    def cutter(self, corners: np.ndarray, side: int) -> Cutter:
        # One bad tile spoils a handle for good, so each thread has its own and replaces it.
        local = threading.local()

        def cut(run: slice) -> tuple[np.ndarray, np.ndarray]:
            wanted = corners[run].tolist()
            squares = np.empty((len(wanted), side, side, 3), np.uint8)
            intact = np.ones(len(wanted), bool)
            for number, corner in enumerate(wanted):
                if not hasattr(local, "handle"):
                    local.handle = self._reopen()
                try:
                    squares[number] = _on_white(local.handle.read_region(corner, self._level, (side, side)))
                except OpenSlideError:
                    squares[number], intact[number] = UNREADABLE, False
                    del local.handle
            return squares, intact

        return cut


def _on_white(region: Image.Image) -> np.ndarray:
    """Unscanned areas are transparent; dropping the alpha channel would turn them black."""
    canvas = Image.new("RGB", region.size, "white")
    canvas.paste(region, mask=region)
    return np.asarray(canvas)
