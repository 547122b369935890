import logging
import signal
import sys
from typing import NamedTuple
from unittest import mock

import pytest

from slidelake.cli.app import main


class Ended(NamedTuple):
    status: int
    out: str
    err: str


def run_in_process(arguments, capsys):
    log = logging.getLogger("slidelake")
    capsys.readouterr()
    with (
        mock.patch.object(sys, "argv", ["slidelake", *map(str, arguments)]),
        mock.patch.object(signal, "signal"),
        mock.patch.multiple(log, handlers=[], propagate=True),
        pytest.raises(SystemExit) as end,
    ):
        main()
    return Ended(end.value.code or 0, *capsys.readouterr())
