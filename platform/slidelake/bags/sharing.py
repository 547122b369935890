"""One file for all the workers of a machine, so that they hold one copy of the bags between them.

The file has no name in any folder, so no patient's vectors outlast the workers, however they end. A worker finds it
among the files that the others hold open, which only their own user can see.
"""

import fcntl
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

CAN_SHARE = hasattr(os, "memfd_create")  # Linux


def open_shared(key: str, size: int, *, in_memory: bool) -> BinaryIO:
    """The file of `size` bytes that a worker on this machine holds under `key`, or else a new one."""
    name = f"slidelake-{'memory' if in_memory else 'disk'}-{key}-"
    with Path(tempfile.gettempdir(), f"slidelake-{os.getuid()}.lock").open("a") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # workers start together, and each would make its own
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
