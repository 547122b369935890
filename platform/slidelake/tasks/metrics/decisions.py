"""Turning a score into a calibrated probability and a call, both fitted on patients whom the model did not train on.

`importance` is how much each patient counts, and 0 for one whose class is not known.
"""

import math

import numpy as np
from scipy import special

from slidelake.tasks.metrics.weighted import Array

_INTERCEPT_VARIANCE = 25


def fit_platt(log_odds: Array, positive: Array, importance: Array) -> list[float]:
    """Fit the intercept and slope of Platt's scaling.

    The slope's logarithm has a standard normal prior. So a few patients move it little, and no ranking is reversed.
    """
    from scipy.optimize import minimize  # it takes a moment to import, and `predict` does without it

    centre = log_odds.mean()
    centred = log_odds - centre

    def objective(point: Array) -> tuple[float, Array]:
        shift, log_slope = point
        spread = math.exp(log_slope) * centred
        fitted = centre + shift + spread
        loss = importance @ (np.logaddexp(0, fitted) - positive * fitted)
        errors = importance * (special.expit(fitted) - positive)
        pulls = np.array([shift / _INTERCEPT_VARIANCE, log_slope])
        return loss + point @ pulls / 2, np.array([errors.sum(), errors @ spread]) + pulls

    shift, log_slope = minimize(objective, [0, 0], jac=True, method="L-BFGS-B", bounds=[(None, None), (-20, 20)]).x
    slope = math.exp(log_slope)
    return [float(centre + shift - slope * centre), slope]


def apply_platt(log_odds: Array, lines: list[list[float]]) -> Array:
    """Turn log odds into probabilities. They have a column for each line that `fit_platt` gave."""
    intercepts, slopes = np.reshape(lines, (-1, 2)).T
    return special.expit(intercepts + slopes * log_odds)


def calibration_set(positive: Array, importance: Array, *, train: Array, validation: Array) -> tuple[Array, Array]:
    """Return the patients to calibrate on, and their importance.

    They are the validation patients, weighted to the whole training fold's share of positives: with grouped splits they
    may be one site, whose share is its own. Where they lack a class, the whole training fold must serve.
    """
    known = np.union1d(train, validation)
    held_out, overall = (np.bincount(positive[rows], importance[rows], 2) for rows in (validation, known))
    if not held_out.all():
        return known, importance[known]
    correction = overall / overall.sum() * held_out.sum() / held_out
    return validation, importance[validation] * correction[positive[validation].astype(int)]


def decision_point(scores: Array, positive: Array, importance: Array, sensitivity: float | None) -> float | None:
    """Find the score above which to call a patient positive, or None if the scores or the classes are all the same.

    There, sensitivity equals specificity. The best balanced accuracy lies near it, but is too noisy to find on a few
    patients. With `sensitivity`, it is the highest point at which new patients should reach that.
    """
    levels, level_of = np.unique(scores, return_inverse=True)
    hits, misses = (np.bincount(level_of, importance * side) for side in (positive, ~positive))
    if not (hits.any() and misses.any()) or (len(levels) == 1 and sensitivity is None):
        return None
    points = np.append(np.nextafter(levels[0], -np.inf), (levels[:-1] + levels[1:]) / 2)  # each just below its level
    lost, cleared = ((counts.cumsum() - counts) / counts.sum() for counts in (hits, misses))
    if sensitivity is None:
        return float(points[np.abs(1 - lost - cleared).argmin()])
    # A new positive patient falls below the kth lowest of n with a chance of k ÷ (n + 1).
    count = np.count_nonzero(importance * positive)
    allowed = (lost * count + 1) / (count + 1) <= 1 - sensitivity + 1e-9
    return float(points[max(np.flatnonzero(allowed & (hits > 0)), default=np.flatnonzero(hits)[0])])
