"""A finished run, as it is stored."""

import datetime
import json
import math
import uuid
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from slidelake.cluster.trainer import Fits
from slidelake.console import log
from slidelake.store import runs, schemas
from slidelake.store.store import Snapshot, Store
from slidelake.studies import scoring
from slidelake.studies.arm import Arm
from slidelake.studies.plan import code_version
from slidelake.studies.scoring import Scored
from slidelake.studies.study import Study


@dataclass(frozen=True)
class Finished:
    arm: Arm
    fits: dict[str, Fits]
    scored: list[Scored]
    distributions: list[dict[str, Any]]


def store_run(
    store: Store, study: Study, key: str, snapshot: Snapshot, inputs: dict[str, str], finished: list[Finished]
) -> runs.Run:
    record = {
        "study": study.model_dump(mode="json"),
        "code_version": code_version(),
        "snapshot": snapshot,
        "inputs": inputs,
        "main_metric": finished[0].arm.population.own.task.main_metric,
        "patients": sorted({patient for it in finished for patient in it.arm.population.everyone}),
        "fits": [fit for it in finished for fits in it.fits.values() for fit in fits.splits],
        "populations": {it.arm.population.name: _describe(it) for it in finished},
    }
    run = runs.Run(uuid.uuid4().hex, study.name, datetime.datetime.now(datetime.UTC), key, record)
    predictions, metrics = [], []
    for it in finished:
        for scored in it.scored:
            named = _names(run, it.arm, scored)
            predictions += [_batch(named | columns) for columns in scoring.prediction_rows(it.arm, scored)]
        for scored, row in scoring.metric_rows(study, it.arm, it.scored):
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


def _batch(columns: dict[str, Any]) -> pa.Table:
    def array(field: pa.Field) -> pa.Array:
        values = columns.get(field.name)
        if isinstance(values, list | np.ndarray):
            return pa.array(values, field.type)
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
                "margin": it.margin if it.margin is not None and math.isfinite(it.margin) else None,
            }
            for it in finished.scored
            if it.extractor
        },
    }
