"""Progress, on standard error. Messages go through `logging`, under the name `slidelake`."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

stderr = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
log = logging.getLogger("slidelake")

_LOG_INTERVAL_S = 30


@contextmanager
def progress(title: str, total: float) -> Iterator[Callable[[float, str], None]]:
    """Yield `show(completed, detail)`: a bar on a terminal, and an occasional line in a batch job's log."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        TimeRemainingColumn(),
        console=stderr,
        refresh_per_second=2,
        transient=True,
        speed_estimate_period=120,
        disable=not stderr.is_terminal,
    )
    task = bar.add_task(title, total=total, detail="starting")
    logged = time.monotonic()

    def show(completed: float, detail: str) -> None:
        nonlocal logged
        bar.update(task, completed=completed, detail=detail)
        if bar.disable and time.monotonic() - logged > _LOG_INTERVAL_S:
            logged = time.monotonic()
            left = bar.tasks[0].time_remaining
            log.info("%s: %s%s", title, detail, f", about {left / 60:.1f} min left" if left else "")

    with bar:
        yield show
