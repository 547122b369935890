"""Vectors on local disk, for cohorts that memory cannot hold."""

import os
import tempfile
import weakref

import numpy as np

from slidelake.bags.sharing import open_shared
from slidelake.errors import SlidelakeError


class ScratchRows:
    """Read with system calls rather than mapped, so that the file never counts as this process's memory."""

    def __init__(self, rows: int, dim: int, shared_as: str | None) -> None:
        self._row_bytes, self._gigabytes = 2 * dim, 2 * dim * rows / 1e9
        if shared_as:
            self._file = open_shared(shared_as, rows * self._row_bytes, in_memory=False)
        else:
            self._file = tempfile.TemporaryFile(prefix="slidelake-bags-")  # noqa: SIM115 (nameless: it goes with us)
        weakref.finalize(self, self._file.close)

    def append(self, vectors: np.ndarray) -> None:
        try:
            self._file.write(np.ascontiguousarray(vectors, np.float16).data)
            self._file.flush()
        except OSError as error:
            raise SlidelakeError(
                f"The bags need {self._gigabytes:.1f} GB in {tempfile.gettempdir()}: {error.strerror}. "
                "Give --scratch on a larger disk, or raise --memory."
            ) from None

    def take(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Each run of consecutive rows is one read. Safe from any thread."""
        firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        starts, offsets = (self._row_bytes * firsts).tolist(), (self._row_bytes * rows[firsts]).tolist()
        buffer, number = out.data.cast("B"), self._file.fileno()
        for start, end, offset in zip(starts, [*starts[1:], len(buffer)], offsets, strict=True):
            done = 0
            while start + done < end:  # a read may stop short, as it always does at 2 GB
                done += os.preadv(number, [buffer[start + done : end]], offset + done)
