"""Telling an attempt at logging that was cut short from one that is still going on.

MLflow shows both as running. So an attempt tags its runs with a name, and holds a lock on a file of that name, which
the system lets go however the process ends.
"""

import fcntl
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from slidelake.outputs import file_name


@contextmanager
def new_attempt() -> Iterator[str]:
    """Yields its name. The file stays behind if the attempt fails."""
    name = uuid.uuid4().hex
    with _lock_file(name).open("x") as file:
        with suppress(OSError):  # where files cannot be locked, `was_cut_short` cannot lock it either
            fcntl.flock(file, fcntl.LOCK_EX)
        yield name
        _lock_file(name).unlink(missing_ok=True)


def was_cut_short(name: str) -> bool:
    """False also where there is no telling, as for an attempt on another machine."""
    try:
        with _lock_file(name).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _lock_file(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"slidelake-logging-{file_name(name)}.lock")
