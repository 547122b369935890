"""From fits' outputs to predictions, metrics and intervals."""

import io
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from slidelake.cluster.trainer import Fits
from slidelake.evaluation import weighted
from slidelake.studies.arm import Arm
from slidelake.studies.study import Study
from slidelake.tasks.base import Calibration, Columns, Task, ensemble
from slidelake.training.configuration import without_upsampling
from slidelake.training.splits import Split

TRIVIAL, SELECTED = "trivial", "selected"
COVERAGE = 0.9


@dataclass(frozen=True)
class Member:
    """A fit, with its predictions for every patient."""

    key: str | None
    split: Split
    calibration: Calibration
    columns: Columns
    validation: float
    """The main metric on its inner validation patients."""
    cost: dict[str, float]


@dataclass(frozen=True)
class Predicted:
    """Each patient at most once: one seed's out-of-fold predictions, or an external set's by the final model."""

    seed: int | None
    patients: np.ndarray
    folds: np.ndarray | None
    columns: Columns


@dataclass
class Scored:
    name: str
    extractor: str | None
    model: str
    members: list[Member]
    final: list[Member]
    """Those whose ensemble is the configuration's model."""
    margin: float | None
    """For regression, half the width of its prediction interval."""
    splits: dict[str, list[Predicted]]

    @property
    def validation(self) -> float:
        return _nan_mean([member.validation for member in self.members])


def score_arm(
    study: Study, arm: Arm, fits: Mapping[str, Fits], stored: Mapping[str, Mapping[str, Any]]
) -> list[Scored]:
    task, targets, members = arm.population.own.task, arm.population.targets, {}
    for name, planned in fits.items():
        members[name] = [
            _member(key, split, planned.configuration.adapt(task), targets, *_unpack(stored[key]))
            for key, split in planned.splits.items()
        ]
    scored = [
        _scored(study, arm, name, it.extractor, it.model, members[name]) for name, it in arm.configurations.items()
    ]
    if len(rivals := [it.members for it in scored if it.model != "linear"]) > 1:
        # Chosen fold by fold: one choice over all folds would have seen each test patient in some validation split.
        chosen = [max(fold, key=lambda it: _merit(it.validation)) for fold in zip(*rivals, strict=True)]
        scored.append(_scored(study, arm, SELECTED, None, SELECTED, chosen))
    constant = [
        _constant(it.split, task.model_copy(update={"loss": task.linear_loss}), targets) for it in scored[0].members
    ]
    return [*scored, _scored(study, arm, TRIVIAL, None, TRIVIAL, constant)]


def best_on_validation(scored: list[Scored]) -> Scored:
    return max((it for it in scored if it.extractor), key=lambda it: _merit(it.validation))


def take(columns: Columns, patients: np.ndarray) -> Columns:
    return {name: values[patients] for name, values in columns.items()}


def _unpack(row: Mapping[str, Any]) -> tuple[Calibration, np.ndarray, dict[str, float]]:
    record = json.loads(row["record"])
    return record["calibration"], np.load(io.BytesIO(row["outputs"])), record["cost"]


def _member(
    key: str | None,
    split: Split,
    task: Task,
    targets: np.ndarray,
    calibration: Calibration,
    outputs: np.ndarray,
    cost: dict[str, float],
) -> Member:
    columns, own = task.decode(outputs, calibration), split.validation
    found = task.metrics(np.ones((1, len(own))), targets[own], take(columns, own))
    return Member(key, split, calibration, columns, float(found[task.main_metric][0]), cost)


def _constant(split: Split, task: Task, targets: np.ndarray) -> Member:
    calibration = task.calibrate(targets[split.known])
    outputs = np.tile(task.constant(task.encode(targets, calibration)[split.known]), (len(targets), 1))
    calibration = task.finish(calibration, targets, outputs, train=split.known, validation=split.validation)
    return _member(None, split, task, targets, calibration, outputs, {})


def _margin(members: list[Member], targets: np.ndarray, *, part: str) -> float:
    """Split conformal: the residual that a new patient stays within with probability COVERAGE."""
    own = [(member, getattr(member.split, part)) for member in members]
    residuals = np.concatenate([np.abs(member.columns["prediction"][at] - targets[at, 0]) for member, at in own])
    count = len(np.unique(np.concatenate([at for _, at in own])))
    level = math.ceil((count + 1) * COVERAGE) / count
    return float(np.quantile(residuals, level, method="inverted_cdf")) if level <= 1 else math.inf


def _scored(study: Study, arm: Arm, name: str, extractor: str | None, model: str, members: list[Member]) -> Scored:
    targets, continuous = arm.population.targets, "cut_range" in members[0].columns
    tested = [member for member in members if member.split.fold is not None]
    final = [member for member in members if (member.split.fold is None) == (study.final == "refit")]
    margin = _margin(tested or final, targets, part="test" if tested else "validation") if continuous else None
    splits: dict[str, list[Predicted]] = {}
    for seed in study.seeds if tested else ():
        own, parts = [member for member in tested if member.split.seed == seed], []
        for member in own:
            parts.append(take(member.columns, member.split.test))
            if continuous:  # from the other folds, so that its coverage is measured on held-out patients
                others = [other for other in own if other is not member]
                own_margin = _margin(others or [member], targets, part="test" if others else "validation")
                parts[-1]["margin"] = np.full(len(member.split.test), own_margin)
        patients = np.concatenate([member.split.test for member in own])
        folds = np.concatenate([np.full(len(member.split.test), member.split.fold) for member in own])
        columns = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        splits.setdefault("test", []).append(Predicted(seed, patients, folds, columns))
    for split in arm.population.external:
        patients = arm.population.numbers(split)
        columns = ensemble([take(member.columns, patients) for member in final])
        splits[split] = [
            Predicted(
                None, patients, None, columns | ({"margin": np.full(len(patients), margin)} if continuous else {})
            )
        ]
    return Scored(name, extractor, model, members, final, margin, splits)


def prediction_rows(arm: Arm, scored: Scored) -> Iterator[dict[str, Any]]:
    """Batches of columns of the `predictions` relation."""
    patients, targets = np.array(arm.population.patients), arm.population.targets
    for split, parts in scored.splits.items():
        for it in parts:
            keys = {"split": split, "seed": it.seed, "fold": it.folds}
            keys |= {"cohort": patients[it.patients, 0], "patient": patients[it.patients, 1]}
            yield keys | arm.population.own.task.rows(targets[it.patients], it.columns)


def metric_rows(study: Study, arm: Arm, scored: list[Scored]) -> Iterator[tuple[Scored, dict[str, Any]]]:
    task, targets = arm.population.own.task, arm.population.targets
    for it in scored:
        yield it, {"split": "validation", "metric": task.main_metric, "scope": "mean", "value": it.validation}
        for cost in it.members[0].cost:
            mean = float(np.mean([member.cost[cost] for member in it.members]))
            yield it, {"split": "training", "metric": cost, "scope": "mean", "value": mean}
    for split in scored[0].splits:
        numbers = arm.population.numbers(split)
        # Row 0 is the patients as they are; the same resamples serve every configuration, so differences are paired.
        weights = np.zeros((1 + study.resamples, len(targets)))
        weights[:, numbers] = np.vstack([np.ones(len(numbers)), weighted.resamples(len(numbers), study.resamples)])
        pooled = {it.name: _pooled(task, targets, weights, it.splits[split]) for it in scored}
        for it in scored:
            for metric, values in pooled[it.name].items():
                yield it, {"split": split, "metric": metric, "scope": "pooled", **_estimate(metric, values)}
            yield from ((it, {"split": split, **row}) for row in _by_fit(task, targets, it, split))
            for rival in _rivals(arm, scored, it):
                for metric, values in pooled[it.name].items():
                    estimate = _estimate(metric, values - pooled[rival][metric])
                    yield it, {"split": split, "metric": metric, "scope": "difference", "versus": rival, **estimate}


def _rivals(arm: Arm, scored: list[Scored], own: Scored) -> list[str]:
    """Its extractor's linear model, the same without upsampling, and the best configuration."""
    linear = [it for it in scored if it.model == "linear" and own.extractor in (None, it.extractor)]
    plain = without_upsampling(arm.settings.get(own.name, {}), arm.settings)
    names = [best_on_validation(linear).name, plain, best_on_validation(scored).name]
    return [name for name in dict.fromkeys(names) if name and name != own.name]


def _pooled(task: Task, targets: np.ndarray, weights: np.ndarray, parts: list[Predicted]) -> dict[str, np.ndarray]:
    """The mean over seeds."""
    found = [task.metrics(weights.take(it.patients, axis=1), targets[it.patients], it.columns) for it in parts]
    return {metric: np.mean([it[metric] for it in found], axis=0) for metric in found[0]}


def _estimate(metric: str, values: np.ndarray) -> dict[str, float]:
    low, high = (np.nan, np.nan) if metric.endswith("_p") or np.isnan(values[0]) else weighted.interval(values[1:])
    return {"value": float(values[0]), "low": low, "high": high}


def _by_fit(task: Task, targets: np.ndarray, scored: Scored, split: str) -> Iterator[dict[str, Any]]:
    each: dict[str, list[float]] = {}
    for member in [it for it in scored.members if it.split.fold is not None] if split == "test" else scored.final:
        own = member.split.test if split == "test" else scored.splits[split][0].patients
        for metric, values in task.metrics(np.ones((1, len(own))), targets[own], take(member.columns, own)).items():
            each.setdefault(metric, []).append(value := float(values[0]))
            yield {
                "metric": metric,
                "scope": "fit",
                "seed": member.split.seed,
                "fold": member.split.fold,
                "value": value,
            }
    for metric, listed in each.items():  # undefined if any fold's is: the others alone would flatter or mislead
        yield {"metric": metric, "scope": "median", "value": float(np.median(listed))}
        yield {"metric": metric, "scope": "mean", "value": float(np.mean(listed))}


def _nan_mean(values: list[float]) -> float:
    with warnings.catch_warnings(action="ignore"):
        return float(np.nanmean(values))


def _merit(validation: float) -> float:
    """Rounded, so that a tie goes to the grid's first configuration rather than to rounding noise."""
    return -math.inf if math.isnan(validation) else round(validation, 6)
