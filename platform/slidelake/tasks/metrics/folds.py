"""Metrics of ranking, taken within folds.

Each fit has its own offset, and that follows its training patients: it is low just where the test fold holds many
positives. Ranking one fit's patients against another's would count this against the model.
"""

from collections.abc import Callable

import numpy as np

from slidelake.tasks.metrics import weighted
from slidelake.tasks.metrics.weighted import Array


def rows_by_fold(folds: Array) -> list[Array]:
    order = np.argsort(folds, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(folds[order])) + 1)


def within(folds: Array, weights: Array, metric: Callable[[Array, Array], Array]) -> Array:
    """The mean over the folds that define it, each weighted by its patients. `metric` gets weights and row numbers."""
    total = counted = np.zeros(len(weights))
    for rows in rows_by_fold(folds):
        own = weights.take(rows, axis=1)
        values = metric(own, rows)
        patients = own.sum(axis=1) * np.isfinite(values)
        total = total + np.nan_to_num(values) * patients
        counted = counted + patients
    return weighted.ratio(total, counted)


def auroc(folds: Array, weights: Array, positive: Array, scores: Array, importance: Array) -> Array:
    """`importance` is how much each patient counts within their fold, and 0 for those who are on neither side."""
    return within(
        folds, weights, lambda own, rows: weighted.auroc(own * importance[rows], positive[rows], scores[rows])
    )


def average_precision(folds: Array, weights: Array, positive: Array, scores: Array, importance: Array) -> Array:
    """Of each patient's percentile in their fold. A mean over folds would be too high, as it is in any small set."""
    percentiles = np.empty(len(scores))
    for rows in rows_by_fold(folds):
        percentiles[rows] = weighted.ranks(np.ones((1, len(rows))), scores[rows])[0] / len(rows)
    return weighted.average_precision(weights * importance, positive, percentiles)
