"""Metrics under many weightings of the same patients at once.

`weights` is (weightings, patients), so one call gives a metric's value and that of every bootstrap
resample. A value that is undefined under a weighting is NaN.
"""

from typing import Literal

import numpy as np

Array = np.ndarray

_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


def ratio(numerator: Array, denominator: Array) -> Array:
    """Divide, giving NaN where the denominator is not positive."""
    return np.divide(numerator, denominator, out=np.full(np.shape(numerator), np.nan), where=denominator > 0)


def mean(weights: Array, values: Array) -> Array:
    """Compute the mean of the patients' values under each weighting."""
    return ratio(weights @ values, weights.sum(axis=1))


def running_totals(weights: Array, values: Array, among: Array) -> tuple[Array, Array]:
    """Return the ascending values of the patients `among`, and in column i the total weight of the first i."""
    order = np.flatnonzero(among)[np.argsort(values[among], kind="stable")]
    totals = np.zeros((len(weights), len(order) + 1))
    np.cumsum(weights.take(order, axis=1), axis=1, out=totals[:, 1:])
    return values[order], totals


def auroc(weights: Array, positive: Array, scores: Array) -> Array:
    """Compute the area under the ROC curve. A tie counts as half."""
    hit_scores, hits = running_totals(weights, -scores, positive)
    miss_scores, misses = running_totals(weights, -scores, ~positive)
    # For each positive: the negatives that score higher, and those that score no lower.
    above, down_to = (misses.take(np.searchsorted(miss_scores, hit_scores, side), axis=1) for side in _SIDES)
    return 1 - ratio(np.einsum("ij,ij->i", np.diff(hits), above + down_to), 2 * hits[:, -1] * misses[:, -1])


def average_precision(weights: Array, positive: Array, scores: Array) -> Array:
    """Compute the area under the precision–recall curve, as a sum of steps."""
    hit_scores, hits = running_totals(weights, -scores, positive)
    miss_scores, misses = running_totals(weights, -scores, ~positive)
    # For each positive: the positives that score no lower, and the negatives that do.
    true_positives = hits.take(np.searchsorted(hit_scores, hit_scores, "right"), axis=1)
    false_positives = misses.take(np.searchsorted(miss_scores, hit_scores, "right"), axis=1)
    precision = true_positives / np.maximum(true_positives + false_positives, 1e-300)
    return ratio(np.einsum("ij,ij->i", np.diff(hits), precision), hits[:, -1] * (misses[:, -1] > 0))


def decisions(weights: Array, positive: Array, called: Array) -> dict[str, Array]:
    """Compute the metrics of yes-or-no calls, by name."""
    cells = [truth & call for truth in (positive, ~positive) for call in (called, ~called)]
    tp, fn, fp, tn = (weights @ np.column_stack(cells).astype(float)).T
    recall = ratio(tp, tp + fn)
    specificity = ratio(tn, tn + fp)
    return {
        "accuracy": ratio(tp + tn, tp + fn + fp + tn),
        "balanced_accuracy": (recall + specificity) / 2,
        "recall": recall,
        "precision": ratio(tp, tp + fp),
        "f1": ratio(2 * tp, 2 * tp + fn + fp),
    }


def _moments(weights: Array, x: Array, y: Array) -> tuple[Array, Array, Array]:
    """Return the covariance and both variances, each 0 if only rounding. `x` and `y` may differ by weighting."""
    total = np.maximum(weights.sum(axis=1), 1e-300)

    def expect(values: Array) -> Array:
        return (weights @ values if values.ndim == 1 else np.einsum("ij,ij->i", weights, values)) / total

    def mean_and_variance(values: Array) -> tuple[Array, Array]:
        centre, square = map(expect, (values, values * values))
        return centre, np.where(square - centre**2 > 1e-10 * square + 1e-300, square - centre**2, 0)

    x = x - x.mean()
    y = y - y.mean()
    centre_x, spread_x = mean_and_variance(x)
    centre_y, spread_y = mean_and_variance(y)
    return expect(x * y) - centre_x * centre_y, spread_x, spread_y


def pearson(weights: Array, target: Array, prediction: Array) -> Array:
    """Compute Pearson's correlation. A constant prediction ranks nobody, so it scores 0."""
    covariance, target_spread, spread = _moments(weights, target, prediction)
    return np.where((spread == 0) & (target_spread > 0), 0, ratio(covariance, np.sqrt(target_spread * spread)))


def ranks(weights: Array, values: Array) -> Array:
    """Return, for each patient, the weight of those below them plus half that of their equals."""
    order = np.argsort(values, kind="stable")
    _, starts, levels = np.unique(values[order], return_index=True, return_inverse=True)
    counts = weights.take(order, axis=1)
    if len(starts) < len(order):  # add up the ties
        counts = np.add.reduceat(counts, starts, axis=1)
    return (counts.cumsum(axis=1) - counts / 2).take(levels[order.argsort()], axis=1)


def spearman(weights: Array, target: Array, prediction: Array) -> Array:
    """Compute Spearman's rank correlation."""
    return pearson(weights, ranks(weights, target), ranks(weights, prediction))


def calibration(weights: Array, target: Array, prediction: Array) -> tuple[Array, Array]:
    """Fit the slope and intercept of the target on the prediction, which are 1 and 0 when it is calibrated."""
    covariance, spread, _ = _moments(weights, prediction, target)
    slope = ratio(covariance, spread)
    return slope, mean(weights, target) - slope * mean(weights, prediction)
