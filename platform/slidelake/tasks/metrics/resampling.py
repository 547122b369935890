"""Intervals and p-values from a bootstrap of patients, or of the groups that they belong to."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from scipy import special

from slidelake.tasks.metrics.weighted import Array

Scale = Literal["share", "correlation", "ratio", "error", "any"]
"""The values that a metric can take. Its interval stays among them."""

FEWEST_GROUPS = 4
_LEAST = {"share": 0, "correlation": -1}  # the most is 1
_WEIGHTS_AT_ONCE = 1 << 22
_LEAST_DEFINED = 0.9


def _effective_count(groups: Array) -> float:
    """Return Kish's effective count: how many groups of equal size would give as steady a mean."""
    sizes = np.unique(groups, return_counts=True)[1]
    return float(sizes.sum() ** 2 / (sizes**2).sum())


class Bootstrap:
    """Resamples of the patients. They are seeded, so all configurations share them and differences are paired."""

    def __init__(self, groups: Array, count: int) -> None:
        """Resample each patient's group, or the patients themselves if the groups are too few to show their spread."""
        self.by_group = len(set(groups)) < len(groups) and round(_effective_count(groups)) >= FEWEST_GROUPS
        self._unit_of = np.unique(groups, return_inverse=True)[1] if self.by_group else np.arange(len(groups))
        self._units = _effective_count(self._unit_of)
        random = np.random.default_rng(0)
        distinct = self._unit_of.max() + 1
        self._counts = np.ones((1 + count, distinct), np.uint8)
        for row in self._counts[1:]:
            row[:] = np.bincount(random.integers(distinct, size=distinct), minlength=distinct)

    def weights(self, patients: Array) -> Iterator[Array]:
        """Yield (weightings, patients), a part at a time. The first weighting is the patients as they are."""
        step = max(1, _WEIGHTS_AT_ONCE // len(patients))
        for start in range(0, len(self._counts), step):
            yield self._counts[start : start + step].take(self._unit_of[patients], axis=1).astype(float)

    def interval(self, values: Array, scale: Scale, dependence: float) -> tuple[float, float]:
        """Return the 95% interval of a metric, from its value under each weighting."""
        t = special.stdtrit(self._units - 1, 0.975)
        if scale in ("ratio", "error"):
            # A few large errors decide a mean error, so a sample that lacks them looks both better and surer.
            upper = _allowing_for_skew(t, values[1:] ** 2) if scale == "error" else t
            stretch = np.exp(np.minimum(np.array([t, upper]) * self._error(_logarithm(values), dependence), 300))
            return values[0] / stretch[0], values[0] * stretch[1]
        reach = t * self._error(values, dependence)
        if scale == "any":
            return values[0] - reach, values[0] + reach
        if _is_extreme(values[0], scale):
            return math.nan, math.nan
        least = _LEAST[scale]
        low, high = least + (1 - least) * _wilson((values[0] - least) / (1 - least), reach / (1 - least), t)
        return min(low, values[0]), max(high, values[0])

    def lowest_if_perfect(self, pairs: int) -> float:
        """Return the lower end for a perfect ranking: Clopper and Pearson's, on pairs that share no patient."""
        return 0.025 ** (1 / min(pairs, self._units))

    def difference_interval(self, first: Array, second: Array, scale: Scale, dependence: float) -> tuple[float, float]:
        """Return the 95% interval of `first` less `second`, which are one metric's values under each weighting."""
        low, high = self.interval(first - second, "any", dependence)
        if scale not in _LEAST:
            return low, high
        if high - low < 1e-9 and (_is_extreme(first[0], scale) or _is_extreme(second[0], scale)):
            return math.nan, math.nan
        widest = 1 - _LEAST[scale]
        return max(low, -widest), min(high, widest)

    def p_value(self, ratios: Array, dependence: float) -> float:
        """Test whether a ratio differs from 1. The p-value is below 0.05 just when its interval excludes 1."""
        logarithms = _logarithm(ratios)
        error = self._error(logarithms, dependence)
        return float(2 * special.stdtr(self._units - 1, -abs(logarithms[0]) / error)) if error > 0 else math.nan

    def _error(self, values: Array, dependence: float) -> float:
        """Return the standard error. `dependence` is the variance that the bootstrap misses, over what it sees."""
        resampled = values[1:][np.isfinite(values[1:])]
        if not np.isfinite(values[0]) or len(resampled) < _LEAST_DEFINED * (len(values) - 1) or self._units < 3:
            return math.nan
        # Units that are few and move together look more alike than they are.
        unseen = self._units / (self._units - 1 - dependence)
        return math.sqrt(resampled.var() * (1 + dependence) * unseen)


def _wilson(share: float, reach: float, t: float) -> Array:
    """Return Wilson's interval, for as many trials as would make a symmetric one `share` ± `reach`."""
    pull = reach**2 / (share * (1 - share))
    # Near 0 and 1, a few odd resamples would pull it far away. It reaches no further than for one miss in those trials.
    pulls = np.array([pull, min(pull, t * reach)])
    centres = (share + pulls / 2) / (1 + pulls)
    halves = np.sqrt(reach**2 + pulls**2 / 4) / (1 + pulls)
    return np.array([(centres - halves).max(), (centres + halves).min()]).clip(0, 1)


def _is_extreme(value: float, scale: Scale) -> bool:
    """Say whether a score is the best or the worst possible. No resample shows how sure such a score is."""
    return not _LEAST[scale] + 1e-9 < value < 1 - 1e-9


def _logarithm(values: Array) -> Array:
    return np.log(values, out=np.full(len(values), np.nan), where=values > 0)


def _allowing_for_skew(t: float, resampled: Array) -> float:
    """Correct a quantile of Student's statistic for skew on the side of the long tail, by Cornish–Fisher."""
    defined = resampled[np.isfinite(resampled)]
    if len(defined) < 3 or defined.std() <= 1e-9 * defined.mean():
        return t
    skew = max(0, np.mean(((defined - defined.mean()) / defined.std()) ** 3))
    z = special.ndtri(0.975)
    return float(t + skew * (2 * z**2 + 1) / 6 + skew**2 * 5 * z * (4 * z**2 - 1) / 72)
