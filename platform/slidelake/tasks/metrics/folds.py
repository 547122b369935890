"""Metrics of ranking, taken within folds.

Each fit has its own offset, and that follows its training patients: it is low just where the test fold holds many
positives. Ranking one fit's patients against another's would count this against the model.
"""

from collections.abc import Callable

import numpy as np

from slidelake.tasks.metrics import weighted
from slidelake.tasks.metrics.weighted import Array


def rows_by_fold(folds: Array) -> list[Array]:
    """Return the row numbers of each fold."""
    order = np.argsort(folds, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(folds[order])) + 1)


def within(folds: Array, weights: Array, metric: Callable[[Array, Array], Array]) -> Array:
    """Average `metric(weights, rows)` over the folds where it is defined, weighting each fold by its patients."""
    total = counted = np.zeros(len(weights))
    for rows in rows_by_fold(folds):
        fold_weights = weights.take(rows, axis=1)
        values = metric(fold_weights, rows)
        patients = fold_weights.sum(axis=1) * np.isfinite(values)
        total = total + np.nan_to_num(values) * patients
        counted = counted + patients
    return weighted.ratio(total, counted)


def auroc(folds: Array, weights: Array, positive: Array, scores: Array, importance: Array) -> Array:
    """Compute the AUROC within folds. `importance` weights each patient, and is 0 for those in neither class."""
    return within(
        folds, weights, lambda part, rows: weighted.auroc(part * importance[rows], positive[rows], scores[rows])
    )


def average_precision(folds: Array, weights: Array, positive: Array, scores: Array, importance: Array) -> Array:
    """Compute the average precision of patients' percentiles in their folds. A mean over folds would be too high."""
    percentiles = np.empty(len(scores))
    for rows in rows_by_fold(folds):
        percentiles[rows] = weighted.ranks(np.ones((1, len(rows))), scores[rows])[0] / len(rows)
    return weighted.average_precision(weights * importance, positive, percentiles)
