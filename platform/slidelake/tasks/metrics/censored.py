"""Metrics of survival predictions, weighted as in `weighted`. A higher risk means an earlier event."""

from typing import Literal

import numpy as np

from slidelake.tasks.metrics import weighted
from slidelake.tasks.metrics.weighted import Array

_EVENTS_AT_ONCE = 512


def kaplan_meier(time: Array, event: Array, *, first: Array | None = None) -> tuple[Array, Array, Array]:
    """Distinct times, the survival just after each, and Greenwood's sum. At a tie, those marked `first` leave first."""
    times, level = np.unique(time, return_inverse=True)
    at_risk = len(time) - np.concatenate([[0], np.bincount(level).cumsum()[:-1]])
    at_risk = at_risk - (0 if first is None else np.bincount(level, first))
    events = np.bincount(level, event)
    left = at_risk - events
    return times, np.cumprod(1 - events / np.maximum(at_risk, 1)), np.cumsum(events / np.maximum(at_risk * left, 1))


def survival_interval(survival: Array, greenwood: Array) -> tuple[Array, Array]:
    """The pointwise 95% interval, taken on the log(−log) scale."""
    inside = np.clip(survival, 1e-12, 1 - 1e-12)
    stretch = np.exp(np.minimum(1.959964 * np.sqrt(greenwood) / -np.log(inside), 50))
    return survival**stretch, survival ** (1 / stretch)


def step(times: Array, values: Array, at: Array | float, *, start: float, just_before: bool = False) -> Array:
    return np.concatenate([[start], values])[np.searchsorted(times, at, side="left" if just_before else "right")]


def censoring_weights(time: Array, event: Array, at: Array) -> Array:
    """1 ÷ G(t−), the chance of being followed until `at`: an event is seen even if follow-up ends at that very time."""
    times, followed, _ = kaplan_meier(time, ~event, first=event)
    chance = step(times, followed, at, start=1.0, just_before=True)
    return np.divide(1, chance, out=np.zeros_like(chance, float), where=chance > 0)


def known_by(time: Array, event: Array, at: float) -> Array:
    """Whose status at that time is known."""
    return event | (time >= at)


def status_by(time: Array, event: Array, at: float) -> tuple[Array, Array]:
    """Who has had the event by `at`, and the importance that undoes censoring: 0 where that is not known."""
    return event & (time <= at), known_by(time, event, at) * censoring_weights(time, event, np.minimum(time, at))


def concordance(weights: Array, time: Array, event: Array, risk: Array, importance: Array) -> Array:
    """(kinds, weightings): a C-index for each row of `importance`, which weights a pair by its earlier event."""
    agreeing, comparable = np.zeros((2, len(importance), len(weights)))
    events, narrow = np.flatnonzero(event), weights.astype(np.float32)
    for start in range(0, len(events), _EVENTS_AT_ONCE):
        own = events[start : start + _EVENTS_AT_ONCE]
        outlives = (time[:, None] > time[own]) | ((time[:, None] == time[own]) & ~event[:, None])
        agrees = outlives * (0.5 + 0.5 * np.sign(risk[own] - risk[:, None]))
        for total, pairs in ((agreeing, agrees), (comparable, outlives)):
            total += importance[:, own] @ (weights[:, own] * (narrow @ pairs.astype(np.float32))).T
    return weighted.ratio(agreeing, comparable)


def hazard_ratio(weights: Array, time: Array, event: Array, group: Array) -> Array:
    """Of `group` to the rest: the ratio of their observed to expected events, as the log-rank test counts them."""
    event_times, everybody = np.unique(time[event]), np.ones_like(event)

    def from_each_event_time(among: Array, side: Literal["left", "right"] = "right") -> Array:
        """The weight of those whose time is that one or later; with `left`, only later."""
        latest_first, totals = weighted.running_totals(weights, -time, among)
        return totals.take(np.searchsorted(latest_first, -event_times, side), axis=1)

    events = from_each_event_time(event) - from_each_event_time(event, "left")
    share_at_risk = from_each_event_time(group) / np.maximum(from_each_event_time(everybody), 1)
    observed = weights @ (1.0 * (event & group))
    expected = (events * share_at_risk).sum(axis=1)
    total = events.sum(axis=1)
    return weighted.ratio(observed * (total - expected), expected * (total - observed))
