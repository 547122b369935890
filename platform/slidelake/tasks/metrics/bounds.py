"""How far off a new patient's prediction may be, judged by predictions for patients who were held out.

With several seeds a patient has several rows, so `patients` says how many there really are.
"""

import math
from typing import Any

import numpy as np
from scipy import special

from slidelake.tasks.metrics.weighted import Array

COVERAGE = 0.9
_TAIL = (1 - COVERAGE) / 2
_KNOTS = 9
_LEAST_NEIGHBOURS = 60
_NEIGHBOURS_SHARE = 0.25
_FEWEST = 9
_FEWEST_FOR_SKEW = 19  # with fewer, even the largest error is exceeded too often
_PRIOR_VARIANCE = 6.25


def fit_interval(prediction: Array, target: Array, patients: int) -> dict[str, Any] | None:
    """Fit a local conformal interval: at each of a few predictions, the tails of the errors of similar ones."""
    if patients < _FEWEST:
        return None
    order = np.argsort(prediction, kind="stable")
    share = min(1, max(_NEIGHBOURS_SHARE, _LEAST_NEIGHBOURS / patients))
    size = round(share * len(order))
    starts = np.unique(np.linspace(0, len(order) - size, _KNOTS).round().astype(int))
    windows = order[starts[:, None] + np.arange(size)]
    errors = (target - prediction)[windows]
    if patients < _FEWEST_FOR_SKEW:
        below = above = _exceeded(np.abs(errors), 1 - COVERAGE, patients)
    else:
        below, above = (_exceeded(side, _TAIL, share * patients).clip(0) for side in (-errors, errors))
    return {"knots": np.median(prediction[windows], axis=1).tolist(), "below": below.tolist(), "above": above.tolist()}


def _exceeded(errors: Array, chance: float, patients: float) -> Array:
    """Return what a new error exceeds with this chance. It tops the kth largest of n with a chance of k ÷ (n + 1)."""
    return np.quantile(errors, 1 - (chance * (patients + 1) - 0.5) / patients, axis=1, method="hazen")


def apply_interval(prediction: Array, fitted: dict[str, Any], least: Array, most: Array) -> tuple[Array, Array]:
    """Return the ends of each prediction's interval from `fit_interval`, kept between `least` and `most`."""
    prediction = prediction.clip(least, most)  # or one far beyond the limits would get an interval of no width
    below, above = (np.interp(prediction, fitted["knots"], fitted[side]) for side in ("below", "above"))
    return (prediction - below).clip(least, most), (prediction + above).clip(least, most)


def fit_band(probability: Array, happened: Array, importance: Array, patients: int) -> dict[str, Any] | None:
    """Fit the logistic curve of what happened on what was predicted, with its coefficients' covariance."""
    from sklearn.linear_model import LogisticRegression  # a second to import

    if not np.bincount(happened, importance, 2).all():
        return None
    log_odds = clipped_logit(probability)
    centre = log_odds.mean()
    unit = max(log_odds.std(), 1e-3)
    inputs = np.column_stack([np.ones(len(log_odds)), (log_odds - centre) / unit])
    repeats = len(inputs) / patients
    curve = LogisticRegression(C=_PRIOR_VARIANCE, fit_intercept=False).fit(inputs, happened, importance / repeats)
    variances = curve.predict_proba(inputs).prod(axis=1) / repeats
    bread, meat = (
        inputs.T * (variances * importance**power) @ inputs + np.eye(2) / _PRIOR_VARIANCE for power in (1, 2)
    )
    covariance = np.linalg.solve(bread, np.linalg.solve(bread, meat).T)
    return {"centre": centre, "unit": unit, "curve": curve.coef_[0].tolist(), "covariance": covariance.tolist()}


def apply_band(probability: Array, fitted: dict[str, Any] | None) -> tuple[Array, Array]:
    """Return the ends of the band in which the true chance lies, widened to include the predicted probability."""
    if fitted is None:
        return np.full(len(probability), math.nan), np.full(len(probability), math.nan)
    inputs = np.column_stack(
        [np.ones(len(probability)), (clipped_logit(probability) - fitted["centre"]) / fitted["unit"]]
    )
    middle = inputs @ fitted["curve"]
    reach = special.ndtri(1 - _TAIL) * np.sqrt((inputs @ fitted["covariance"] * inputs).sum(axis=1))
    low, high = special.expit([middle - reach, middle + reach])
    return np.minimum(low, probability), np.maximum(high, probability)


def clipped_logit(probability: Array) -> Array:
    """Return the log odds, kept finite at probabilities of 0 and 1."""
    return special.logit(probability.clip(1e-4, 1 - 1e-4))
