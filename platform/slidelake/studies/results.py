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

from slidelake.cluster import fit_rows
from slidelake.cluster.trainer import Fits
from slidelake.console import log
from slidelake.sql.session import Session
from slidelake.store import runs, schemas
from slidelake.store.store import Snapshot, Store
from slidelake.studies import scoring
from slidelake.studies.arm import Arm
from slidelake.studies.estimates import metric_rows, scoring_notes
from slidelake.studies.plan import code_version, distributions
from slidelake.studies.scoring import Candidate, Design, Fit, Scored
from slidelake.studies.study import Study
from slidelake.tasks.base import Task


@dataclass(frozen=True)
class Finished:
    arm: Arm
    fits: dict[str, Fits]
    design: Design
    scored: list[Scored]
    notes: list[str]
    distributions: list[dict[str, Any]]


def finish(store: Store, session: Session, study: Study, arm: Arm, fits: dict[str, Fits]) -> Finished:
    """Score an arm whose fits are all in the lake."""
    population = arm.population
    external = {split: population.numbers(split) for split in population.external}
    task, refit = population.own.task, study.final == "refit"
    design = Design(task, population.targets, arm.links.groups, external, refit, study.resamples)
    stored = runs.read_fits(store, [key for own in fits.values() for key in own.stored_keys], ["record", "outputs"])
    scored = scoring.score(design, {name: _candidate(task, own, stored) for name, own in fits.items()})
    notes = list(scoring_notes(design, scored[-1], study.group_by))
    for note in notes:
        log.info("%s: %s.", population.name, note)
    return Finished(arm, fits, design, scored, notes, distributions(session, arm, fits))


def _candidate(task: Task, planned: Fits, stored: dict[str, fit_rows.Row]) -> Candidate:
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
    record = {
        "study": study.model_dump(mode="json"),
        "code_version": code_version(),
        "scoring": runs.SCORING,
        "snapshot": snapshot,
        "inputs": inputs,
        "main_metric": finished[0].arm.population.own.task.main_metric,
        "patients": sorted({patient for it in finished for patient in it.arm.population.everyone}),
        "fits": [fit for it in finished for fits in it.fits.values() for fit in fits.stored_keys],
        "populations": {it.arm.population.name: _describe(it) for it in finished},
    }
    run = runs.Run(uuid.uuid4().hex, study.name, datetime.datetime.now(datetime.UTC), key, record)
    predictions, metrics = [], []
    for it in finished:
        for scored in it.scored:
            named = _names(run, it.arm, scored)
            predictions += [_batch(named | columns) for columns in _prediction_rows(it.arm, scored)]
        for scored, row in metric_rows(it.design, it.scored, it.arm.settings):
            defined = {
                name: None if isinstance(value, float) and not math.isfinite(value) else value
                for name, value in row.items()
            }
            metrics.append(_names(run, it.arm, scored) | defined)
    runs.commit_run(store, run, pa.concat_tables(predictions), store["metrics"].rows(metrics))
    if study.name in runs.scored_studies(store):
        log.warning(
            "The patch scores of %s were an earlier model's. Make them anew: predict --keep-scores.", study.name
        )
        runs.delete_patch_scores(store, study.name, before=run.time)
    return replace(run, record=json.loads(json.dumps(record)))  # as it will be read


def _names(run: runs.Run, arm: Arm, scored: Scored) -> dict[str, Any]:
    names = {"run": run.id, "study": run.study, "population": arm.population.name}
    return names | {"configuration": scored.name, "extractor": scored.extractor, "model": scored.model}


def _prediction_rows(arm: Arm, scored: Scored) -> Iterator[dict[str, Any]]:
    """Batches of columns of the `predictions` relation."""
    patients, targets = np.array(arm.population.patients), arm.population.targets
    for split, predicted in scored.splits.items():
        cohorts, names = patients[predicted.patients].T
        keys = {"split": split, "seed": predicted.seeds, "fold": predicted.folds, "cohort": cohorts, "patient": names}
        ranked = {"standard_scores": predicted.columns["scores"].tolist()} if predicted.together else {}
        yield keys | ranked | arm.population.own.task.rows(targets[predicted.patients], predicted.columns)


def _batch(columns: dict[str, Any]) -> pa.Table:
    def array(field: pa.Field) -> pa.Array:
        values = columns.get(field.name)
        if isinstance(values, list | np.ndarray):
            return pa.array(values, field.type, from_pandas=True)  # NaN becomes NULL
        return pa.repeat(pa.scalar(values, field.type), len(columns["patient"]))

    return pa.table(list(map(array, schemas.PREDICTIONS)), schema=schemas.PREDICTIONS)


def _describe(finished: Finished) -> dict[str, Any]:
    arm, task = finished.arm, finished.arm.population.own.task
    splits = [member.split for member in finished.scored[0].members]
    return {
        "task": task.model_dump(mode="json"),
        "patients": arm.population.patients,
        "rolls": arm.describe(),
        "notes": arm.notes,
        "scoring_notes": finished.notes,
        "copies": arm.links.copies,
        "fingerprints": {
            extractor: [list(found[patient]) for patient in arm.population.own.targets]
            for extractor, found in arm.fingerprints.items()
        },
        "splits": [
            {"seed": it.seed, "fold": it.fold}
            | {part: getattr(it, part).tolist() for part in ("train", "validation", "test")}
            for it in splits
        ],
        "extractors": {name: vars(source.extractor) for name, source in arm.sources.items()},
        "distributions": finished.distributions,
        "best": scoring.best_on_validation(finished.scored).name,
        "configurations": {
            it.name: {
                "settings": arm.settings[it.name],
                "fits": [member.key for member in it.members],
                "final": [member.key for member in it.final],
                "calibrations": [member.calibration for member in it.final],
                "bounds": it.bounds,
            }
            for it in finished.scored
            if it.extractor
        },
    }
