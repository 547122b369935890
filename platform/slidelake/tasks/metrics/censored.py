"""Metrics of survival predictions, weighted as in `weighted`. A higher risk means an earlier event."""

from typing import Literal

import numpy as np

from slidelake.tasks.metrics import weighted
from slidelake.tasks.metrics.weighted import Array

_EVENTS_AT_ONCE = 512


def kaplan_meier(time: Array, event: Array, *, first: Array | None = None) -> tuple[Array, Array, Array]:
    """Return the distinct times, the survival just after each, and Greenwood's sum. `first` leave first at a tie."""
    times, level = np.unique(time, return_inverse=True)
    at_risk = len(time) - np.concatenate([[0], np.bincount(level).cumsum()[:-1]])
    at_risk = at_risk - (0 if first is None else np.bincount(level, first))
    events = np.bincount(level, event)
    left = at_risk - events
    return times, np.cumprod(1 - events / np.maximum(at_risk, 1)), np.cumsum(events / np.maximum(at_risk * left, 1))


def survival_interval(survival: Array, greenwood: Array) -> tuple[Array, Array]:
    """Return the pointwise 95% interval of a survival curve, taken on the log(−log) scale."""
    inside = np.clip(survival, 1e-12, 1 - 1e-12)
    stretch = np.exp(np.minimum(1.959964 * np.sqrt(greenwood) / -np.log(inside), 50))
    return survival**stretch, survival ** (1 / stretch)


def step(times: Array, values: Array, at: Array | float, *, start: float, just_before: bool = False) -> Array:
    """Read a step function at `at`. It is `start` before the first of `times`, and changes to a value at each."""
    return np.concatenate([[start], values])[np.searchsorted(times, at, side="left" if just_before else "right")]


def censoring_weights(time: Array, event: Array, at: Array) -> Array:
    """Return 1 ÷ G(t−), where G is the chance of being followed until `at`. An event at that very time is seen."""
    times, followed, _ = kaplan_meier(time, ~event, first=event)
    chance = step(times, followed, at, start=1.0, just_before=True)
    return np.divide(1, chance, out=np.zeros_like(chance, float), where=chance > 0)


def known_by(time: Array, event: Array, at: float) -> Array:
    """Say whose status at time `at` is known."""
    return event | (time >= at)


def status_by(time: Array, event: Array, at: float) -> tuple[Array, Array]:
    """Return who has had the event by `at`, and the importance that undoes censoring, which is 0 for the unknown."""
    return event & (time <= at), known_by(time, event, at) * censoring_weights(time, event, np.minimum(time, at))


def concordance(weights: Array, time: Array, event: Array, risk: Array, importance: Array) -> Array:
    """Compute a C-index for each row of `importance`, which weights a pair by its earlier event, and each weighting."""
    agreeing, comparable = np.zeros((2, len(importance), len(weights)))
    events = np.flatnonzero(event)
    weights32 = weights.astype(np.float32)
    for start in range(0, len(events), _EVENTS_AT_ONCE):
        chunk = events[start : start + _EVENTS_AT_ONCE]
        outlives = (time[:, None] > time[chunk]) | ((time[:, None] == time[chunk]) & ~event[:, None])
        agrees = outlives * (0.5 + 0.5 * np.sign(risk[chunk] - risk[:, None]))
        for total, pairs in ((agreeing, agrees), (comparable, outlives)):
            total += importance[:, chunk] @ (weights[:, chunk] * (weights32 @ pairs.astype(np.float32))).T
    return weighted.ratio(agreeing, comparable)


def hazard_ratio(weights: Array, time: Array, event: Array, group: Array) -> Array:
    """Compare `group` with the rest by their ratios of observed to expected events, as the log-rank test does."""
    event_times = np.unique(time[event])

    def from_each_event_time(among: Array, side: Literal["left", "right"] = "right") -> Array:
        """Sum the weights of those whose time is each event time or later; with `left`, only later."""
        latest_first, totals = weighted.running_totals(weights, -time, among)
        return totals.take(np.searchsorted(latest_first, -event_times, side), axis=1)

    events = from_each_event_time(event) - from_each_event_time(event, "left")
    share_at_risk = from_each_event_time(group) / np.maximum(from_each_event_time(np.ones_like(event)), 1)
    observed = weights @ (1.0 * (event & group))
    expected = (events * share_at_risk).sum(axis=1)
    total = events.sum(axis=1)
    return weighted.ratio(observed * (total - expected), expected * (total - observed))
