"""A slide at one resolution, from which squares are cut."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

UNREADABLE = (255, 0, 255)
"""Painted over whatever could not be decoded."""

Cutter = Callable[[slice], tuple[np.ndarray, np.ndarray]]
"""Reads a run of squares, from any thread: uint8 RGB (n, side, side, 3), and which of them are intact."""


class Layer(Protocol):
    downsample: float
    reduced: bool
    """Whether it is decoded at less than the resolution at which it is stored."""

    def cutter(self, corners: np.ndarray, side: int) -> Cutter:
        """Prepare to read squares of `side` layer pixels at `corners`, level-0 (x, y), each once."""
