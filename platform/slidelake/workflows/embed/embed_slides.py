"""Embedding whatever a set of slides lacks."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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
from slidelake.workflows.embed.commits import Committer, DigestRecorder, record_failures
from slidelake.workflows.embed.request import Wanted, as_stored

if TYPE_CHECKING:
    from slidelake.workflows.embed.actor import Setup, Task

_FP8_SLIDES = 4
_MANY_FRAGMENTS = 2000
_STARVED_S = 60
_WRITTEN_TO = "its file was written to, or moved, while the job ran. Run embed again"


@dataclass(frozen=True)
class Limits:
    max_unreadable: float = MAX_UNREADABLE
    timeout_s: float = TIMEOUT_S
    """How long a slide may make no progress."""


@dataclass(frozen=True)
class Embedded:
    slides: int = 0
    patches: int = 0
    seconds: float = 0.0
    """From the first patch read to the last commit."""
    waited: float = 0.0
    """The share of their time for which the devices stood idle, waiting for pixels."""


Work = list[tuple[SlideRow, tuple[str, ...]]]
"""Passes over a slide, each for the extractors that share its tiling."""


def shard_of(slides: Sequence[SlideRow], index: int, count: int) -> list[SlideRow]:
    """Dealt by size, done or not, so that jobs that start at different times agree on the shards."""
    if not 0 <= index < count:
        raise InputError(f"--shard {index}/{count}: give I/N, where I runs from 0 to N - 1.")
    by_size = sorted(slides, key=lambda slide: (-(slide["width"] or 0) * (slide["height"] or 0), slide["slide"]))
    return by_size[index::count]


def plan_work(store: Store, slides: Sequence[SlideRow], wanted: Sequence[Wanted]) -> Work:
    if twice := [name for name, count in Counter(extractor.name for extractor in wanted).items() if count > 1]:
        raise InputError(f"The extractor {twice[0]} is asked for twice. Name each once.")
    stored = {
        extractor.name: store.contents(extractor.stored).current if extractor.stored else {} for extractor in wanted
    }
    work: Work = []
    for tiling in dict.fromkeys(extractor.recipe.tiling for extractor in wanted):
        names = [extractor.name for extractor in wanted if extractor.recipe.tiling == tiling]
        for slide in slides:
            lacking = tuple(name for name in names if (slide["cohort"], slide["slide"]) not in stored[name])
            if lacking and slide["uri"] and not slide["excluded"]:
                work.append((slide, lacking))
    return work


def embed(
    store: Store, slides: Sequence[SlideRow], wanted: Sequence[Wanted], resources: Resources, limits: Limits
) -> Embedded:
    """Raises, once all the others are stored, if any slide fails."""
    slides, unusable = _refreshed(store, slides)
    failures = [_failure(slide, extractor.name, cause) for slide, cause in unusable for extractor in wanted]
    work = []
    for slide, names in plan_work(store, slides, wanted):
        try:
            files.stamp(slide["uri"])
            work.append((slide, names))
        except SlideError as error:
            failures += [_failure(slide, name, str(error)) for name in names]
    needed = {name for _, names in work for name in names}
    loaded = {
        extractor.name: extractor.load() for extractor in wanted if extractor.name in needed or extractor.doubtful
    }
    embedded = Embedded()
    try:
        if work:
            embedded = _embed(store, work, {name: loaded[name] for name in needed}, resources, limits, failures)
    finally:
        record_failures(store, failures)
    if failures:
        causes = {f"{row['cohort']}/{row['slide']}": row["cause"] for row in failures}
        advice = "Mend them, or leave them out with `slidelake exclude`"
        raise PartlyFailedError(f"{counted(len(causes), 'slide')} failed; any others are stored. {advice}:", causes)
    return embedded


def _refreshed(store: Store, slides: Sequence[SlideRow]) -> tuple[list[SlideRow], list[tuple[SlideRow, str]]]:
    store.follow_patients()
    sound, broken = [], []
    for cohort in dict.fromkeys(slide["cohort"] for slide in slides):
        own = [slide for slide in slides if slide["cohort"] == cohort and slide["uri"] and not slide["excluded"]]
        failures, names = refresh_slides(store, cohort, own), {slide["slide"] for slide in own}
        for slide in store.slides(cohort):
            if slide["uri"] in failures:
                broken.append((slide, failures[slide["uri"]]))
            elif slide["slide"] in names:
                sound.append(slide)
    return sound, broken


def _identity(slide: SlideRow) -> dict[str, Any]:
    return {key: slide[key] for key in ("cohort", "patient", "slide", "revision")}


def _failure(slide: SlideRow, extractor: str, cause: str) -> dict[str, Any]:
    return _identity(slide) | {"extractor": extractor, "cause": cause}


def _change_of(task: Task) -> str | None:
    """The vectors and the digest of a file that was written to may be of its old bytes, its new ones, or both."""
    unchanged = functools.partial(is_untouched, {"uri": task.job.uri, "stamp": task.stamp})
    return _WRITTEN_TO if task.stamp and not remote.patiently(unchanged, task.job.uri) else None


def _embed(
    store: Store,
    work: Work,
    loaded: dict[str, Any],
    resources: Resources,
    limits: Limits,
    failures: list[dict[str, Any]],
) -> Embedded:
    with connect(resources):
        import ray

        from slidelake.runtime.workers import check_nodes
        from slidelake.workflows.embed.actor import Setup, Task
        from slidelake.workflows.embed.actor_pool import check_fp8_on_cluster

        check_nodes([store["slides"].uri, work[0][0]["uri"], work[-1][0]["uri"]])
        tasks = [
            Task(
                Job(slide["uri"], slide["mpp"], names, limits.max_unreadable, number=number),
                _identity(slide),
                size=files.stamped_bytes(slide["stamp"]) * len(names),
                stamp=slide["stamp"],
                needs_digest=not slide["whole_digest"],
            )
            for number, (slide, names) in enumerate(work)
        ]
        extractors = {name: extractor for name, (extractor, _) in loaded.items()}
        weights = {checkpoint.digest: checkpoint.arrays for _, checkpoint in loaded.values()}
        weights = {digest: ray.put(arrays) if resources.ray else arrays for digest, arrays in weights.items()}
        for name, extractor in extractors.items():
            if extractor.precision == "fp8":
                jobs = [task.job for task in tasks if name in task.job.extractors]
                jobs = jobs[:: max(1, len(jobs) // _FP8_SLIDES)][:_FP8_SLIDES]
                cosines = check_fp8_on_cluster(extractor, weights[extractor.weights_digest], jobs, resources)
                log.info("%s agrees with 16-bit: mean cosine %.4f, least %.4f.", name, *cosines)
        for extractor in extractors.values():
            store.register(as_stored(extractor))
        tables = {name: store.vectors(store.extractor(name)) for name in extractors}
        setup = Setup(extractors, tables, weights, resources.ray, any(remote.is_remote(task.job.uri) for task in tasks))
        embedded = run_tasks(store, tasks, setup, resources, limits, failures)
    if any(len(table.create().get_fragments()) > _MANY_FRAGMENTS for table in tables.values()):
        log.info("Commits and scans will be faster after `slidelake compact`.")
    return embedded


def run_tasks(
    store: Store,
    tasks: Sequence[Task],
    setup: Setup,
    resources: Resources,
    limits: Limits,
    failures: list[dict[str, Any]],
    **options: Any,
) -> Embedded:
    from slidelake.workflows.embed.actor import Advanced
    from slidelake.workflows.embed.actor_pool import embed_on_cluster

    shares = [0.0] * len(tasks)
    counts = Counter[str]()
    stored = set()
    started = None
    completed = 0.0
    worked_s = waited_s = 0.0
    with (
        progress("Embedding", sum(task.size for task in tasks)) as show,
        DigestRecorder(store) as digests,
        Committer(store) as committer,
    ):
        for event in embed_on_cluster(tasks, setup, resources, timeout_s=limits.timeout_s, **options):
            if event is None:
                committer.tick()
                rate = f", {counts['read'] / (time.monotonic() - started):,.0f} patches/s" if started else ""
                show(completed, f"{counts['done']:,} of {len(tasks):,} slides{rate}")
                continue
            task, started = tasks[event.number], started or time.monotonic()
            share = min(1.0, shares[event.number] + event.share) if isinstance(event, Advanced) else 1.0
            completed, shares[event.number] = completed + (share - shares[event.number]) * task.size, share
            if isinstance(event, Advanced):
                counts["read"] += event.patches
            elif failure := event.failure or _change_of(task):
                counts["done"] += 1
                failures += [_failure(task.identity, name, failure) for name in task.job.extractors]
            else:
                committer.add(task.identity, event.staged)
                if event.whole_digest:
                    digests.add(task.identity | {"stamp": task.stamp, "whole_digest": event.whole_digest})
                stored.add(task.identity["revision"])
                patches = next(iter(event.staged.values())).fragments[0].physical_rows
                counts.update(done=1, patches=patches, unreadable=event.unreadable, background=event.background)
                worked_s += event.worked_s
                waited_s += event.waited_s
    seconds = time.monotonic() - (started or time.monotonic())
    embedded = Embedded(len(stored), counts["patches"], seconds, waited_s / (worked_s + waited_s or 1))
    if stored:
        work = counted(embedded.patches, "patch"), counted(len(stored), "slide")
        log.info("Embedded %s of %s in %.0f s.", *work, seconds)
        starved = embedded.waited > STARVED_SHARE and seconds > _STARVED_S
        advice = " More cores for each device, or a faster disk, would shorten that." if starved else ""
        log.info("The encoder waited for pixels %.0f%% of the time.%s", 100 * embedded.waited, advice)
    if counts["background"]:
        log.info("Left out as background, for too few edges: %s.", counted(counts["background"], "patch"))
    if counts["unreadable"]:
        log.warning("Damaged tiles cost %s: see the embedded relation.", counted(counts["unreadable"], "patch"))
    return embedded
