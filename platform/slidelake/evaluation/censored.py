"""Metrics of survival predictions, weighted as in `weighted`. A higher risk means an earlier event."""

import math
from typing import Literal

import numpy as np

from slidelake.evaluation import weighted
from slidelake.evaluation.weighted import Array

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


def step(times: Array, values: Array, at: Array | float, *, start: float) -> Array:
    return np.concatenate([[start], values])[np.searchsorted(times, at, side="right")]


def censoring_weights(time: Array, event: Array, at: Array | float) -> Array:
    """1 ÷ the chance of still being followed at `at`; 0 once nobody is."""
    times, followed, _ = kaplan_meier(time, ~event, first=event)
    chance = step(times, followed, at, start=1.0)
    return np.divide(1, chance, out=np.zeros_like(chance, float), where=chance > 0)


def concordance(weights: Array, time: Array, event: Array, risk: Array, *, until: float) -> tuple[Array, Array]:
    """Harrell's C-index, and Uno's over the events before `until`."""
    importance = np.stack([np.ones(len(time)), censoring_weights(time, event, time) ** 2 * (time < until)])
    agreeing, comparable = np.zeros((2, 2, len(weights)))
    events, narrow = np.flatnonzero(event), weights.astype(np.float32)
    for start in range(0, len(events), _EVENTS_AT_ONCE):
        own = events[start : start + _EVENTS_AT_ONCE]
        outlives = (time[:, None] > time[own]) | ((time[:, None] == time[own]) & ~event[:, None])
        agrees = outlives * (0.5 + 0.5 * np.sign(risk[own] - risk[:, None]))
        for total, pairs in ((agreeing, agrees), (comparable, outlives)):
            total += importance[:, own] @ (weights[:, own] * (narrow @ pairs.astype(np.float32))).T
    harrell, uno = weighted.ratio(agreeing, comparable)
    return harrell, uno


def auc_brier(weights: Array, time: Array, event: Array, incidence: Array, *, at: float) -> tuple[Array, Array]:
    """The cumulative/dynamic AUC and the Brier score of the predicted chance of an event by `at`."""
    case, control = event & (time <= at), time > at
    importance = case * censoring_weights(time, event, time) + control * censoring_weights(time, event, at)
    auc, _ = weighted.auroc_auprc(weights * importance, case, incidence, among=case | control)
    brier = weighted.mean(weights, importance * (case - incidence) ** 2)
    return auc, np.where(weights @ control > 0, brier, np.nan)


def log_rank(weights: Array, time: Array, event: Array, group: Array) -> tuple[Array, Array]:
    """The p-value that `group` and the rest differ, and the ratio of their observed to expected events."""
    event_times, everybody = np.unique(time[event]), np.ones_like(event)

    def from_each_event_time(among: Array, side: Literal["left", "right"] = "right") -> Array:
        """The weight of those whose time is that one or later; with `left`, only later."""
        latest_first, totals = weighted.running_totals(weights, -time, among)
        return totals.take(np.searchsorted(latest_first, -event_times, side), axis=1)

    everyone, events = (
        from_each_event_time(everybody),
        from_each_event_time(event) - from_each_event_time(event, "left"),
    )
    observed, part = weights @ (1.0 * (event & group)), from_each_event_time(group) / np.maximum(everyone, 1)
    expected, total = (events * part).sum(axis=1), events.sum(axis=1)
    variance = (events * part * (1 - part) * (everyone - events) / np.maximum(everyone - 1, 1)).sum(axis=1)
    chi_square = weighted.ratio((observed - expected) ** 2, variance)
    hazard_ratio = weighted.ratio(observed * (total - expected), expected * (total - observed))
    return np.array([math.erfc(math.sqrt(value / 2)) for value in chi_square]), hazard_ratio
