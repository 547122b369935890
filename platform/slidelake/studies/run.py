"""Running a study: embed what it lacks, train what is missing, score, and store."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

from slidelake.cluster.packing import unfinished
from slidelake.cluster.session import Resources, connect
from slidelake.cluster.trainer import Fits, Source
from slidelake.console import log
from slidelake.errors import InputError, PartlyFailedError, some
from slidelake.extraction.embed import Limits, embed, plan_work
from slidelake.extraction.request import Request, Wanted, resolve
from slidelake.ingest.catalogue import SlideRow
from slidelake.settings import digest
from slidelake.sql.session import Session
from slidelake.store import runs
from slidelake.store.store import Snapshot, Store
from slidelake.studies import plan
from slidelake.studies.population import Population, call_population, chosen_slides
from slidelake.studies.results import Finished, describe_rolls, store_run
from slidelake.studies.scoring import score_arm
from slidelake.studies.study import Study


@dataclass(frozen=True)
class Forecast:
    """What running a study would do."""

    slides_to_embed: dict[str, int]
    configurations: list[str]
    fits: int
    finished_fits: int


def run_study(
    store: Store, study: Study, resources: Resources, *, skip_failed: bool, data_parallel: bool = False
) -> runs.Run:
    session = Session(store)
    populations = _call(session, study)
    slides, wanted = _to_embed(store, session, study, populations, skip_failed=skip_failed)
    with ExitStack() as cluster:
        if plan_work(store, slides, wanted):
            cluster.enter_context(connect(resources))  # one Ray serves embedding and training
        try:
            embed(store, slides, wanted, resources, Limits())
        except PartlyFailedError as error:
            if not skip_failed:
                raise PartlyFailedError(
                    f"{len(error.failures):,} slides failed, so nothing was trained. Mend or exclude them, "
                    "or give --skip-failed:",
                    error.failures,
                ) from None
            log.warning("%s", error)
        snapshot = store.snapshot()
        frozen = Store(store.root, snapshot)
        session = Session(frozen)
        arms = [plan.plan_arm(frozen, session, study, population) for population in _call(session, study)]
        for arm in arms:
            _announce(arm)
        rolls = [[describe_rolls(arm), arm.notes, sorted(arm.population.own.given_split.items())] for arm in arms]
        key = digest(plan.code_version(), study.model_dump(mode="json"), [arm.data_digests for arm in arms], rolls)
        earlier = runs.read_runs(store, study.name)
        if earlier and earlier[-1].key == key:
            log.info("Nothing has changed since this study finished.")
            return earlier[-1]
        store.keep(snapshot)
        try:
            return _train_and_score(store, session, study, arms, key, snapshot, resources, cluster, data_parallel)
        except BaseException:
            store.release([snapshot], but=[run.record["snapshot"] for run in runs.read_runs(store)])
            raise


def _train_and_score(
    store: Store,
    session: Session,
    study: Study,
    arms: list[plan.Arm],
    key: str,
    snapshot: Snapshot,
    resources: Resources,
    cluster: ExitStack,
    data_parallel: bool,
) -> runs.Run:
    sources, fits = _plan_fits(session, study, arms)
    wanted = [it for own in fits for it in own.values()]
    if missing := sum(len(it.splits) for it in unfinished(store, wanted)):
        from slidelake.cluster.training import train_on_cluster

        log.info("Training %s of %s fits.", f"{missing:,}", f"{sum(len(it.splits) for it in wanted):,}")
        cluster.enter_context(connect(resources))
        train_on_cluster(store, sources, wanted, resources, data_parallel=data_parallel)
    cluster.close()
    finished = []
    for arm, own in zip(arms, fits, strict=True):
        stored = runs.read_fits(store, [key for it in own.values() for key in it.splits], ["record", "outputs"])
        finished.append(Finished(arm, own, score_arm(study, arm, own, stored), plan.distributions(session, arm, own)))
    return store_run(store, study, key, snapshot, finished)


def forecast(store: Store, study: Study) -> Forecast:
    """Check a study, and change nothing."""
    session = Session(store)
    populations = _call(session, study)
    slides, wanted = _to_embed(store, session, study, populations, skip_failed=False)
    lacking = Counter(name for _, names in plan_work(store, slides, wanted) for name in names)
    names = list(study.configurations(populations[0].own.task))
    if lacking:  # who has vectors is not known yet, so count on everyone who has slides
        splits = 0
        for it in populations:
            plan.leave_out_unchosen(it, chosen_slides(session, study, it.patients).to_pylist())
            arm = plan.Arm(it, {}, {}, [], plan.link_patients(store, study, it, [[] for _ in it.patients]))
            _announce(arm)
            splits += len(plan.plan_splits(study, it, arm.groups))
        return Forecast(dict(lacking), names, splits * len(names), 0)
    arms = [plan.plan_arm(store, session, study, population) for population in populations]
    for arm in arms:
        _announce(arm)
    fits = [it for own in _plan_fits(session, study, arms)[1] for it in own.values()]
    total = sum(len(it.splits) for it in fits)
    return Forecast({}, names, total, total - sum(len(it.splits) for it in unfinished(store, fits)))


def _call(session: Session, study: Study) -> list[Population]:
    populations = [call_population(session, study, name) for name in study.populations]
    study.configurations(populations[0].own.task)  # a wrong setting must show before hours of embedding
    return populations


def _plan_fits(session: Session, study: Study, arms: list[plan.Arm]) -> tuple[list[Source], list[dict[str, Fits]]]:
    sources: list[Source] = []
    fits = []
    for arm in arms:
        fits.append(plan.plan_fits(arm, plan.plan_splits(study, arm.population, arm.groups), len(sources), session))
        sources += arm.sources.values()
    return sources, fits


def _to_embed(
    store: Store, session: Session, study: Study, populations: list[Population], *, skip_failed: bool
) -> tuple[list[SlideRow], list[Wanted]]:
    known, wanted = store.extractors(), []
    for name in study.extractor_names:
        if request := study.extractors.get(name):
            wanted.append(resolve(request.model_copy(update={"name": name}), store))
        elif name not in known or not known[name].imported:
            try:
                wanted.append(resolve(Request(encoder=name, name=name), store))
            except InputError as error:
                raise InputError(f"{study.name}: {error} The lake's extractors: {some(known, 30) or 'none'}.") from None
    listed = chosen_slides(session, study, [patient for it in populations for patient in it.patients]).to_pylist()
    chosen = {(it["cohort"], it["slide"]) for it in listed if it["chosen"]}
    if skip_failed:
        failed = session.sql("SELECT cohort, slide, extractor FROM failures").fetchall()
        chosen -= {(cohort, slide) for cohort, slide, name in failed if name in study.extractor_names}
    slides = [it for it in store["slides"].read().to_pylist() if (it["cohort"], it["slide"]) in chosen]
    return slides if wanted else [], wanted


def _announce(arm: plan.Arm) -> None:
    for split, roll in describe_rolls(arm).items():
        name = arm.population.name if split == "test" else f"{split} (external)"
        log.info("%s: %s patients; %s.", name, f"{roll['patients']:,}", roll["targets"])
        for why, patients in roll["left_out"].items():
            log.info("  Left out, %s: %s (%s).", why, f"{len(patients):,}", some((it for _, it in patients), 2))
    for note in arm.notes:
        log.info("  %s.", note)
