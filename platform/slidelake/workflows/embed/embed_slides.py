"""Embedding whatever a set of slides lacks."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from slidelake._util import remote
from slidelake._util.console import log, progress
from slidelake.data.ingest.add_slides import refresh_slides
from slidelake.data.ingest.slide_files import is_untouched
from slidelake.data.ingest.slide_table import SlideRow
from slidelake.data.store.store import Store
from slidelake.encoders.inference.job import MAX_UNREADABLE, STARVED_SHARE, TIMEOUT_S, Job
from slidelake.errors import InputError, PartlyFailedError, SlideError, counted
from slidelake.runtime.connection import Resources, connect
from slidelake.slides import files
from slidelake.workflows.embed.commits import Committer, DigestRecorder, Failure, record_failures
from slidelake.workflows.embed.request import ExtractorPlan, as_stored

if TYPE_CHECKING:
    from slidelake.workflows.embed.actor import ActorSetup, SlideTask

_FP8_SLIDES = 4
_MANY_FRAGMENTS = 2000
_STARVED_S = 60


@dataclass(frozen=True)
class Limits:
    """When a slide fails: the share of its patches that may be unreadable, and how long it may stand still."""

    max_unreadable: float = MAX_UNREADABLE
    timeout_s: float = TIMEOUT_S


@dataclass(frozen=True)
class Embedded:
    """What one call of `embed` has stored, and how long that took."""

    slides: int = 0
    patches: int = 0
    seconds: float = 0.0
    """From the first patch read to the last commit."""
    waited: float = 0.0
    """The share of their time for which the devices stood idle, waiting for pixels."""


Work = list[tuple[SlideRow, tuple[str, ...]]]
"""Passes over a slide, each for the extractors that share its tiling."""


def shard_of(slides: Sequence[SlideRow], index: int, count: int) -> list[SlideRow]:
    """Deal the slides out by size, embedded or not, so that jobs that start at different times agree on the shards."""
    if not 0 <= index < count:
        raise InputError(f"--shard {index}/{count}: give I/N, where I runs from 0 to N - 1.")
    by_size = sorted(slides, key=lambda slide: (-(slide["width"] or 0) * (slide["height"] or 0), slide["slide"]))
    return by_size[index::count]


def plan_work(store: Store, slides: Sequence[SlideRow], plans: Sequence[ExtractorPlan]) -> Work:
    """List the passes that would give the slides the vectors that they lack."""
    if twice := [name for name, count in Counter(plan.name for plan in plans).items() if count > 1]:
        raise InputError(f"The extractor {twice[0]} is asked for twice. Name each once.")
    stored = {plan.name: store.contents(plan.stored).current if plan.stored else {} for plan in plans}
    work: Work = []
    for tiling in dict.fromkeys(plan.recipe.tiling for plan in plans):
        names = [plan.name for plan in plans if plan.recipe.tiling == tiling]
        for slide in slides:
            lacking = tuple(name for name in names if (slide["cohort"], slide["slide"]) not in stored[name])
            if lacking and slide["uri"] and not slide["excluded"]:
                work.append((slide, lacking))
    return work


def embed(
    store: Store, slides: Sequence[SlideRow], plans: Sequence[ExtractorPlan], resources: Resources, limits: Limits
) -> Embedded:
    """Embed what the slides lack. If any slide fails, raise an error once all the others are stored."""
    slides, unusable = _refresh(store, slides)
    failures = [Failure(slide, [plan.name for plan in plans], cause) for slide, cause in unusable if plans]
    work = []
    for slide, names in plan_work(store, slides, plans):
        try:
            files.stamp(slide["uri"])
            work.append((slide, names))
        except SlideError as error:
            failures.append(Failure(slide, names, str(error)))
    needed = {name for _, names in work for name in names}
    for plan in plans:
        if plan.weights_may_differ and plan.name not in needed:
            plan.load()  # raises if they do
    plans = [plan for plan in plans if plan.name in needed]
    try:
        embedded = _run_job(store, work, plans, resources, limits, failures) if work else Embedded()
    finally:
        record_failures(store, failures)
    if failures:
        causes = {f"{slide['cohort']}/{slide['slide']}": cause for slide, _, cause in failures}
        advice = "Mend them, or leave them out with `slidelake exclude`"
        raise PartlyFailedError(f"{counted(len(causes), 'slide')} failed; any others are stored. {advice}:", causes)
    return embedded


def _refresh(store: Store, slides: Sequence[SlideRow]) -> tuple[list[SlideRow], list[tuple[SlideRow, str]]]:
    store.follow_patients()
    sound = []
    broken = []
    for cohort in dict.fromkeys(slide["cohort"] for slide in slides):
        own = [slide for slide in slides if slide["cohort"] == cohort and slide["uri"] and not slide["excluded"]]
        names = {slide["slide"] for slide in own}
        failures = refresh_slides(store, cohort, own)
        for slide in store.slides(cohort):
            if slide["uri"] in failures:
                broken.append((slide, failures[slide["uri"]]))
            elif slide["slide"] in names:
                sound.append(slide)
    return sound, broken


def _run_job(
    store: Store, work: Work, plans: list[ExtractorPlan], resources: Resources, limits: Limits, failures: list[Failure]
) -> Embedded:
    extractors, loaded = zip(*(plan.load() for plan in plans), strict=True)
    with connect(resources):
        import ray

        from slidelake.runtime.workers import check_nodes
        from slidelake.workflows.embed.actor import ActorSetup, SlideTask
        from slidelake.workflows.embed.actor_pool import check_fp8_on_cluster

        check_nodes([store["slides"].uri, work[0][0]["uri"], work[-1][0]["uri"]])
        tasks = []
        for number, (slide, names) in enumerate(work):
            job = Job(slide["uri"], slide["mpp"], names, limits.max_unreadable, number=number)
            tasks.append(SlideTask(job, slide, files.stamped_bytes(slide["stamp"]) * len(names)))
        weights = {checkpoint.digest: checkpoint.arrays for checkpoint in loaded}
        if resources.ray:
            weights = {digest: ray.put(arrays) for digest, arrays in weights.items()}
        for extractor in extractors:
            if extractor.precision == "fp8":
                jobs = [task.job for task in tasks if extractor.name in task.job.extractors]
                jobs = jobs[:: max(1, len(jobs) // _FP8_SLIDES)][:_FP8_SLIDES]
                cosines = check_fp8_on_cluster(extractor, weights[extractor.weights_digest], jobs, resources)
                log.info("%s agrees with 16-bit: mean cosine %.4f, least %.4f.", extractor.name, *cosines)
        tables = {}
        for stored in map(as_stored, extractors):
            store.register(stored)
            tables[stored.name] = store.vectors(stored)
        setup = ActorSetup(extractors, tables, weights, any(remote.is_remote(task.job.uri) for task in tasks))
        embedded = run_tasks(store, tasks, setup, resources, limits, failures)
    if any(len(table.create().get_fragments()) > _MANY_FRAGMENTS for table in tables.values()):
        log.info("Commits and scans will be faster after `slidelake compact`.")
    return embedded


def run_tasks(
    store: Store,
    tasks: Sequence[SlideTask],
    setup: ActorSetup,
    resources: Resources,
    limits: Limits,
    failures: list[Failure],
) -> Embedded:
    """Run the actors, commit their results, and add the slides that fail to `failures`."""
    from slidelake.workflows.embed.actor import Progress
    from slidelake.workflows.embed.actor_pool import embed_on_cluster

    shares = [0.0] * len(tasks)
    counts = Counter[str]()
    stored = set()
    started = None
    completed = worked_s = waited_s = 0.0
    with (
        progress("Embedding", sum(task.size for task in tasks)) as show,
        DigestRecorder(store) as digests,
        Committer(store) as committer,
    ):
        for event in embed_on_cluster(tasks, setup, resources, limits.timeout_s):
            if event is None:
                committer.commit_if_due()
                rate = f", {counts['read'] / (time.monotonic() - started):,.0f} patches/s" if started else ""
                show(completed, f"{counts['done']:,} of {len(tasks):,} slides{rate}")
                continue
            started = started or time.monotonic()
            task = tasks[event.number]
            share = min(1.0, shares[event.number] + event.share) if isinstance(event, Progress) else 1.0
            completed += (share - shares[event.number]) * task.size
            shares[event.number] = share
            if isinstance(event, Progress):
                counts["read"] += event.patches
            elif cause := event.failure or _was_written_to(task.slide):
                counts["done"] += 1
                failures.append(Failure(task.slide, task.job.extractors, cause))
            else:
                committer.add(task.slide, event.staged)
                if event.whole_digest:
                    digests.add(task.slide | {"whole_digest": event.whole_digest})
                stored.add(task.slide["revision"])
                patches = next(iter(event.staged.values())).fragments[0].physical_rows
                counts.update(done=1, patches=patches, unreadable=event.unreadable, background=event.background)
                worked_s += event.worked_s
                waited_s += event.waited_s
    seconds = time.monotonic() - started if started else 0.0
    embedded = Embedded(len(stored), counts["patches"], seconds, waited_s / (worked_s + waited_s or 1))
    if stored:
        work = counted(embedded.patches, "patch"), counted(len(stored), "slide")
        log.info("Embedded %s of %s in %.0f s.", *work, seconds)
        starved = embedded.waited > STARVED_SHARE and seconds > _STARVED_S
        advice = " More cores for each device, or a faster disk, would shorten that." if starved else ""
        log.info("The encoder waited for pixels %.0f%% of the time.%s", 100 * embedded.waited, advice)
    if counts["background"]:
        log.info("Left out %s as background, for having too few edges.", counted(counts["background"], "patch"))
    if counts["unreadable"]:
        log.warning("Damaged tiles cost %s: see the embedded relation.", counted(counts["unreadable"], "patch"))
    return embedded


def _was_written_to(slide: SlideRow) -> str | None:
    """Return a cause of failure if the file has changed: its vectors may be of its old bytes, its new ones, or both."""
    untouched = not slide["stamp"] or remote.patiently(functools.partial(is_untouched, slide), slide["uri"])
    return None if untouched else "its file was written to, or moved, while the job ran. Run embed again"
