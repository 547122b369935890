"""Metrics under many weightings of the same patients at once.

`weights` is (weightings, patients), so one call gives a metric's value and that of every bootstrap
resample. A value that is undefined under a weighting is NaN.
"""

from typing import Literal

import numpy as np

Array = np.ndarray

_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


def ratio(numerator: Array, denominator: Array) -> Array:
    return np.divide(numerator, denominator, out=np.full(np.shape(numerator), np.nan), where=denominator > 0)


def mean(weights: Array, values: Array) -> Array:
    return ratio(weights @ values, weights.sum(axis=1))


def by_level(weights: Array, values: Array) -> tuple[Array, Array]:
    """The weight at each distinct value, ascending, and each patient's level."""
    order = np.argsort(values, kind="stable")
    _, starts, levels = np.unique(values[order], return_index=True, return_inverse=True)
    ordered = weights.take(order, axis=1)
    return ordered if len(starts) == len(order) else np.add.reduceat(ordered, starts, axis=1), levels[order.argsort()]


def running_totals(weights: Array, values: Array, among: Array) -> tuple[Array, Array]:
    """Of the patients `among`: their values, ascending, and in column i the weight of the first i."""
    order = np.flatnonzero(among)[np.argsort(values[among], kind="stable")]
    totals = np.zeros((len(weights), len(order) + 1))
    np.cumsum(weights.take(order, axis=1), axis=1, out=totals[:, 1:])
    return values[order], totals


def auroc(weights: Array, positive: Array, scores: Array) -> Array:
    hit_scores, hits = running_totals(weights, -scores, positive)
    miss_scores, misses = running_totals(weights, -scores, ~positive)
    # For each positive: the negatives that score higher, and those that score no lower.
    above, down_to = (misses.take(np.searchsorted(miss_scores, hit_scores, side), axis=1) for side in _SIDES)
    return 1 - ratio(np.einsum("ij,ij->i", np.diff(hits), above + down_to), 2 * hits[:, -1] * misses[:, -1])


def average_precision(weights: Array, positive: Array, scores: Array) -> Array:
    hit_scores, hits = running_totals(weights, -scores, positive)
    miss_scores, misses = running_totals(weights, -scores, ~positive)
    # For each positive: the positives that score no lower, and the negatives that do.
    found = hits.take(np.searchsorted(hit_scores, hit_scores, "right"), axis=1)
    false_alarms = misses.take(np.searchsorted(miss_scores, hit_scores, "right"), axis=1)
    precision = found / np.maximum(found + false_alarms, 1e-300)
    return ratio(np.einsum("ij,ij->i", np.diff(hits), precision), hits[:, -1] * (misses[:, -1] > 0))


def decisions(weights: Array, positive: Array, called: Array) -> dict[str, Array]:
    cells = [truth & call for truth in (positive, ~positive) for call in (called, ~called)]
    found, missed, false_alarms, cleared = (weights @ np.column_stack(cells).astype(float)).T
    recall, specificity = ratio(found, found + missed), ratio(cleared, cleared + false_alarms)
    return {
        "accuracy": ratio(found + cleared, found + missed + false_alarms + cleared),
        "balanced_accuracy": (recall + specificity) / 2,
        "recall": recall,
        "precision": ratio(found, found + false_alarms),
        "f1": ratio(2 * found, 2 * found + missed + false_alarms),
    }


def _moments(weights: Array, x: Array, y: Array) -> tuple[Array, Array, Array]:
    """Covariance and the two variances, each 0 where it is only rounding. `x` and `y` may differ by weighting."""
    total = np.maximum(weights.sum(axis=1), 1e-300)

    def expect(values: Array) -> Array:
        return (weights @ values if values.ndim == 1 else np.einsum("ij,ij->i", weights, values)) / total

    x, y = x - x.mean(), y - y.mean()
    centre_x, centre_y, square_x, square_y = expect(x), expect(y), expect(x * x), expect(y * y)
    spread_x, spread_y = (
        np.where(square - centre**2 > 1e-10 * square + 1e-300, square - centre**2, 0)
        for square, centre in ((square_x, centre_x), (square_y, centre_y))
    )
    return expect(x * y) - centre_x * centre_y, spread_x, spread_y


def pearson(weights: Array, target: Array, prediction: Array) -> Array:
    """A constant prediction ranks nobody, so it scores 0, as it scores an AUROC of 0.5."""
    covariance, target_spread, spread = _moments(weights, target, prediction)
    return np.where((spread == 0) & (target_spread > 0), 0, ratio(covariance, np.sqrt(target_spread * spread)))


def ranks(weights: Array, values: Array) -> Array:
    """For each patient, the weight of those below them, and half that of their equals."""
    counts, levels = by_level(weights, values)
    return (counts.cumsum(axis=1) - counts / 2).take(levels, axis=1)


def spearman(weights: Array, target: Array, prediction: Array) -> Array:
    return pearson(weights, ranks(weights, target), ranks(weights, prediction))


def calibration(weights: Array, target: Array, prediction: Array) -> tuple[Array, Array]:
    """The slope and intercept of the target on the prediction: 1 and 0 when calibrated."""
    covariance, spread, _ = _moments(weights, prediction, target)
    slope = ratio(covariance, spread)
    return slope, mean(weights, target) - slope * mean(weights, prediction)
