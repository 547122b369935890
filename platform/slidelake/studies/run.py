"""Running a study: embed what it lacks, train what is missing, score, and store."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from slidelake.cluster.packing import count_untrained, is_brief, unfinished
from slidelake.cluster.session import Resources, connect
from slidelake.console import log
from slidelake.errors import PartlyFailedError, counted
from slidelake.extraction.embed import Limits, embed, plan_work
from slidelake.settings import digest
from slidelake.sql.freshness import study_inputs
from slidelake.sql.session import Session
from slidelake.store import runs
from slidelake.store.store import Snapshot, Store
from slidelake.studies import plan
from slidelake.studies.arm import Arm, assemble_arm, sketch_arm
from slidelake.studies.preparation import call_populations, count_fits, slides_to_embed
from slidelake.studies.results import finish, store_run
from slidelake.studies.study import Study


def run_study(
    store: Store, study: Study, resources: Resources, *, skip_failed: bool, data_parallel: bool = False
) -> runs.Run:
    with ExitStack() as cluster:  # one Ray serves embedding and training, and starts only if either has work

        def start_ray() -> None:
            cluster.enter_context(connect(resources))

        _embed_missing(store, study, resources, start_ray, skip_failed=skip_failed)
        snapshot = store.snapshot()
        session = Session(frozen := Store(store.root, snapshot))
        arms = [assemble_arm(frozen, session, study, it) for it in call_populations(session, study)]
        for arm in arms:
            arm.announce()
        inputs = study_inputs(session, study.model_dump(mode="json"))
        key, earlier = _run_key(study, arms, inputs), runs.read_runs(store, study.name)
        if earlier and earlier[-1].key == key:
            log.info("Nothing has changed since this study finished.")
            return earlier[-1]
        sources, fits = plan.plan_study(session, study, arms)
        wanted = [it for own in fits for it in own.values()]
        with _keeping(store, snapshot):
            if missing := unfinished(store, wanted):
                from slidelake.cluster.training import train_on_cluster

                if untrained := count_untrained(missing):
                    log.info("Training %s of %s.", f"{untrained:,}", counted(count_untrained(wanted), "fit"))
                if is_brief(sources, missing):
                    resources = replace(resources, ray=False, address=None, gpus=0, autoscale=False)
                else:
                    start_ray()
                train_on_cluster(store, sources, wanted, resources, data_parallel=data_parallel)
            cluster.close()
            log.info("Scoring %s.", counted(count_untrained(wanted), "fit"))
            finished = [finish(store, session, study, arm, own) for arm, own in zip(arms, fits, strict=True)]
            store.keep(snapshot)  # again: another run of the same snapshot may have failed, and released it
            return store_run(store, study, key, snapshot, inputs, finished)


def _embed_missing(
    store: Store, study: Study, resources: Resources, start_ray: Callable[[], None], *, skip_failed: bool
) -> None:
    session = Session(store)
    populations = call_populations(session, study)
    slides, wanted = slides_to_embed(store, session, study, populations, skip_failed=skip_failed)
    if plan_work(store, slides, wanted):
        # A wrong setting or an impossible split must show before hours of embedding.
        fits = count_fits(study, [sketch_arm(store, session, study, it) for it in populations])
        log.info("Embedding what the study's %s lack.", counted(fits, "fit"))
        start_ray()
    try:
        embed(store, slides, wanted, resources, Limits())
    except PartlyFailedError as error:
        if not skip_failed:
            summary = f"{counted(len(error.failures), 'slide')} failed, so nothing was trained."
            raise PartlyFailedError(f"{summary} Mend or exclude them, or give --skip-failed:", error.failures) from None
        log.warning("%s", error)


def _run_key(study: Study, arms: list[Arm], inputs: dict[str, str]) -> str:
    """With `inputs`, so that a study which `status` calls out of date is never found unchanged."""
    patients = [[arm.describe(), arm.notes, sorted(arm.population.own.given_split.items())] for arm in arms]
    data: list[Any] = [[arm.training_digests, [source.digest() for source in arm.sources.values()]] for arm in arms]
    data += [[arm.population.targets.tolist(), arm.links.groups.tolist()] for arm in arms]
    return digest(plan.code_version(), study.model_dump(mode="json"), data, patients, inputs)


@contextmanager
def _keeping(store: Store, snapshot: Snapshot) -> Iterator[None]:
    """From before training, as a compaction may run meanwhile; and afterwards only if a run was stored."""
    store.keep(snapshot)
    try:
        yield
    except BaseException:
        with suppress(OSError):  # the first failure is the one to tell
            store.release([snapshot], but=[run.record["snapshot"] for run in runs.read_runs(store)])
        raise
