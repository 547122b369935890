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
from slidelake.encoders.inference.feed import DeviceClock, Reading, feed
from slidelake.encoders.inference.job import Job, Outcome
from slidelake.encoders.inference.runner import Runner, Tuning
from slidelake.errors import SlideError
from slidelake.slides.plan import Chunk

Advance = Callable[[Job, float, int], None]
"""Told the share of a job that has just been read, and how many patches that was."""


class Engine:
    """Embeds slides with some extractors on one device. `weights` are by digest, and `threads` decode meanwhile."""

    def __init__(
        self,
        extractors: Iterable[Extractor],
        weights: Mapping[str, Mapping[str, np.ndarray]],
        device: torch.device,
        *,
        threads: int,
        tuning: Tuning | None = None,
    ) -> None:
        self.runners = {
            extractor.name: Runner(extractor, weights[extractor.weights_digest], device, tuning)
            for extractor in extractors
        }
        self._device = device
        self._threads = threads
        _keep_freed_memory()

    def embed(self, jobs: Iterable[Job], advance: Advance = lambda *_: None) -> Iterator[Outcome]:
        """Yield one outcome per job, in order."""
        batchers = {name: _Batcher(runner) for name, runner in self.runners.items()}
        recipes = {name: runner.extractor.recipe for name, runner in self.runners.items()}
        clock = DeviceClock(self._device)
        read: deque[Reading] = deque()
        for reading, future in feed(jobs, recipes, threads=self._threads, pin=self._device.type == "cuda"):
            job = reading.outcome.job
            error = future and future.exception()
            reading.waiting.append(clock.lap())
            for name in batchers.keys() - job.extractors:
                batchers[name].drain()  # or a finished slide would wait on a batch that never fills
            if future is None:
                reading.resources.close()
                read.append(reading)
            elif error:
                reading.fail(error)  # type: ignore[arg-type]
            elif not reading.outcome.failure:
                chunk, pixels = future.result()
                _count(reading, chunk)
                if len(pixels):
                    patches = upload(pixels, self._device).permute(0, 3, 1, 2)
                    for name in job.extractors:
                        batchers[name].add(reading, patches)
                advance(job, (len(pixels) + chunk.unreadable + chunk.background) / reading.planned, len(pixels))
            reading.working.append(clock.lap())
            while read and not read[0].pending:
                yield _finish(read.popleft())
        for batcher in batchers.values():
            batcher.drain()
        yield from map(_finish, read)


class _Batcher:
    """Packs one extractor's patches into batches, and keeps one on the device while the next is made."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._name = runner.extractor.name
        self._waiting: list[Tensor] = []
        self._running: deque[Callable[[], np.ndarray]] = deque()
        self._owners: deque[tuple[Reading, int]] = deque()

    def add(self, reading: Reading, patches: Tensor) -> None:
        self._waiting.append(self._runner.prepare(patches, reading.colours[self._name]))
        self._owners.append((reading, len(patches)))
        reading.pending += len(patches)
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
                part = vectors[:count]
                vectors = vectors[count:]
                if len(part) < count:
                    self._owners.appendleft((reading, count - len(part)))
                reading.vectors[self._name].append(part)
                reading.pending -= len(part)
                if not np.isfinite(part).all():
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
        if outcome.quality and outcome.quality.tissue_mm2:
            cause = (
                f"its {outcome.quality.tissue_mm2:.2g} mm² of tissue give no patch. "
                "Look at `slidelake preview`, and use smaller patches or exclude it"
            )
        reading.fail(SlideError(cause))
    if not outcome.failure:
        assert outcome.quality is not None
        outcome.corners = np.concatenate(reading.corners)
        outcome.tissue_shares = np.concatenate(reading.tissue_shares)
        outcome.sharpness = np.concatenate(reading.sharpness)
        outcome.quality = outcome.quality.with_blur(outcome.tissue_shares, outcome.sharpness)
        outcome.vectors = {name: np.concatenate(parts) for name, parts in reading.vectors.items()}
    return outcome


def _keep_freed_memory() -> None:
    """Keep freed memory for the next batch. By default glibc returns it, and faulting it in again costs a tenth."""
    if platform.libc_ver()[0] == "glibc":
        for option, megabytes in {-1: 256, -2: 64, -3: 32}.items():  # M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(option, megabytes << 20)
