"""A finished run, as it is stored."""

import datetime
import json
import math
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from slidelake._util.console import log
from slidelake.data.sql.session import Session
from slidelake.data.store import runs, schemas
from slidelake.data.store.run_record import PopulationRecord, RunRecord, SplitRecord
from slidelake.data.store.store import Snapshot, Store
from slidelake.tasks.task import Task
from slidelake.training.splits import Split
from slidelake.workflows.study import fit_rows, scoring
from slidelake.workflows.study.estimates import metric_rows, scoring_notes
from slidelake.workflows.study.fit_groups import FitGroup
from slidelake.workflows.study.fit_plan import code_version, distributions
from slidelake.workflows.study.scoring import Candidate, Design, Fit, Scored
from slidelake.workflows.study.study_data import StudyData
from slidelake.workflows.study.study_file import Study


@dataclass(frozen=True)
class Finished:
    study_data: StudyData
    fits: dict[str, FitGroup]
    design: Design
    scored: list[Scored]
    notes: list[str]
    distributions: list[dict[str, Any]]


def finish(store: Store, session: Session, study: Study, study_data: StudyData, fits: dict[str, FitGroup]) -> Finished:
    """Score an arm whose fits are all in the lake."""
    population = study_data.population
    external = {split: population.numbers(split) for split in population.external}
    task, refit = population.own.task, study.final == "refit"
    design = Design(task, population.targets, study_data.links.groups, external, refit, study.resamples)
    stored = runs.read_fits(store, [key for own in fits.values() for key in own.stored_keys], ["record", "outputs"])
    scored = scoring.score(design, {name: _candidate(task, own, stored) for name, own in fits.items()})
    notes = list(scoring_notes(design, scored[-1], study.group_by))
    for note in notes:
        log.info("%s: %s.", population.name, note)
    return Finished(study_data, fits, design, scored, notes, distributions(session, study_data, fits))


def _candidate(task: Task, planned: FitGroup, stored: dict[str, fit_rows.Row]) -> Candidate:
    fits = []
    for key, split in planned.splits.items():
        record = json.loads(stored[key]["record"])
        parts = [key, planned.external.key(key)] if planned.external else [key]
        outputs = np.concatenate([fit_rows.outputs_in(stored[part]) for part in parts])
        fits.append(Fit(key, split, record["calibration"], outputs, np.array(record["impartial"]), record["cost"]))
    configuration = planned.configuration
    head_only = configuration.optimiser is None
    return Candidate(configuration.extractor, configuration.model, configuration.adapt(task), head_only, fits)


def store_run(
    store: Store, study: Study, key: str, snapshot: Snapshot, inputs: dict[str, str], finished: list[Finished]
) -> runs.Run:
    record: RunRecord = {
        "study": study.record(),
        "code_version": code_version(),
        "scoring": runs.SCORING,
        "snapshot": snapshot,
        "inputs": inputs,
        "main_metric": finished[0].study_data.population.own.task.main_metric,
        "patients": sorted({patient for it in finished for patient in it.study_data.population.everyone}),
        "fits": [fit for it in finished for fits in it.fits.values() for fit in fits.stored_keys],
        "populations": {it.study_data.population.name: _describe(it) for it in finished},
    }
    run = runs.Run(uuid.uuid4().hex, study.name, datetime.datetime.now(datetime.UTC), key, record)
    predictions, metrics = [], []
    for it in finished:
        for scored in it.scored:
            named = _names(run, it.study_data, scored)
            predictions += [_batch(named | columns) for columns in _prediction_rows(it.study_data, scored)]
        for scored, row in metric_rows(it.design, it.scored, it.study_data.settings):
            defined = {
                name: None if isinstance(value, float) and not math.isfinite(value) else value
                for name, value in row.items()
            }
            metrics.append(_names(run, it.study_data, scored) | defined)
    runs.commit_run(store, run, pa.concat_tables(predictions), store["metrics"].rows(metrics))
    if study.name in runs.scored_studies(store):
        log.warning(
            "The patch scores of %s were an earlier model's. Make them anew: predict --keep-scores.", study.name
        )
        runs.delete_patch_scores(store, study.name, before=run.time)
    return replace(run, record=json.loads(json.dumps(record)))  # as it will be read


def _names(run: runs.Run, study_data: StudyData, scored: Scored) -> dict[str, Any]:
    names = {"run": run.id, "study": run.study, "population": study_data.population.name}
    return names | {"configuration": scored.name, "extractor": scored.extractor, "model": scored.model}


def _prediction_rows(study_data: StudyData, scored: Scored) -> Iterator[dict[str, Any]]:
    """Batches of columns of the `predictions` relation."""
    patients, targets = np.array(study_data.population.patients), study_data.population.targets
    for split, predicted in scored.splits.items():
        cohorts, names = patients[predicted.patients].T
        keys = {"split": split, "seed": predicted.seeds, "fold": predicted.folds, "cohort": cohorts, "patient": names}
        ranked = {"standard_scores": predicted.columns["scores"].tolist()} if predicted.together else {}
        yield keys | ranked | study_data.population.own.task.rows(targets[predicted.patients], predicted.columns)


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


def _describe(finished: Finished) -> PopulationRecord:
    study_data, task = finished.study_data, finished.study_data.population.own.task
    return {
        "task": task.model_dump(mode="json"),
        "patients": study_data.population.patients,
        "rolls": study_data.describe(),
        "notes": study_data.notes,
        "scoring_notes": finished.notes,
        "copies": study_data.links.copies,
        "fingerprints": {
            extractor: [list(found[patient]) for patient in study_data.population.own.targets]
            for extractor, found in study_data.fingerprints.items()
        },
        "splits": [_split_record(member.split) for member in finished.scored[0].members],
        "extractors": {name: vars(source.extractor) for name, source in study_data.sources.items()},
        "distributions": finished.distributions,
        "best": scoring.best_on_validation(finished.scored).name,
        "configurations": {
            it.name: {
                "settings": study_data.settings[it.name],
                "fits": [member.key for member in it.members if member.key],
                "final": [member.key for member in it.final if member.key],
                "calibrations": [member.calibration for member in it.final],
                "bounds": it.bounds,
            }
            for it in finished.scored
            if it.extractor
        },
    }
