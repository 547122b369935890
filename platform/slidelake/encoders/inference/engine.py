"""The device side of embedding: full batches, back to back, whichever slides they come from."""

import ctypes
import platform
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from slidelake._util.devices import upload
from slidelake.encoders.extractor import Extractor
from slidelake.encoders.inference.clock import DeviceClock
from slidelake.encoders.inference.feed import Reading, feed
from slidelake.encoders.inference.job import Job, Outcome
from slidelake.encoders.inference.runner import Runner, Tuning
from slidelake.errors import SlideError
from slidelake.slides.plan import Chunk

Advance = Callable[[Job, float, int], None]
"""Told the share of a job that has just been read, and how many patches that was."""


class Engine:
    def __init__(
        self,
        extractors: Iterable[Extractor],
        weights: Mapping[str, Mapping[str, np.ndarray]],
        device: torch.device,
        *,
        threads: int,
        tuning: Tuning | None = None,
    ) -> None:
        """`weights` are by digest. `threads` decode while the device works."""
        self.runners = {it.name: Runner(it, weights[it.weights_digest], device, tuning) for it in extractors}
        self._device, self._threads = device, threads
        keep_freed_memory()

    def embed(self, jobs: Iterable[Job], advance: Advance = lambda *_: None) -> Iterator[Outcome]:
        """One outcome per job, in order."""
        return _embed(jobs, self.runners, self._device, self._threads, advance)


def _embed(
    jobs: Iterable[Job], runners: Mapping[str, Runner], device: torch.device, threads: int, advance: Advance
) -> Iterator[Outcome]:
    lanes = {name: _Lane(runner) for name, runner in runners.items()}
    recipes = {name: runner.extractor.recipe for name, runner in runners.items()}
    clock = DeviceClock(device)
    read: deque[Reading] = deque()
    for reading, future in feed(jobs, recipes, threads=threads, pin=device.type == "cuda"):
        job, error = reading.outcome.job, future and future.exception()
        reading.waiting.append(clock.lap())
        for name in lanes.keys() - job.extractors:
            lanes[name].drain()  # or a finished slide would wait on a batch that never fills
        if future is None:
            reading.resources.close()
            read.append(reading)
        elif error:
            reading.fail(error)  # type: ignore[arg-type]
        elif not reading.outcome.failure:
            chunk, pixels = future.result()
            _count(reading, chunk)
            if len(pixels):
                patches = upload(pixels, device).permute(0, 3, 1, 2)
                for name in job.extractors:
                    lanes[name].add(reading, patches)
            advance(job, (len(pixels) + chunk.unreadable + chunk.background) / reading.planned, len(pixels))
        reading.working.append(clock.lap())
        while read and not read[0].owed:
            yield _finish(read.popleft())
    for lane in lanes.values():
        lane.drain()
    yield from map(_finish, read)


class _Lane:
    """Packs one extractor's patches into batches, and keeps one on the device while the next is made."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._name = runner, runner.extractor.name
        self._waiting: list[Tensor] = []
        self._running: deque[Callable[[], np.ndarray]] = deque()
        self._owners: deque[tuple[Reading, int]] = deque()

    def add(self, reading: Reading, patches: Tensor) -> None:
        self._waiting.append(self._runner.prepare(patches, reading.colours[self._name]))
        self._owners.append((reading, len(patches)))
        reading.owed += len(patches)
        size = self._runner.batch_size
        if sum(map(len, self._waiting)) >= size:
            batches = list(torch.cat(self._waiting).split(size))
            self._waiting = [batches.pop()] if len(batches[-1]) < size else []
            for batch in batches:
                self._running.append(self._runner.start(batch))
                self._collect(leave=1)

    def drain(self) -> None:
        if self._waiting:
            self._running.append(self._runner.start(torch.cat(self._waiting)))
            self._waiting = []
        self._collect(leave=0)

    def _collect(self, *, leave: int) -> None:
        while len(self._running) > leave:
            vectors = self._running.popleft()()
            while len(vectors):
                reading, count = self._owners.popleft()
                own, vectors = vectors[:count], vectors[count:]
                if len(own) < count:
                    self._owners.appendleft((reading, count - len(own)))
                reading.vectors[self._name].append(own)
                reading.owed -= len(own)
                if not np.isfinite(own).all():
                    reading.fail(SlideError(f"{self._name} gives values that float16 cannot hold. Check its weights"))


def _count(reading: Reading, chunk: Chunk) -> None:
    outcome = reading.outcome
    reading.corners.append(chunk.corners)
    reading.tissue_shares.append(chunk.tissue_shares)
    reading.sharpness.append(chunk.sharpness)
    outcome.unreadable += chunk.unreadable
    outcome.background += chunk.background
    if outcome.unreadable > outcome.job.max_unreadable * reading.planned:
        share = f"{outcome.job.max_unreadable:.0%} of its {reading.planned:,} patches"
        remedy = "Copy it again, or allow more with `embed --max-unreadable`"
        reading.fail(SlideError(f"damaged tiles cost over {share}. {remedy}"))


def _finish(reading: Reading) -> Outcome:
    outcome = reading.outcome
    outcome.worked_s = sum(lap() for lap in reading.working)
    outcome.waited_s = sum(lap() for lap in reading.waiting)
    if not any(map(len, reading.corners)):
        cause = "no tissue was found. Look at `slidelake preview`, and exclude it if it is blank"
        if reading.survey and reading.survey.tissue_mm2:
            cause = (
                f"its {reading.survey.tissue_mm2:.2g} mm² of tissue give no patch. "
                "Look at `slidelake preview`, and use smaller patches or exclude it"
            )
        reading.fail(SlideError(cause))
    if not outcome.failure:
        assert reading.survey is not None
        outcome.corners = np.concatenate(reading.corners)
        outcome.tissue_shares = np.concatenate(reading.tissue_shares)
        outcome.sharpness = np.concatenate(reading.sharpness)
        outcome.quality = reading.survey.with_patches(outcome.tissue_shares, outcome.sharpness)
        outcome.vectors = {name: np.concatenate(parts) for name, parts in reading.vectors.items()}
    return outcome


def keep_freed_memory() -> None:
    """Keep it for the next batch. By default glibc returns it, and faulting it in again costs a tenth."""
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
    if platform.libc_ver()[0] == "glibc":
        for option, megabytes in {trim_threshold: 256, top_pad: 64, mmap_threshold: 32}.items():
            ctypes.CDLL(None).mallopt(option, megabytes << 20)
