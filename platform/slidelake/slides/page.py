"""Where the compressed tiles of one pyramid level lie in a file."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from slidelake.slides.layer import Size

ReadBytes = Callable[[int, int], bytes]
"""From a length and an offset to the bytes there. Safe from any thread."""

_HEADER_BYTES = 1 << 16


def bytes_of(descriptor: int) -> ReadBytes:
    """Return a function that reads an open file at any offset."""
    return functools.partial(os.pread, descriptor)


@dataclass(frozen=True)
class Page:
    """One stored level. Tiles are numbered row by row, and each may have several parts, such as one per colour."""

    size: Size
    tile: Size
    offsets: np.ndarray  # (parts, tiles)
    lengths: np.ndarray  # (parts, tiles). A tile that was never scanned has no length.
    read_bytes: ReadBytes

    @functools.cached_property
    def columns(self) -> int:
        """The number of tiles across."""
        return -(-self.size[0] // self.tile[0])

    @functools.cached_property
    def rows(self) -> int:
        """The number of tiles down."""
        return -(-self.size[1] // self.tile[1])

    def header(self) -> bytes:
        """Read the start of the largest tile, which shows how all of them are coded."""
        largest = int(np.argmax(self.lengths[0]))
        return self.read_bytes(min(_HEADER_BYTES, int(self.lengths[0, largest])), int(self.offsets[0, largest]))

    def varied_tiles(self, count: int) -> list[int]:
        """Choose up to `count` tiles, from the smallest, which is most likely glass, to the largest."""
        stored = np.flatnonzero(self.lengths[0])
        by_length = stored[np.argsort(self.lengths[0, stored], kind="stable")]
        return by_length[np.linspace(0, len(stored) - 1, min(count, len(stored))).astype(int)].tolist()

    def read(self, tiles: Sequence[int]) -> list[bytes]:
        """Read the parts of these tiles, in one request if they lie close together, as a row's tiles usually do."""
        starts = self.offsets[:, tiles].ravel("F").tolist()
        lengths = self.lengths[:, tiles].ravel("F").tolist()
        spans = list(zip(starts, lengths, strict=True))
        first = min(starts)
        end = max(start + length for start, length in spans)
        if end - first > 2 * sum(lengths):
            return [self.read_bytes(length, start) for start, length in spans]
        block = self.read_bytes(end - first, first)
        return [block[start - first : start - first + length] for start, length in spans]
