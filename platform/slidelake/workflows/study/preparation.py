"""Checking a study, and finding what it lacks, before any work."""

from collections import Counter
from dataclasses import dataclass

from slidelake.data.ingest.slide_table import SlideRow
from slidelake.data.sql.session import Session
from slidelake.data.store.store import Store
from slidelake.errors import InputError, some
from slidelake.tasks.classification import Classification
from slidelake.workflows.embed.embed_slides import plan_work
from slidelake.workflows.embed.request import ExtractorPlan, Request, resolve
from slidelake.workflows.study import fit_plan
from slidelake.workflows.study.packing import count_untrained, unfinished
from slidelake.workflows.study.population import Population, chosen_slides, resolve_population
from slidelake.workflows.study.study_data import StudyData, assemble_study_data, sketch_study_data
from slidelake.workflows.study.study_file import Study


@dataclass(frozen=True)
class Forecast:
    """What running a study would do."""

    slides_to_embed: dict[str, int]
    configurations: list[str]
    fits: int
    finished_fits: int


def forecast(store: Store, study: Study) -> Forecast:
    session = Session(store)
    populations = resolve_populations(session, study)
    slides, wanted = slides_to_embed(store, session, study, populations, skip_failed=False)
    lacking = Counter(name for _, names in plan_work(store, slides, wanted) for name in names)
    all_data = [
        (sketch_study_data if lacking else assemble_study_data)(store, session, study, it) for it in populations
    ]
    for study_data in all_data:
        study_data.announce()
    if lacking:
        return Forecast(dict(lacking), list(all_data[0].configurations), count_fits(study, all_data), 0)
    fits = [it for own in fit_plan.plan_study(session, study, all_data)[1] for it in own.values()]
    total, missing = count_untrained(fits), count_untrained(unfinished(store, fits))
    return Forecast({}, list(all_data[0].configurations), total, total - missing)


def count_fits(study: Study, all_data: list[StudyData]) -> int:
    return sum(
        len(fit_plan.plan_splits(study, study_data.population, study_data.links.groups))
        * len(study_data.configurations)
        for study_data in all_data
    )


def resolve_populations(session: Session, study: Study) -> list[Population]:
    """Those with the same classes keep the first one's order, so that their metrics are of the same positive class."""
    populations: list[Population] = []
    first_with: dict[frozenset[str], Classification] = {}
    for name in study.populations:
        population = resolve_population(session, study, name)
        if isinstance(task := population.own.task, Classification):
            first = first_with.setdefault(frozenset(task.classes), task)
            if first.classes != task.classes:
                population = resolve_population(session, study.model_copy(update={"task": first}), name)
        populations.append(population)
    return populations


def slides_to_embed(
    store: Store, session: Session, study: Study, populations: list[Population], *, skip_failed: bool
) -> tuple[list[SlideRow], list[ExtractorPlan]]:
    known, wanted = store.extractors(), []
    for name in study.extractor_names:
        if request := study.extractors.get(name):
            wanted.append(resolve(request.model_copy(update={"name": name}), store))
        elif name not in known or not known[name].imported:
            try:
                wanted.append(resolve(Request(encoder=name, name=name), store))
            except InputError as error:
                raise InputError(f"{study.name}: {error} The lake's extractors: {some(known, 30) or 'none'}.") from None
    listed = (slide for it in populations for slide in chosen_slides(session, it))
    chosen = {(it["cohort"], it["slide"]) for it in listed if it["chosen"]}
    if skip_failed:
        failed = session.sql("SELECT cohort, slide, extractor FROM failures").fetchall()
        chosen -= {(cohort, slide) for cohort, slide, name in failed if name in study.extractor_names}
    slides = [it for it in store["slides"].read().to_pylist() if (it["cohort"], it["slide"]) in chosen]
    return slides if wanted else [], wanted
