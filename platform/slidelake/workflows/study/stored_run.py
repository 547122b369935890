"""Scoring a study's stored fits, and storing the results as a run."""

import datetime
import io
import json
import math
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from slidelake._util.console import log
from slidelake.data.sql.session import Session
from slidelake.data.store import runs, schemas
from slidelake.data.store.run_record import PopulationRecord, RunRecord, SplitRecord
from slidelake.data.store.store import Snapshot, Store
from slidelake.training.splits import Split
from slidelake.workflows.study import scoring
from slidelake.workflows.study.estimates import metric_rows, scoring_notes
from slidelake.workflows.study.fit_groups import FitGroup
from slidelake.workflows.study.fit_plan import code_version, distributions
from slidelake.workflows.study.population import Population
from slidelake.workflows.study.scoring import Design, Fit, ScoredConfiguration
from slidelake.workflows.study.study_data import StudyData
from slidelake.workflows.study.study_file import Study


@dataclass(frozen=True)
class ScoredPopulation:
    """One population's results, ready to be stored."""

    study_data: StudyData
    fit_keys: list[str]
    design: Design
    configurations: list[ScoredConfiguration]
    notes: list[str]
    distributions: list[dict[str, Any]]


def score_population(
    store: Store, session: Session, study: Study, study_data: StudyData, fits: dict[str, FitGroup]
) -> ScoredPopulation:
    """Score a population whose fits are all in the lake."""
    population = study_data.population
    task = population.training.task
    external = {split: population.positions(split) for split in population.external}
    refit = study.final == "refit"
    design = Design(task, population.targets, study_data.links.groups, external, refit, study.resamples)
    keys = [key for group in fits.values() for fit in group.splits for key in group.output_keys(fit)]
    stored = runs.read_fits(store, keys, ["record", "outputs"])
    trained = {name: list(_read_fits(group, stored)) for name, group in fits.items()}
    scored = scoring.score(design, study_data.configurations, trained)
    notes = list(scoring_notes(design, scored[-1], study.group_by))
    for note in notes:
        log.info("%s: %s.", population.name, note)
    return ScoredPopulation(study_data, keys, design, scored, notes, distributions(session, population, fits))


def _read_fits(group: FitGroup, stored: dict[str, dict[str, Any]]) -> Iterator[Fit]:
    for key, split in group.splits.items():
        record = json.loads(stored[key]["record"])
        outputs = np.concatenate([np.load(io.BytesIO(stored[row]["outputs"])) for row in group.output_keys(key)])
        yield Fit(key, split, record["calibration"], outputs, np.array(record["impartial"]), record["cost"])


def store_run(
    store: Store, study: Study, key: str, snapshot: Snapshot, inputs: dict[str, str], results: list[ScoredPopulation]
) -> runs.Run:
    """Commit the run's record, predictions and metrics, and drop the patch scores of the study's earlier model."""
    record: RunRecord = {
        "study": study.record(),
        "code_version": code_version(),
        "scoring": runs.SCORING,
        "snapshot": snapshot,
        "inputs": inputs,
        "main_metric": results[0].design.task.main_metric,
        "patients": sorted({patient for result in results for patient in result.study_data.population.everyone}),
        "fits": [fit for result in results for fit in result.fit_keys],
        "populations": {result.study_data.population.name: _population_record(result) for result in results},
    }
    record = json.loads(json.dumps(record))  # as it will be read
    run = runs.Run(uuid.uuid4().hex, study.name, datetime.datetime.now(datetime.UTC), key, record)
    predictions = []
    metrics = []
    for result in results:
        population = result.study_data.population
        for scored in result.configurations:
            names = _names(run, population, scored)
            predictions += [_batch(names | columns) for columns in _prediction_columns(population, scored)]
        for scored, row in metric_rows(result.design, result.configurations, result.study_data.settings):
            undefined = [name for name, value in row.items() if isinstance(value, float) and not math.isfinite(value)]
            metrics.append(_names(run, population, scored) | row | dict.fromkeys(undefined))
    runs.commit_run(store, run, pa.concat_tables(predictions), store["metrics"].rows(metrics))
    if study.name in runs.scored_studies(store):
        log.warning("The patch scores of %s were an earlier model's. Run `predict --keep-scores` again.", study.name)
        runs.delete_patch_scores(store, study.name, before=run.time)
    return run


def _names(run: runs.Run, population: Population, scored: ScoredConfiguration) -> dict[str, Any]:
    names = {"run": run.id, "study": run.study, "population": population.name}
    return names | {"configuration": scored.name, "extractor": scored.extractor, "model": scored.model}


def _prediction_columns(population: Population, scored: ScoredConfiguration) -> Iterator[dict[str, Any]]:
    """Yield the columns of the `predictions` relation for each test or external set."""
    patients = np.array(population.patients)
    for split, predicted in scored.splits.items():
        cohorts, names = patients[predicted.patients].T
        keys = {"split": split, "seed": predicted.seeds, "fold": predicted.folds, "cohort": cohorts, "patient": names}
        ranked = {"standard_scores": predicted.columns["scores"].tolist()} if predicted.together else {}
        yield keys | ranked | population.training.task.rows(population.targets[predicted.patients], predicted.columns)


def _batch(columns: dict[str, Any]) -> pa.Table:
    def array(field: pa.Field) -> pa.Array:
        values = columns.get(field.name)
        if isinstance(values, list | np.ndarray):
            return pa.array(values, field.type, from_pandas=True)  # NaN becomes NULL
        return pa.repeat(pa.scalar(values, field.type), len(columns["patient"]))

    return pa.table(list(map(array, schemas.PREDICTIONS)), schema=schemas.PREDICTIONS)


def _split_record(split: Split) -> SplitRecord:
    return {
        "seed": split.seed,
        "fold": split.fold,
        "train": split.train.tolist(),
        "validation": split.validation.tolist(),
        "test": split.test.tolist(),
    }


def _population_record(result: ScoredPopulation) -> PopulationRecord:
    study_data = result.study_data
    training = study_data.population.training
    return {
        "task": training.task.model_dump(mode="json"),
        "patients": study_data.population.patients,
        "rolls": study_data.describe(),
        "notes": study_data.notes,
        "scoring_notes": result.notes,
        "copies": study_data.links.copies,
        "fingerprints": {
            extractor: [list(found[patient]) for patient in training.targets]
            for extractor, found in study_data.links.fingerprints.items()
        },
        "splits": [_split_record(fit.split) for fit in result.configurations[0].fits],
        "extractors": {name: vars(source.extractor) for name, source in study_data.sources.items()},
        "distributions": result.distributions,
        "best": scoring.best_on_validation(result.configurations).name,
        "configurations": {
            scored.name: {
                "settings": study_data.settings[scored.name],
                "fits": [fit.key for fit in scored.fits],
                "final": [fit.key for fit in scored.final],
                "calibrations": [fit.calibration for fit in scored.final],
                "bounds": scored.bounds,
            }
            for scored in result.configurations
            if scored.extractor
        },
    }
