"""The host side of embedding: slides are planned and decoded in threads, ahead of the device, whose waits are timed."""

import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slidelake._util.iteration import ahead
from slidelake.encoders.inference.job import Job, Outcome
from slidelake.encoders.inference.stain import Colours, fit_colours
from slidelake.errors import SlideError
from slidelake.slides.plan import Chunk, PatchReader, plan_patches
from slidelake.slides.recipe import Recipe
from slidelake.slides.slide import open_slide

_DECODING_LEAD = 4  # in chunks for each thread, as is the next
_PLANNING_LEAD = 8

Lap = Callable[[], float]
"""Gives its seconds. On a GPU that waits for the work before it, so ask only once that work is needed anyway."""


@dataclass(eq=False)
class Reading:
    """A slide on its way through the engine."""

    outcome: Outcome
    planned: int = 0
    colours: dict[str, Colours | None] = field(default_factory=dict)
    corners: list[np.ndarray] = field(default_factory=list)
    tissue_shares: list[np.ndarray] = field(default_factory=list)
    sharpness: list[np.ndarray] = field(default_factory=list)
    vectors: dict[str, list[np.ndarray]] = field(default_factory=dict)
    pending: int = 0  # Vectors that the device has yet to return.
    working: list[Lap] = field(default_factory=list)
    waiting: list[Lap] = field(default_factory=list)
    resources: ExitStack = field(default_factory=ExitStack)

    def fail(self, error: Exception) -> None:
        """Record why the slide failed, unless it has failed already."""
        cause = str(error) if isinstance(error, SlideError) else f"{type(error).__name__}: {error}"
        self.outcome.failure = self.outcome.failure or cause


Read = Callable[[], tuple[Chunk, torch.Tensor]]
Item = tuple[Reading, Future[tuple[Chunk, torch.Tensor]] | None]
"""A chunk of a slide with its pixels as a tensor or, as None, the slide's end."""


def feed(jobs: Iterable[Job], recipes: Mapping[str, Recipe], *, threads: int, pin: bool) -> Iterator[Item]:
    """Yield the jobs' chunks in order. The next job is taken and planned while this one's last chunks are read."""
    nearly_read = threading.Semaphore()
    abandoned = threading.Event()
    with ThreadPoolExecutor(threads, "decode") as decoders, ThreadPoolExecutor(threads, "plan") as planners:

        def plans() -> Iterator[tuple[Reading, list[Read]]]:
            waiting = iter(jobs)
            while nearly_read.acquire() and not abandoned.is_set() and (job := next(waiting, None)):
                reading = Reading(Outcome(job), vectors={name: [] for name in job.extractors})
                try:
                    reads = _plan(reading, recipes, planners, pin=pin)
                except Exception as error:  # whatever is wrong with a slide costs only that slide
                    reading.fail(error)
                    reads = []
                yield reading, reads

        def start(reading: Reading, reads: list[Read]) -> Iterator[Item]:
            return ((reading, decoders.submit(read)) for read in reads if not reading.outcome.failure)

        def items() -> Iterator[Item]:
            last = _PLANNING_LEAD * threads
            for reading, reads in ahead(plans(), depth=1):
                yield from start(reading, reads[:-last])
                nearly_read.release()
                yield from start(reading, reads[-last:])
                yield reading, None

        try:
            yield from ahead(items(), depth=_DECODING_LEAD * threads)
        finally:
            abandoned.set()
            nearly_read.release()


def _plan(reading: Reading, recipes: Mapping[str, Recipe], pool: ThreadPoolExecutor, *, pin: bool) -> list[Read]:
    job = reading.outcome.job
    slide = reading.resources.enter_context(open_slide(Path(job.uri)))
    plan = plan_patches(slide, job.mpp, recipes[job.extractors[0]].tiling, pool.map)
    if len(plan.corners):
        fitted = {recipe: fit_colours(plan, recipe) for recipe in {recipes[name] for name in job.extractors}}
        reading.colours = {name: fitted[recipes[name]] for name in job.extractors}
        if job.sample:
            plan = plan.sampled(job.sample)
    reading.planned = len(plan.corners)
    reading.outcome.extent = plan.extent
    reading.outcome.quality = plan.quality
    reader = PatchReader(plan)
    return [functools.partial(_read, reader, run, pin) for run in plan.runs()]


def _read(reader: PatchReader, run: slice, pin: bool) -> tuple[Chunk, torch.Tensor]:
    chunk = reader(run)
    if not pin:
        return chunk, torch.from_numpy(chunk.pixels)
    pinned = torch.empty(chunk.pixels.shape, dtype=torch.uint8, pin_memory=True)
    pinned.numpy()[:] = chunk.pixels  # PyTorch's own copy would start a team of threads for each decoder
    return chunk, pinned


class DeviceClock:
    """Times a device's work and waits. A GPU runs behind the host, so its time is read from marks in its queue."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._last = self._mark()

    def lap(self) -> Lap:
        """End a lap, and return the function that gives its length in seconds."""
        start = self._last
        end = self._mark()
        self._last = end

        def on_gpu() -> float:
            end.synchronize()
            return start.elapsed_time(end) / 1000

        return on_gpu if self._on_gpu else lambda: end - start

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
