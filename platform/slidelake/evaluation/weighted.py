"""Metrics under many weightings of the same patients at once.

`weights` is (weightings, patients), so one call gives the pooled value, each fold's, and every bootstrap
resample's. A value that is undefined under a weighting is NaN.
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


def auroc_auprc(weights: Array, positive: Array, scores: Array, among: Array | bool = True) -> tuple[Array, Array]:
    """The second is the average precision. Both are sums over the positive patients, highest score first."""
    hit_scores, hits = running_totals(weights, -scores, positive & among)
    miss_scores, misses = running_totals(weights, -scores, ~positive & among)
    own, positives, negatives = np.diff(hits), hits[:, -1], misses[:, -1]
    # For each positive: the negatives that score higher, those that score no lower, and the positives that do.
    above, down_to = (misses.take(np.searchsorted(miss_scores, hit_scores, side), axis=1) for side in _SIDES)
    found = hits.take(np.searchsorted(hit_scores, hit_scores, "right"), axis=1)
    auroc = 1 - ratio(np.einsum("ij,ij->i", own, above + down_to), 2 * positives * negatives)
    precision = found / np.maximum(found + down_to, 1e-300)
    return auroc, ratio(np.einsum("ij,ij->i", own, precision), positives * (negatives > 0))


def decisions(weights: Array, positive: Array, called: Array, among: Array | bool = True) -> dict[str, Array]:
    cells = [truth & call & among for truth in (positive, ~positive) for call in (called, ~called)]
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


def pearson(weights: Array, x: Array, y: Array) -> Array:
    covariance, spread_x, spread_y = _moments(weights, x, y)
    return ratio(covariance, np.sqrt(spread_x * spread_y))


def spearman(weights: Array, x: Array, y: Array) -> Array:
    def ranks(values: Array) -> Array:
        counts, levels = by_level(weights, values)
        return (counts.cumsum(axis=1) - counts / 2).take(levels, axis=1)

    return pearson(weights, ranks(x), ranks(y))


def calibration(weights: Array, target: Array, prediction: Array) -> tuple[Array, Array]:
    """The slope and intercept of the target on the prediction: 1 and 0 when calibrated."""
    covariance, spread, _ = _moments(weights, prediction, target)
    slope = ratio(covariance, spread)
    return slope, mean(weights, target) - slope * mean(weights, prediction)


def resamples(patients: int, count: int) -> Array:
    """Bootstrap weights. Seeded, so that every configuration is scored on the same resamples."""
    draws = np.random.default_rng(0).integers(patients, size=(count, patients))
    return np.stack([np.bincount(draw, minlength=patients) for draw in draws]).astype(float)


def interval(samples: Array) -> tuple[float, float]:
    """The central 95%, unless over a tenth of the resamples leave the metric undefined."""
    defined = samples[np.isfinite(samples)]
    if len(defined) < 0.9 * len(samples) or not len(defined):
        return np.nan, np.nan
    low, high = np.percentile(defined, [2.5, 97.5])
    return float(low), float(high)
