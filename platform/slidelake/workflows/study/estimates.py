"""From predictions to the rows of `metrics`: values, intervals, differences and p-values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slidelake.errors import counted
from slidelake.tasks.metrics.dependence import PairedScores, reciprocity
from slidelake.tasks.metrics.resampling import FEWEST_GROUPS, Bootstrap
from slidelake.tasks.task import is_error, scale_of, take
from slidelake.training.configuration import BASELINE, without_upsampling
from slidelake.workflows.study import scoring
from slidelake.workflows.study.scoring import Design, Predictions, ScoredConfiguration, ScoredFit

_Row = dict[str, Any]
_MOST_FITS = 500  # for measuring dependence: more tell nothing new, and every pair of them is looked at


def metric_rows(
    design: Design, scored: Sequence[ScoredConfiguration], settings: Mapping[str, Mapping[str, Any]]
) -> Iterator[tuple[ScoredConfiguration, _Row]]:
    """Yield each row of `metrics` with its configuration. `settings` are as `Configuration.flat` gives them."""
    for configuration in scored:
        row = {"split": "validation", "metric": design.task.main_metric, "value": configuration.validation}
        yield configuration, row | {"scope": "mean"}
        for cost in configuration.fits[0].cost:
            mean = float(np.mean([fit.cost[cost] for fit in configuration.fits]))
            yield configuration, {"split": "training", "metric": cost, "scope": "mean", "value": mean}
    for split in scored[0].splits:
        estimator = _Estimator(design, scored, split)
        for configuration in scored:
            rows = [*estimator.pooled(configuration.name), *_by_fit(design, configuration, split)]
            for rival in _rivals(configuration, scored, settings):
                rows += estimator.differences(configuration.name, rival)
            yield from ((configuration, {"split": split, **row}) for row in rows)


class _Estimator:
    """Resamples one test or external set, in the same way for every configuration so that differences are paired."""

    def __init__(self, design: Design, scored: Sequence[ScoredConfiguration], split: str) -> None:
        self._design = design
        predicted = scored[0].splits[split]
        patients, firsts, self._rows = np.unique(predicted.patients, return_index=True, return_inverse=True)
        self._pairs = design.task.separate_pairs(design.targets[patients], take(predicted.columns, firsts))
        self._bootstrap = Bootstrap(design.groups[patients], design.resamples)
        self._values = {each.name: self._resampled(each.splits[split]) for each in scored}
        tested = {each.name: each.tested if split == "test" else [] for each in scored}
        self._dependence = {name: _measure_dependence(design, fits) for name, fits in tested.items()}

    def _resampled(self, predicted: Predictions) -> dict[str, np.ndarray]:
        task = self._design.task
        targets = self._design.targets[predicted.patients]
        parts = [task.metrics(weights, targets, predicted.columns) for weights in self._bootstrap.weights(self._rows)]
        return {metric: np.concatenate([part[metric] for part in parts]) for metric in parts[0]}

    def pooled(self, name: str) -> Iterator[_Row]:
        dependence = self._dependence[name]
        for metric, values in self._values[name].items():
            low, high = self._bootstrap.interval(values, scale_of(metric), dependence.of(metric))
            if metric == self._design.task.main_metric and values[0] > 1 - 1e-9:
                low = self._bootstrap.lowest_if_perfect(max(1, self._pairs))
                high = 1
            yield {"metric": metric, "scope": "pooled", "value": float(values[0]), "low": low, "high": high}
        for test, metric in self._design.task.tests.items():
            p_value = self._bootstrap.p_value(self._values[name][metric], dependence.of(metric))
            yield {"metric": test, "scope": "pooled", "value": p_value}

    def differences(self, name: str, rival: str) -> Iterator[_Row]:
        dependence = self._dependence[name] - self._dependence[rival]
        for metric, values in self._values[name].items():
            rivals = self._values[rival][metric]
            low, high = self._bootstrap.difference_interval(values, rivals, scale_of(metric), dependence.of(metric))
            estimate = {"value": float(values[0] - rivals[0]), "low": low, "high": high}
            yield {"metric": metric, "scope": "difference", "versus": rival, **estimate}


def _rivals(
    subject: ScoredConfiguration, scored: Sequence[ScoredConfiguration], settings: Mapping[str, Mapping[str, Any]]
) -> list[str]:
    """Name what `subject` is compared with: its baseline, itself without upsampling, and the best configuration."""
    baselines = [other for other in scored if other.model == BASELINE and subject.extractor in (None, other.extractor)]
    plain = without_upsampling(settings.get(subject.name, {}), settings)
    names = [scoring.best_on_validation(baselines).name, plain, scoring.best_on_validation(scored).name]
    return [name for name in dict.fromkeys(names) if name and name != subject.name]


def _by_fit(design: Design, scored: ScoredConfiguration, split: str) -> Iterator[_Row]:
    each: dict[str, list[float]] = {}
    for fit in scored.tested if split == "test" else scored.final:
        patients = fit.split.test if split == "test" else design.external[split]
        place = {"seed": fit.split.seed, "fold": fit.split.fold}
        for metric, value in design.metrics(patients, take(fit.columns, patients)).items():
            each.setdefault(metric, []).append(value)
            yield {"metric": metric, "scope": "fit", **place, "value": value}
    for metric, listed in each.items():  # undefined if any fold's is: the others alone would flatter or mislead
        yield {"metric": metric, "scope": "median", "value": float(np.median(listed))}
        yield {"metric": metric, "scope": "mean", "value": float(np.mean(listed))}


def scoring_notes(design: Design, trivial: ScoredConfiguration, group_by: str | None) -> Iterator[str]:
    """Yield whatever a reader must know of how these patients were scored, beyond the usual."""
    main = design.task.main_metric
    if "test" in trivial.splits and trivial.splits["test"].together:
        yield (
            f"Most folds have fewer than {scoring.SMALLEST_FOLD} patients or do not define {main}, "
            "so the folds are ranked together, with each fit's scores standardised by those of its training patients"
        )
    elif unranked := [fit for fit in trivial.tested if not scoring.can_be_ranked(design, fit)]:
        patients = {patient for fit in unranked for patient in fit.split.test}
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


@dataclass(frozen=True)
class _Dependence:
    """How far a configuration's folds depend on each other. `tasks.metrics.dependence` says why that matters."""

    reciprocity: float
    scores: PairedScores
    errors: PairedScores
    seeds: float = 1  # How often a tested patient is scored, on average.

    def __sub__(self, other: "_Dependence") -> "_Dependence":
        """Return the dependence of the difference between two configurations."""
        most = max(self.reciprocity, other.reciprocity)
        return _Dependence(most, self.scores - other.scores, self.errors - other.errors, self.seeds)

    def of(self, metric: str) -> float:
        """Return the variance that the bootstrap cannot see, as a share of what it can."""
        return self.reciprocity * (self.errors if is_error(metric) else self.scores).instability(self.seeds)


def _measure_dependence(design: Design, tested: list[ScoredFit]) -> _Dependence:
    """Compare fits on the patients whom one validated on and another tested, so that neither trained on them."""
    if not (fits := tested[:_MOST_FITS]):
        nobody = PairedScores(np.empty(0), np.empty(0), 0)
        return _Dependence(0, nobody, nobody)
    everyone = np.arange(len(fits[0].split.groups))
    is_tested = np.stack([np.isin(everyone, fit.split.test) for fit in fits])
    trained = np.stack([_training_shares(fit, of_validation=1) for fit in fits])
    # A head's validation outputs come from one that was fitted with the other half of those patients.
    overlaps = trained @ np.stack([_training_shares(fit, of_validation=0.5) for fit in fits]).T

    validators = np.concatenate([np.full(len(fit.split.validation), number) for number, fit in enumerate(fits)])
    patients = np.concatenate([fit.split.validation for fit in fits])
    twice = np.isin(patients, np.concatenate([fit.split.test for fit in fits]))
    validators = validators[twice]
    patients = patients[twice]
    testers = is_tested.argmax(axis=0)[patients]
    overlap = overlaps[testers, validators].sum() / max(1, len(patients))

    scores = np.stack([scoring.standardised(fit.columns["scores"][everyone], everyone) for fit in fits])
    errors = np.stack([design.task.errors(design.targets[everyone], take(fit.columns, everyone)) for fit in fits])
    of_scores, of_errors = (
        PairedScores(each[testers, patients], each[validators, patients], overlap) for each in (scores, errors)
    )
    seeds = is_tested.sum() / is_tested.any(axis=0).sum()
    return _Dependence(reciprocity(is_tested, trained > 0), of_scores, of_errors, seeds)


def _training_shares(fit: ScoredFit, *, of_validation: float) -> np.ndarray:
    """Weigh each patient so that the product of two fits' weights is the share of training patients in common."""
    shares = np.zeros(len(fit.split.groups))
    shares[fit.split.train] = 1
    shares[fit.split.validation] = of_validation * fit.head_only
    return shares / np.sqrt(shares.sum())
