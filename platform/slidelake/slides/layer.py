"""A slide at one resolution, from which squares are cut."""

from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

UNREADABLE = (255, 0, 255)
"""Painted over whatever could not be decoded."""

Cutter = Callable[[slice], tuple[np.ndarray, np.ndarray]]
"""Reads a run of squares, from any thread: uint8 RGB (n, side, side, 3), and which of them are intact."""

Size = tuple[int, int]
"""Width and height."""

Bounds = tuple[int, int, int, int]
"""Left, top, width and height, in level-0 pixels."""

# A 40× scan is rarely exactly twice 20×: accept a layer this much coarser than what is asked for.
_TOLERANCE = 1.06


class Layer(Protocol):
    """A slide at one resolution. `downsample` is the number of level-0 pixels across one of its own."""

    downsample: float
    reduced: bool  # Whether it is decoded at less than the resolution at which it is stored.

    def cutter(self, corners: np.ndarray, side: int) -> Cutter:
        """Prepare to read squares of `side` layer pixels at `corners`, level-0 (x, y), each once."""


def fine_enough(layers: Iterable[Layer], downsample: float) -> list[Layer]:
    """List the layers that can serve for `downsample`, cheapest first. A stored level wins over a reduced one."""
    limit = max(1.0, downsample * _TOLERANCE)
    usable = [layer for layer in layers if layer.downsample <= limit]
    return sorted(usable, key=lambda layer: (-round(layer.downsample, 1), layer.reduced))
