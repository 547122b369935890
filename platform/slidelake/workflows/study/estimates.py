"""From predictions to the rows of `metrics`: values, intervals, differences and p-values."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from slidelake.errors import counted
from slidelake.tasks.metrics.resampling import FEWEST_GROUPS, Bootstrap
from slidelake.tasks.task import scale_of, take
from slidelake.training.configuration import BASELINE, without_upsampling
from slidelake.workflows.study.fold_dependence import measure_dependence
from slidelake.workflows.study.scoring import (
    SMALLEST_FOLD,
    Design,
    Predicted,
    Scored,
    best_on_validation,
    can_be_ranked,
)

Row = dict[str, Any]


def metric_rows(
    design: Design, scored: Sequence[Scored], settings: Mapping[str, Mapping[str, Any]]
) -> Iterator[tuple[Scored, Row]]:
    """`settings` are each configuration's, as `Configuration.flat` gives them."""
    for own in scored:
        yield own, {"split": "validation", "metric": design.task.main_metric, "scope": "mean", "value": own.validation}
        for cost in own.members[0].cost:
            mean = float(np.mean([member.cost[cost] for member in own.members]))
            yield own, {"split": "training", "metric": cost, "scope": "mean", "value": mean}
    for split in scored[0].splits:
        estimator = _Estimator(design, scored, split)
        for own in scored:
            rows = [*estimator.pooled(own.name), *_by_fit(design, own, split)]
            for rival in _rivals(scored, own, settings):
                rows += estimator.differences(own.name, rival)
            yield from ((own, {"split": split, **row}) for row in rows)


class _Estimator:
    """For one test or external set."""

    def __init__(self, design: Design, scored: Sequence[Scored], split: str) -> None:
        self._design = design
        predicted = scored[0].splits[split]
        patients, firsts, self._rows = np.unique(predicted.patients, return_index=True, return_inverse=True)
        self._pairs = design.task.separate_pairs(design.targets[patients], take(predicted.columns, firsts))
        self._bootstrap = Bootstrap(design.groups[patients], design.resamples)
        self._values = {own.name: self._resampled(own.splits[split]) for own in scored}
        self._dependence = {
            own.name: measure_dependence(design, own.tested if split == "test" else []) for own in scored
        }

    def _resampled(self, predicted: Predicted) -> dict[str, np.ndarray]:
        task, targets = self._design.task, self._design.targets[predicted.patients]
        parts = [task.metrics(weights, targets, predicted.columns) for weights in self._bootstrap.weights(self._rows)]
        return {metric: np.concatenate([part[metric] for part in parts]) for metric in parts[0]}

    def pooled(self, name: str) -> Iterator[Row]:
        dependence = self._dependence[name]
        for metric, values in self._values[name].items():
            low, high = self._bootstrap.interval(values, scale_of(metric), dependence.of(metric))
            if metric == self._design.task.main_metric and values[0] > 1 - 1e-9:
                low, high = self._bootstrap.lowest_if_perfect(max(1, self._pairs)), 1
            yield {"metric": metric, "scope": "pooled", "value": float(values[0]), "low": low, "high": high}
        for test, metric in self._design.task.tests.items():
            p_value = self._bootstrap.p_value(self._values[name][metric], dependence.of(metric))
            yield {"metric": test, "scope": "pooled", "value": p_value}

    def differences(self, name: str, rival: str) -> Iterator[Row]:
        dependence = self._dependence[name] - self._dependence[rival]
        for metric, values in self._values[name].items():
            rivals = self._values[rival][metric]
            low, high = self._bootstrap.difference_interval(values, rivals, scale_of(metric), dependence.of(metric))
            estimate = {"value": float(values[0] - rivals[0]), "low": low, "high": high}
            yield {"metric": metric, "scope": "difference", "versus": rival, **estimate}


def _rivals(scored: Sequence[Scored], own: Scored, settings: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Its extractor's linear model, the same without upsampling, and the best configuration."""
    linear = [other for other in scored if other.model == BASELINE and own.extractor in (None, other.extractor)]
    plain = without_upsampling(settings.get(own.name, {}), settings)
    names = [best_on_validation(linear).name, plain, best_on_validation(scored).name]
    return [name for name in dict.fromkeys(names) if name and name != own.name]


def _by_fit(design: Design, scored: Scored, split: str) -> Iterator[Row]:
    each: dict[str, list[float]] = {}
    for member in scored.tested if split == "test" else scored.final:
        patients = member.split.test if split == "test" else design.external[split]
        found = design.task.metrics(
            np.ones((1, len(patients))), design.targets[patients], take(member.columns, patients)
        )
        place = {"seed": member.split.seed, "fold": member.split.fold}
        for metric, (value,) in found.items():
            each.setdefault(metric, []).append(value)
            yield {"metric": metric, "scope": "fit", **place, "value": float(value)}
    for metric, listed in each.items():  # undefined if any fold's is: the others alone would flatter or mislead
        yield {"metric": metric, "scope": "median", "value": float(np.median(listed))}
        yield {"metric": metric, "scope": "mean", "value": float(np.mean(listed))}


def scoring_notes(design: Design, trivial: Scored, group_by: str | None) -> Iterator[str]:
    """Whatever a reader must know of how these patients were scored, beyond the usual."""
    main = design.task.main_metric
    if "test" in trivial.splits and trivial.splits["test"].together:
        yield (
            f"Most folds have fewer than {SMALLEST_FOLD} patients or do not define {main}, so the folds are ranked "
            "together, with each fit's scores standardised by those of its training patients"
        )
    elif unranked := [member for member in trivial.tested if not can_be_ranked(design, member)]:
        patients = {patient for member in unranked for patient in member.split.test}
        yield (
            f"The targets of {len(unranked):,} of {counted(len(trivial.tested), 'test fold')} do not define {main}, "
            f"which leaves out {counted(len(patients), 'patient')} there"
        )
    for split, predicted in trivial.splits.items() if group_by else ():
        groups = design.groups[np.unique(predicted.patients)]
        whose = "The test folds' intervals" if split == "test" else f"The intervals of {split}"
        if Bootstrap(groups, 0).by_group:
            yield f"{whose} resample {counted(len(set(groups)), 'group')} by {group_by}, and not patients"
        elif len(set(groups)) < len(groups):
            yield (
                f"{whose} resample patients, so they say nothing of another {group_by}: that takes at least "
                f"{FEWEST_GROUPS} groups of like size"
            )
