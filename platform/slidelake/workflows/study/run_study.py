"""Running a study: embed what it lacks, train what is missing, score, and store."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from slidelake._util.console import log
from slidelake._util.settings import digest
from slidelake.data.ingest.slide_table import SlideRow
from slidelake.data.sql.session import Session
from slidelake.data.sql.status import study_inputs
from slidelake.data.store import runs
from slidelake.data.store.store import Snapshot, Store
from slidelake.errors import InputError, PartlyFailedError, counted, some
from slidelake.runtime.connection import Resources, connect
from slidelake.workflows.embed.embed_slides import Limits, embed, plan_work
from slidelake.workflows.embed.request import ExtractorPlan, Request, resolve
from slidelake.workflows.study import fit_plan
from slidelake.workflows.study.packing import count_untrained, is_brief, unfinished
from slidelake.workflows.study.population import Population, resolve_populations
from slidelake.workflows.study.stored_run import score_population, store_run
from slidelake.workflows.study.study_data import StudyData, assemble_study_data, sketch_study_data
from slidelake.workflows.study.study_file import Study


def run_study(
    store: Store, study: Study, resources: Resources, *, skip_failed: bool, data_parallel: bool = False
) -> runs.Run:
    """Run a study, and return its stored run. If nothing has changed since the last run, return that one."""
    with ExitStack() as cluster:  # one Ray serves embedding and training, and starts only if either has work

        def start_ray() -> None:
            cluster.enter_context(connect(resources))

        _embed_missing(store, study, resources, start_ray, skip_failed=skip_failed)
        snapshot = store.snapshot()
        frozen = Store(store.root, snapshot)
        session = Session(frozen)
        populations = resolve_populations(session, study)
        all_data = [assemble_study_data(frozen, session, study, population) for population in populations]
        for study_data in all_data:
            study_data.announce()
        inputs = study_inputs(session, study.record())
        key = _run_key(study, all_data, inputs)
        earlier = runs.read_runs(store, study.name)
        if earlier and earlier[-1].key == key:
            log.info("Nothing has changed since this study finished.")
            return earlier[-1]
        plans = [fit_plan.plan_fits(session, study, study_data) for study_data in all_data]
        groups = [group for plan in plans for group in plan.values()]
        with _keeping(store, snapshot):
            if missing := unfinished(store, groups):
                from slidelake.workflows.study.train_job import train_on_cluster

                if untrained := count_untrained(missing):
                    log.info("Training %s of %s.", f"{untrained:,}", counted(count_untrained(groups), "fit"))
                if is_brief(missing):
                    resources = replace(resources, ray=False, address=None, gpus=0, autoscale=False)
                else:
                    start_ray()
                train_on_cluster(store, groups, resources, data_parallel=data_parallel)
            cluster.close()
            log.info("Scoring %s.", counted(count_untrained(groups), "fit"))
            scored = [score_population(store, session, study, *pair) for pair in zip(all_data, plans, strict=True)]
            store.keep(snapshot)  # again: another run of the same snapshot may have failed, and released it
            return store_run(store, study, key, snapshot, inputs, scored)


def _embed_missing(
    store: Store, study: Study, resources: Resources, start_ray: Callable[[], None], *, skip_failed: bool
) -> None:
    session = Session(store)
    populations = resolve_populations(session, study)
    slides, extractors = _slides_to_embed(store, session, study, populations, skip_failed=skip_failed)
    if plan_work(store, slides, extractors):
        # A wrong setting or an impossible split must show before hours of embedding.
        fits = _count_fits(study, [sketch_study_data(store, session, study, population) for population in populations])
        log.info("Embedding the slides that are missing for %s.", counted(fits, "fit"))
        start_ray()
    try:
        embed(store, slides, extractors, resources, Limits())
    except PartlyFailedError as error:
        if not skip_failed:
            summary = f"{counted(len(error.failures), 'slide')} failed, so nothing was trained."
            raise PartlyFailedError(f"{summary} Mend or exclude them, or give --skip-failed:", error.failures) from None
        log.warning("%s", error)


def _run_key(study: Study, all_data: list[StudyData], inputs: dict[str, str]) -> str:
    """Digest all that decides the results. `inputs` is included, so that `run` and `status` agree on what changed."""
    patients = [
        [data.describe(), data.notes, sorted(data.population.training.given_split.items())] for data in all_data
    ]
    bags = [[data.training_digests, [source.digest for source in data.sources.values()]] for data in all_data]
    targets = [[data.population.targets.tolist(), data.links.groups.tolist()] for data in all_data]
    return digest(fit_plan.code_version(), study.record(), [*bags, *targets], patients, inputs)


@contextmanager
def _keeping(store: Store, snapshot: Snapshot) -> Iterator[None]:
    """Protect the snapshot from compaction during training, and release it if no run comes of it."""
    store.keep(snapshot)
    try:
        yield
    except BaseException:
        with suppress(OSError):  # the first failure is the one to tell
            store.release([snapshot], but=[run.record["snapshot"] for run in runs.read_runs(store)])
        raise


@dataclass(frozen=True)
class Forecast:
    """What running a study would do."""

    slides_to_embed: dict[str, int]
    configurations: list[str]
    fits: int
    finished_fits: int


def forecast(store: Store, study: Study) -> Forecast:
    """Check a study and count its work, without doing any."""
    session = Session(store)
    populations = resolve_populations(session, study)
    slides, extractors = _slides_to_embed(store, session, study, populations, skip_failed=False)
    lacking = Counter(name for _, names in plan_work(store, slides, extractors) for name in names)
    prepare = sketch_study_data if lacking else assemble_study_data
    all_data = [prepare(store, session, study, population) for population in populations]
    for study_data in all_data:
        study_data.announce()
    configurations = list(all_data[0].configurations)
    if lacking:
        return Forecast(dict(lacking), configurations, _count_fits(study, all_data), 0)
    groups = [group for data in all_data for group in fit_plan.plan_fits(session, study, data).values()]
    total = count_untrained(groups)
    return Forecast({}, configurations, total, total - count_untrained(unfinished(store, groups)))


def _count_fits(study: Study, all_data: list[StudyData]) -> int:
    return sum(len(fit_plan.plan_splits(study, data)) * len(data.configurations) for data in all_data)


def _slides_to_embed(
    store: Store, session: Session, study: Study, populations: list[Population], *, skip_failed: bool
) -> tuple[list[SlideRow], list[ExtractorPlan]]:
    known = store.extractors()
    extractors = []
    for name in study.extractor_names:
        if request := study.extractors.get(name):
            extractors.append(resolve(request.model_copy(update={"name": name}), store))
        elif name not in known or not known[name].imported:
            try:
                extractors.append(resolve(Request(encoder=name, name=name), store))
            except InputError as error:
                raise InputError(f"{study.name}: {error} The lake's extractors: {some(known, 30) or 'none'}.") from None
    listed = (slide for population in populations for slide in population.list_slides(session))
    chosen = {(slide["cohort"], slide["slide"]) for slide in listed if slide["chosen"]}
    if skip_failed:
        failed = session.sql("SELECT cohort, slide, extractor FROM failures").fetchall()
        chosen -= {(cohort, slide) for cohort, slide, name in failed if name in study.extractor_names}
    slides = [row for row in store["slides"].read().to_pylist() if (row["cohort"], row["slide"]) in chosen]
    return slides if extractors else [], extractors
