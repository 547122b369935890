"""Nameless files of vectors: for cohorts that memory cannot hold, and for workers to share."""

import fcntl
import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from slidelake.errors import SlidelakeError

CAN_SHARE = hasattr(os, "memfd_create")  # Linux


class ScratchRows:
    """A file of float16 vectors. It is read rather than mapped, so that it never counts as this process's memory."""

    def __init__(self, rows: int, dim: int, shared_as: str | None) -> None:
        self._row_bytes = 2 * dim
        self._gigabytes = 2 * dim * rows / 1e9
        if shared_as:
            self._file = open_shared(shared_as, rows * self._row_bytes, in_memory=False)
        else:
            self._file = tempfile.TemporaryFile(prefix="slidelake-bags-")  # noqa: SIM115 (nameless: it goes with us)
        weakref.finalize(self, self._file.close)

    def append(self, vectors: np.ndarray) -> None:
        """Write vectors of shape (rows, dim) after those already written."""
        try:
            self._file.write(np.ascontiguousarray(vectors, np.float16).data)
            self._file.flush()
        except OSError as error:
            raise SlidelakeError(
                f"The bags need {self._gigabytes:.1f} GB in {tempfile.gettempdir()}: {error.strerror}. "
                "Give --scratch on a larger disk, or raise --memory."
            ) from None

    def take(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Read rows into the bytes of `out`, with one read for each run of consecutive rows. Any thread may call it."""
        firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        starts = (self._row_bytes * firsts).tolist()
        offsets = (self._row_bytes * rows[firsts]).tolist()
        buffer = out.data.cast("B")
        number = self._file.fileno()
        for start, end, offset in zip(starts, [*starts[1:], len(buffer)], offsets, strict=True):
            done = 0
            while start + done < end:  # a read may stop short, as it always does at 2 GB
                done += os.preadv(number, [buffer[start + done : end]], offset + done)


def open_shared(key: str, size: int, *, in_memory: bool) -> BinaryIO:
    """Open the file of `size` bytes that a worker on this machine holds under `key`, or else a new one.

    The file has no name in any folder, so no patient's vectors outlast the workers, however they end. A worker finds it
    among the files that the others hold open, which only their own user can see.
    """
    name = f"slidelake-{'memory' if in_memory else 'disk'}-{key}-"
    with Path(tempfile.gettempdir(), f"slidelake-{os.getuid()}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # workers start together, and each would make its own
        if found := _held_by_another(name):
            return found
        if in_memory:
            descriptor = os.memfd_create(name)
        else:
            descriptor, path = tempfile.mkstemp(prefix=name)
            Path(path).unlink()
        os.ftruncate(descriptor, size)
        return os.fdopen(descriptor, "r+b")


def _held_by_another(name: str) -> BinaryIO | None:
    for process in Path("/proc").glob("[0-9]*"):
        for link in _open_files(process):
            with suppress(OSError):  # it has just been closed
                if name in str(link.readlink()):
                    file = link.open("r+b")
                    if name in str(Path(f"/proc/self/fd/{file.fileno()}").readlink()):  # its number was not reused
                        return file
                    file.close()
    return None


def _open_files(process: Path) -> list[Path]:
    try:
        return list((process / "fd").iterdir()) if process.stat().st_uid == os.getuid() else []
    except OSError:  # it has just ended
        return []
