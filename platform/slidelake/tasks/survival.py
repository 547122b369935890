"""Predicting the time to an event, with censoring."""

import re
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor
from typing_extensions import override

from slidelake.errors import InputError, counted, some
from slidelake.tasks.classification import Classification
from slidelake.tasks.horizon import CLASSES, Horizon
from slidelake.tasks.metrics import bounds, censored, folds, weighted
from slidelake.tasks.task import Array, Calibration, Columns, Labelled, Task, column, folds_of, numbers, quantile_groups

_FEWEST_EVENTS = 5
_CENSORED_WORDS = re.compile(r"^(0|no?t?|false)\b|alive|living|free|censor", re.IGNORECASE)
_EVENT_WORDS = re.compile(r"^(1:|yes|true)|dead|death|died|deceased|progress|recur|relaps", re.IGNORECASE)
_UNKNOWN_WORDS = re.compile(r"^\W*$|^\[|available|reported|applicable|unknown", re.IGNORECASE)


class Survival(Task):
    """The task of predicting risk. Its columns of targets are the time, and 1 for an event or 0 for censoring."""

    losses: ClassVar = ("hazard", "cox")
    linear_loss: ClassVar = "cox"
    scoring_settings: ClassVar = {"times"}
    tests: ClassVar = {"log_rank_p": "hazard_ratio"}

    kind: Literal["survival"] = "survival"
    loss: Literal["hazard", "cox", "cross_entropy", "mse"] = "hazard"
    intervals: int = Field(4, ge=1, le=100)
    """The number of intervals of the `hazard` loss. Each holds an equal share of the training fold's events."""
    times: tuple[PositiveFloat, ...] = ()
    """When the time-dependent AUC and the Brier score are taken; by default, the quartiles of the event times."""
    horizon: PositiveFloat | None = None
    """Predict only whether the event comes by this time, as two classes."""
    censored: Literal["weight", "drop"] = "weight"
    """What becomes of patients censored before the horizon. PathoHR's way, to drop them, overstates the risk."""
    sensitivity: float | None = Field(None, gt=0, lt=1)
    """At a horizon, the share of events that calls should find."""

    @model_validator(mode="before")
    @classmethod
    def _default_loss(cls, given: Any) -> Any:
        binary = isinstance(given, dict) and given.get("horizon") is not None
        return {"loss": Classification.linear_loss} | given if binary else given

    @model_validator(mode="after")
    def _loss_suits(self) -> Self:
        allowed = Classification.losses if self.horizon else self.losses
        if self.loss not in allowed:
            raise ValueError(f"{'with' if self.horizon else 'without'} a horizon, the loss is {' or '.join(allowed)}")
        if not self.horizon and (self.sensitivity or self.censored == "drop"):
            raise ValueError("the settings sensitivity and censored need a horizon")
        return self

    @property
    @override
    def width(self) -> int:
        return self.intervals if self.loss == "hazard" else 1

    @property
    @override
    def main_metric(self) -> str:
        return "c_index"

    @override
    def separate_pairs(self, targets: Array, columns: Columns) -> int:
        return int(min(targets[:, 1].sum(), len(targets) // 2))

    @override
    def read(self, rows: pa.Table) -> Labelled:
        time = numbers(rows, "time")
        event = _events(column(rows, "event"))
        why = np.select(
            [~np.isfinite(time), time <= 0, np.isnan(event)], ["no time", "time is not positive", "no event status"], ""
        )
        task: Task
        if self.horizon:
            happened = (event == 1) & (time <= self.horizon)
            settings = self.model_dump(include={"loss", "sensitivity"}) | {"classes": CLASSES}
            if self.censored == "weight":
                task = Horizon(**settings, horizon=self.horizon)
                targets = np.column_stack([happened, time, event])
            else:
                task = Classification(**settings)
                targets = 1.0 * happened[:, None]
                why = np.where((why == "") & ~happened & (time < self.horizon), "censored before the horizon", why)
        else:
            event_times = time[(why == "") & (event == 1)]
            quartiles = np.quantile(event_times, [0.25, 0.5, 0.75]) if len(event_times) else np.empty(0)
            times = set(self.times) or {float(f"{quartile:.3g}") for quartile in quartiles}
            task = self.model_copy(update={"times": tuple(sorted(times))})
            targets = np.column_stack([time, event])
        return Labelled(task, targets, [str(reason) or None for reason in why])

    @override
    def describe(self, targets: Array) -> str:
        events = int(targets[:, 1].sum())
        median = np.median(targets[:, 0])
        return f"{counted(events, 'event')} and {len(targets) - events:,} censored, median time {median:.4g}"

    @override
    def strata(self, targets: Array) -> Array:
        time, event = _time_and_event(targets)
        if event.sum() < _FEWEST_EVENTS:
            events = counted(int(event.sum()), "event")
            raise InputError(f"the query gives {events}, but survival needs {_FEWEST_EVENTS}. Is `event` inverted?")
        strata = np.zeros(len(time), int)
        for offset, side in ((0, ~event), (4, event)):
            strata[side] = offset + quantile_groups(time[side], int(np.clip(side.sum() // 10, 1, 4)))
        return strata

    @override
    def calibrate(self, training: Array) -> Calibration:
        time, event = _time_and_event(training)
        ends = np.quantile(time[event] if event.any() else time, np.arange(1, self.intervals + 1) / self.intervals)
        return {"ends": ends.tolist()}

    @override
    def encode(self, targets: Array, calibration: Calibration) -> Array:
        time = targets[:, :1]
        event = targets[:, 1:] == 1
        if self.loss == "cox":  # ranks, which float32 holds exactly
            return np.column_stack([np.unique(time, return_inverse=True)[1].ravel(), event])
        ends = np.array(calibration["ends"])
        starts = np.concatenate([[0], ends[:-1]])
        ended = event & (starts < time) & (time <= ends)
        # Someone censored within an interval has survived that share of it.
        lived = np.where(ends > starts, np.clip((time - starts) / np.maximum(ends - starts, 1e-300), 0, 1), time > ends)
        return np.column_stack([ended, lived * ~ended])

    @override
    def batch_loss(self, outputs: Tensor, encoded: Tensor, weights: Tensor) -> Tensor:
        if self.loss == "hazard":
            ended, lived = encoded.chunk(2, dim=-1)
            zero = outputs.new_zeros(())
            return ((ended * (-outputs).logaddexp(zero) + lived * outputs.logaddexp(zero)).sum(-1) * weights).sum(-1)
        # Breslow's partial likelihood, within the batch.
        risk = outputs.squeeze(-1)
        rank, event = encoded.unbind(-1)
        latest_first, order = (-rank).sort(dim=-1)
        at_risk = risk.masked_fill(weights == 0, -1e4).gather(-1, order).logcumsumexp(-1)
        last_tied = torch.searchsorted(latest_first.contiguous(), (-rank).contiguous(), right=True) - 1
        return ((at_risk.gather(-1, last_tied) - risk) * event * weights).sum(-1)

    @override
    def constant(self, encoded: Array) -> Array:
        if self.loss == "cox":
            return np.zeros(1)
        ended, lived = np.split(encoded.sum(axis=0), 2)
        return bounds.clipped_logit(ended / np.maximum(ended + lived, 1))

    @override
    def finish(
        self, calibration: Calibration, targets: Array, outputs: Array, *, train: Array, validation: Array
    ) -> Calibration:
        calibration = calibration | {"median_risk": float(np.median(self._risk(outputs[train])))}
        if self.loss == "hazard":
            return calibration
        # Breslow's cumulative hazard of the median training patient, at the reported times.
        times, level = np.unique(targets[train, 0], return_inverse=True)
        at_risk = np.bincount(level, _ratio(outputs[train, 0] - calibration["median_risk"]))[::-1].cumsum()[::-1]
        hazard = np.cumsum(np.bincount(level, targets[train, 1]) / at_risk)
        return calibration | {"baseline": censored.step(times, hazard, np.array(self.times), start=0.0).tolist()}

    def _risk(self, outputs: Array) -> Array:
        """Return the risk, which under proportional hazards is the log hazard ratio plus a constant."""
        if self.loss == "cox":
            return outputs[:, 0]
        return np.log(np.logaddexp(0, outputs).cumsum(axis=1) + 1e-300).mean(axis=1)

    def decode(self, outputs: Array, calibration: Calibration) -> Columns:
        """Give the risk relative to the median training patient, so that it means the same for every fit."""
        risk = self._risk(outputs) - calibration["median_risk"]
        if self.loss == "cox":
            hazard = _ratio(risk)[:, None] * calibration["baseline"]
        else:  # constant within an interval
            ends = np.array(calibration["ends"])
            lengths = np.maximum(np.diff(ends, prepend=0), 1e-12)
            spent = np.clip((np.array(self.times)[:, None] - ends) / lengths + 1, 0, 1)
            hazard = np.logaddexp(0, outputs) @ spent.T
        chances = -np.expm1(-hazard)
        return {"prediction": risk, "probabilities": chances, "scores": np.column_stack([risk, chances])}

    @override
    def outcomes(self, targets: Array) -> list[tuple[Array, Array]]:
        return [censored.status_by(*_time_and_event(targets), at) for at in self.times]

    @override
    def metrics(self, weights: Array, targets: Array, columns: Columns) -> dict[str, Array]:
        time, event = _time_and_event(targets)
        fold = folds_of(columns)
        risk, *incidences = columns["scores"].T
        uno_weights = censored.censoring_weights(time, event, time) ** 2 * (time < max(self.times))
        pair_weights = np.stack([np.ones(len(time)), uno_weights])

        def concordance(fold_weights: Array, rows: Array) -> Array:
            return censored.concordance(fold_weights, time[rows], event[rows], risk[rows], pair_weights[:, rows])

        harrell, uno = folds.within(fold, weights, concordance)
        metrics = {"c_index": harrell, "c_index_uno": uno}
        metrics["hazard_ratio"] = censored.hazard_ratio(weights, time, event, columns["prediction"] > 0)
        for number, (at, (case, importance)) in enumerate(zip(self.times, self.outcomes(targets), strict=True)):
            brier = weighted.mean(weights * importance, (case - columns["probabilities"][:, number]) ** 2)
            metrics[f"auc_at_{at:g}"] = folds.auroc(fold, weights, case, incidences[number], importance)
            metrics[f"brier_at_{at:g}"] = np.where(weights @ (importance * ~case) > 0, brier, np.nan)
        return metrics

    @override
    def rows(self, targets: Array | None, columns: Columns) -> dict[str, Any]:
        known = {} if targets is None else {"time": targets[:, 0], "event": targets[:, 1] == 1}
        return known | {
            "prediction": columns["prediction"],
            "predicted_class": np.where(columns["prediction"] > 0, "high risk", "low risk"),
            "probabilities": columns["probabilities"].tolist(),
        }


def _time_and_event(targets: Array) -> tuple[Array, Array]:
    return targets[:, 0], targets[:, 1] == 1


def _ratio(risk: Array) -> Array:
    return np.exp(np.clip(risk, -300, 300))


def _events(values: pa.ChunkedArray) -> Array:
    listed = [None if value != value else value for value in values.to_pylist()]
    distinct = sorted({value for value in listed if value is not None})
    if any(value not in (0, 1) for value in distinct):
        raise InputError(
            f"the column event holds {some(map(repr, distinct))}, but must be 0/1 or true/false, 1 being the event. "
            f"Check which is which, then write `{_recoding(distinct)} AS event`, which makes the rest missing"
        )
    return np.array([np.nan if value is None else float(value) for value in listed])


def _recoding(values: list[Any]) -> str:
    """Guess the SQL that turns these values into 1 and 0. `= 'Dead'` would count the unknown as alive."""
    known = [value for value in values if not _UNKNOWN_WORDS.search(str(value))] or values
    no_event = [value for value in known if _CENSORED_WORDS.search(str(value))]
    others = [value for value in known if value not in no_event]
    event = [value for value in others if _EVENT_WORDS.search(str(value))] or others[-1:]
    no_event = no_event or [value for value in others if value not in event][:1]
    cases = (f"WHEN {_literal(value)} THEN {code}" for code, side in ((1, event), (0, no_event)) for value in side[:5])
    return f"CASE YOUR_COLUMN {' '.join(cases)} END"


def _literal(value: Any) -> str:
    return str(value) if isinstance(value, int | float) else "'" + str(value).replace("'", "''") + "'"
