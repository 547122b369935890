"""Starting processes, watching them, and ending just those."""

import itertools
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([str(Path(sys.executable).parent), str(ROOT / ".servers" / "bin"), os.environ["PATH"]])
# Each once, and below those that the kernel hands out, so that none is taken before its server binds it.
_PORTS = itertools.count(20_000 + os.getpid() % 40 * 300)


def lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(name):
    return shutil.which(name, path=PATH) or lacking(f"{name} is not installed: .ci/install does that")


def free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_PORTS))):
            return port


def wait_for(condition, seconds=150, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(pause)
    return result


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def titled(title, below):
    """The descendants of a process whose command line starts so. Ray names its workers after what they do."""
    found = []
    for process in below.children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * " ".join(process.cmdline()).startswith(title)
    return found


class Tree:
    """A process, its output, and all that it starts."""

    def __init__(self, command, log, environment=None, **options):
        self.log, self._seen = log, set()
        with log.open("a") as output:
            self.root = psutil.Popen(
                [str(part) for part in command],
                env=os.environ | {"PATH": PATH} | (environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def members(self):
        """Those that live, orphans included if they were seen before."""
        with suppress(psutil.NoSuchProcess):
            self._seen |= {self.root, *self.root.children(recursive=True)}
        return [process for process in self._seen if is_alive(process)]

    def until(self, condition, pause=0.1):
        """Wait for something that should happen while the process runs."""

        def met():
            assert self.root.poll() is None, self.log.read_text()[-4000:]
            with suppress(OSError):
                return condition()

        return wait_for(met, pause=pause)

    def kill(self):
        for process in self.members():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.root.wait()
