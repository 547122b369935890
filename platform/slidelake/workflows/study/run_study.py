"""Running a study: embed what it lacks, train what is missing, score, and store."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from slidelake._util.console import log
from slidelake._util.settings import digest
from slidelake.data.sql.session import Session
from slidelake.data.sql.status import study_inputs
from slidelake.data.store import runs
from slidelake.data.store.store import Snapshot, Store
from slidelake.errors import PartlyFailedError, counted
from slidelake.runtime.connection import Resources, connect
from slidelake.workflows.embed.embed_slides import Limits, embed, plan_work
from slidelake.workflows.study import fit_plan
from slidelake.workflows.study.packing import count_untrained, is_brief, unfinished
from slidelake.workflows.study.preparation import count_fits, resolve_populations, slides_to_embed
from slidelake.workflows.study.stored_run import finish, store_run
from slidelake.workflows.study.study_data import StudyData, assemble_study_data, sketch_study_data
from slidelake.workflows.study.study_file import Study


def run_study(
    store: Store, study: Study, resources: Resources, *, skip_failed: bool, data_parallel: bool = False
) -> runs.Run:
    with ExitStack() as cluster:  # one Ray serves embedding and training, and starts only if either has work

        def start_ray() -> None:
            cluster.enter_context(connect(resources))

        _embed_missing(store, study, resources, start_ray, skip_failed=skip_failed)
        snapshot = store.snapshot()
        session = Session(frozen := Store(store.root, snapshot))
        all_data = [assemble_study_data(frozen, session, study, it) for it in resolve_populations(session, study)]
        for study_data in all_data:
            study_data.announce()
        inputs = study_inputs(session, study.record())
        key, earlier = _run_key(study, all_data, inputs), runs.read_runs(store, study.name)
        if earlier and earlier[-1].key == key:
            log.info("Nothing has changed since this study finished.")
            return earlier[-1]
        sources, fits = fit_plan.plan_study(session, study, all_data)
        wanted = [it for own in fits for it in own.values()]
        with _keeping(store, snapshot):
            if missing := unfinished(store, wanted):
                from slidelake.workflows.study.train_job import train_on_cluster

                if untrained := count_untrained(missing):
                    log.info("Training %s of %s.", f"{untrained:,}", counted(count_untrained(wanted), "fit"))
                if is_brief(sources, missing):
                    resources = replace(resources, ray=False, address=None, gpus=0, autoscale=False)
                else:
                    start_ray()
                train_on_cluster(store, sources, wanted, resources, data_parallel=data_parallel)
            cluster.close()
            log.info("Scoring %s.", counted(count_untrained(wanted), "fit"))
            finished = [
                finish(store, session, study, study_data, own) for study_data, own in zip(all_data, fits, strict=True)
            ]
            store.keep(snapshot)  # again: another run of the same snapshot may have failed, and released it
            return store_run(store, study, key, snapshot, inputs, finished)


def _embed_missing(
    store: Store, study: Study, resources: Resources, start_ray: Callable[[], None], *, skip_failed: bool
) -> None:
    session = Session(store)
    populations = resolve_populations(session, study)
    slides, wanted = slides_to_embed(store, session, study, populations, skip_failed=skip_failed)
    if plan_work(store, slides, wanted):
        # A wrong setting or an impossible split must show before hours of embedding.
        fits = count_fits(study, [sketch_study_data(store, session, study, it) for it in populations])
        log.info("Embedding what the study's %s lack.", counted(fits, "fit"))
        start_ray()
    try:
        embed(store, slides, wanted, resources, Limits())
    except PartlyFailedError as error:
        if not skip_failed:
            summary = f"{counted(len(error.failures), 'slide')} failed, so nothing was trained."
            raise PartlyFailedError(f"{summary} Mend or exclude them, or give --skip-failed:", error.failures) from None
        log.warning("%s", error)


def _run_key(study: Study, all_data: list[StudyData], inputs: dict[str, str]) -> str:
    """With `inputs`, so that a study which `status` calls out of date is never found unchanged."""
    patients = [
        [study_data.describe(), study_data.notes, sorted(study_data.population.own.given_split.items())]
        for study_data in all_data
    ]
    data: list[Any] = [
        [study_data.training_digests, [source.digest() for source in study_data.sources.values()]]
        for study_data in all_data
    ]
    data += [[study_data.population.targets.tolist(), study_data.links.groups.tolist()] for study_data in all_data]
    return digest(fit_plan.code_version(), study.record(), data, patients, inputs)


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
