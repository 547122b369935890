"""The host side of embedding: slides are planned and decoded in threads, ahead of the device."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from slidelake.embedding.job import Job, Outcome
from slidelake.embedding.stain import Colours, fit_colours
from slidelake.errors import SlideError
from slidelake.slides.plan import Chunk, PatchReader, plan_patches
from slidelake.slides.recipe import Recipe
from slidelake.slides.slide import open_slide
from slidelake.threads import ahead


@dataclass(eq=False)
class Reading:
    """A slide on its way through the engine."""

    outcome: Outcome
    planned: int = 0
    colours: dict[str, Colours | None] = field(default_factory=dict)
    corners: list[np.ndarray] = field(default_factory=list)
    vectors: dict[str, list[np.ndarray]] = field(default_factory=dict)
    owed: int = 0
    """Vectors that the device has yet to return."""
    resources: ExitStack = field(default_factory=ExitStack)

    def fail(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, SlideError) else f"{type(error).__name__}: {error}"
        self.outcome.failure = self.outcome.failure or cause


Item = tuple[Reading, Future[tuple[Chunk, torch.Tensor]] | None]
"""A chunk of a slide with its pixels as a tensor or, as None, the slide's end."""


def feed(jobs: Iterable[Job], recipes: Mapping[str, Recipe], *, threads: int, pin: bool) -> Iterator[Item]:
    """Chunks in order. The next job is taken only when the last one's chunks are all under way."""
    with ThreadPoolExecutor(threads, "decode") as decoders, ThreadPoolExecutor(threads, "plan") as planners:

        def items() -> Iterator[Item]:
            for job in jobs:
                reading = Reading(Outcome(job), vectors={name: [] for name in job.extractors})
                try:
                    reader, runs = _plan(reading, recipes, planners)
                except Exception as error:  # whatever is wrong with a slide costs only that slide
                    reading.fail(error)
                else:
                    for run in runs:
                        if not reading.outcome.failure:
                            yield reading, decoders.submit(_read, reader, run, pin)
                yield reading, None

        yield from ahead(items(), depth=4 * threads)


def _plan(reading: Reading, recipes: Mapping[str, Recipe], pool: ThreadPoolExecutor) -> tuple[PatchReader, list[slice]]:
    job = reading.outcome.job
    slide = reading.resources.enter_context(open_slide(Path(job.uri)))
    plan = plan_patches(slide, job.mpp, recipes[job.extractors[0]].tiling, pool.map)
    if len(plan.corners):
        fitted = {recipe: fit_colours(plan, recipe) for recipe in {recipes[name] for name in job.extractors}}
        reading.colours = {name: fitted[recipes[name]] for name in job.extractors}
        if job.sample:
            plan = dataclasses.replace(plan, corners=plan.corners[:: math.ceil(len(plan.corners) / job.sample)])
    reading.planned, reading.outcome.extent = len(plan.corners), plan.extent
    return PatchReader(plan), plan.runs()


def _read(reader: PatchReader, run: slice, pin: bool) -> tuple[Chunk, torch.Tensor]:
    chunk = reader(run)
    pixels = torch.from_numpy(chunk.pixels)
    return chunk, pixels.pin_memory() if pin else pixels
