"""A continuous target, also scored as classes at cut-offs, as the HRD paper does."""

import re
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from slidelake.errors import InputError
from slidelake.tasks.metrics import bounds, decisions, folds, weighted
from slidelake.tasks.task import (
    Array,
    Bounds,
    Calibration,
    Columns,
    Labelled,
    Task,
    folds_of,
    logit,
    numbers,
    quantile_groups,
    sigmoid,
)

BINS = 7
_COMPARISON = re.compile(r"([<>]=?)(-?\d+\.?\d*)")
_WORDS = {">": "gt", ">=": "ge", "<": "lt", "<=": "le"}
_LOG_ODDS_PER_DEVIATION = 1.7  # with which the logistic curve is nearest to the normal
_SMOOTHING = (0.858, 0.946, 1, 0.946, 0.858)


def threshold_name(threshold: str) -> str:
    found = _COMPARISON.fullmatch(threshold)
    return _WORDS[found[1]] + found[2] if found else threshold


def direction(threshold: str) -> int:
    return -1 if threshold.startswith("<") else 1


def beyond(threshold: str, values: Array, cut: Array) -> Array:
    inclusive = "=" in threshold or threshold == "tertiles"
    return (np.greater_equal if inclusive else np.greater)(direction(threshold) * values, direction(threshold) * cut)


def classes_at(threshold: str, values: Array, cuts: Array) -> tuple[Array, Array]:
    """Who is positive, and who is scored at all: tertiles leave out the middle."""
    positive = beyond(threshold, values, cuts[..., 1])
    return positive, positive | (values <= cuts[..., 0]) | (threshold != "tertiles")


def calls(threshold: str, columns: Columns) -> Array:
    """Who is called positive. Predictions shrink to the mean, so the call is made at the fit's decision point."""
    return direction(threshold) * (columns["prediction"] - columns[f"cut_{threshold}"][:, 2]) > 0


class Regression(Task):
    losses: ClassVar = ("mse", "weighted_mse", "unbounded_mse")
    linear_loss: ClassVar = "unbounded_mse"
    scoring_settings: ClassVar = {"thresholds", "sensitivity"}

    kind: Literal["regression"] = "regression"
    loss: Literal["mse", "weighted_mse", "unbounded_mse"] = "mse"
    """The first two pass a sigmoid, so predictions stay within the training range."""
    thresholds: tuple[str, ...] = ()
    sensitivity: float | None = Field(None, gt=0, lt=1)
    """The share of positives that calls should find. By default they have the best balanced accuracy."""

    @field_validator("thresholds", mode="before")
    @classmethod
    def _written_out(cls, given: Any) -> tuple[str, ...]:
        texts = tuple(
            str(it).replace(" ", "").lower() for it in (given if isinstance(given, list | tuple) else [given])
        )
        for text in texts:
            if text not in ("median", "tertiles") and not _COMPARISON.fullmatch(text):
                raise ValueError(f'{text} is not median, tertiles, or a comparison such as ">42" or ">=42"')
        return tuple(dict.fromkeys(texts))

    @model_validator(mode="after")
    def _has_positives(self) -> Self:
        if self.sensitivity and not self.thresholds:
            raise ValueError('sensitivity needs a threshold that says who is positive, such as thresholds: [">42"]')
        return self

    @property
    def main_metric(self) -> str:
        return f"auroc_{threshold_name(self.thresholds[0])}" if self.thresholds else "pearson"

    def separate_pairs(self, targets: Array, columns: Columns) -> int:
        for threshold in self.thresholds[:1]:
            positive, scored = classes_at(threshold, targets[:, 0], columns[f"cut_{threshold}"])
            return int(np.bincount(positive, scored, 2).min())
        return len(targets) // 2

    def read(self, rows: pa.Table) -> Labelled:
        values = numbers(rows, "target")
        return Labelled(self, values[:, None], [None if np.isfinite(it) else "no target" for it in values])

    def describe(self, targets: Array) -> str:
        low, median, high = np.quantile(targets, [0, 0.5, 1])
        fixed = [(it, self._cuts(it, targets[:, 0])) for it in self.thresholds if _COMPARISON.fullmatch(it)]
        counts = "".join(f", {beyond(it, targets[:, 0], np.array(cuts[1])).sum():,} {it}" for it, cuts in fixed)
        return f"target from {low:.4g} to {high:.4g}, median {median:.4g}{counts}"

    def strata(self, targets: Array) -> Array:
        if np.ptp(targets) == 0:
            raise InputError("every patient has the same target, so there is nothing to learn. Check the query")
        return quantile_groups(targets[:, 0], int(np.clip(len(targets) // 10, 1, 10)))

    def _cuts(self, threshold: str, values: Array) -> list[float]:
        if found := _COMPARISON.fullmatch(threshold):
            return [float(found[2])] * 2
        return np.percentile(values, [50, 50] if threshold == "median" else [33, 66]).tolist()

    def calibrate(self, training: Array) -> Calibration:
        values, bounded = training[:, 0], self.loss != "unbounded_mse"
        origin, unit = (values.min(), np.ptp(values)) if bounded else (values.mean(), values.std())
        calibration = {"origin": float(origin), "unit": float(unit) or 1.0, "range": [values.min(), values.max()]}
        if self.loss == "weighted_mse":  # by the inverse of the smoothed density of the targets
            counts, edges = np.histogram(values, "auto")
            density = np.maximum(np.convolve(counts, _SMOOTHING)[2:-2], 1)
            weights = len(values) / density / (counts / density).sum()
            calibration |= {"edges": edges[1:-1].tolist(), "weights": weights.tolist()}
        return calibration

    def encode(self, targets: Array, calibration: Calibration) -> Array:
        bins = np.searchsorted(calibration.get("edges", []), targets[:, 0], side="right")
        weights = np.array(calibration.get("weights", [1.0]))[bins]
        return np.column_stack([(targets[:, 0] - calibration["origin"]) / calibration["unit"], weights])

    def batch_loss(self, outputs: Tensor, encoded: Tensor, weights: Tensor) -> Tensor:
        predicted = outputs if self.loss == "unbounded_mse" else outputs.sigmoid()
        return ((predicted.squeeze(-1) - encoded[..., 0]).square() * (encoded[..., 1] * weights)).sum(-1)

    def constant(self, encoded: Array) -> Array:
        centre = np.average(encoded[:, :1], axis=0, weights=encoded[:, 1])
        return centre if self.loss == "unbounded_mse" else logit(centre)

    def finish(
        self, calibration: Calibration, targets: Array, outputs: Array, *, train: Array, validation: Array
    ) -> Calibration:
        """For each threshold: its cut-offs, the point to call at, and the line from a prediction to its log odds."""
        target, prediction = targets[:, 0], self._predict(outputs, calibration)
        error = np.sqrt(np.mean((target - prediction)[validation] ** 2)) or calibration["unit"]
        found: Calibration = {"cuts": {}, "tuned": {}, "platt": []}
        for threshold in self.thresholds:
            cuts, sign = self._cuts(threshold, target[np.union1d(train, validation)]), direction(threshold)
            positive, scored = classes_at(threshold, target, np.array(cuts))
            own, importance = decisions.calibration_set(positive, 1.0 * scored, train=train, validation=validation)
            point = decisions.decision_point(sign * prediction[own], positive[own], importance, self.sensitivity)
            # The log odds that normal errors would give are where Platt's scaling starts.
            middle, steepness = float(np.mean(cuts)), sign * _LOG_ODDS_PER_DEVIATION / error
            intercept, slope = decisions.fit_platt(steepness * (prediction[own] - middle), positive[own], importance)
            found["cuts"][threshold] = cuts
            found["tuned"][threshold] = middle if point is None else sign * point
            found["platt"].append([intercept - slope * steepness * middle, slope * steepness])
        return calibration | found

    def _predict(self, outputs: Array, calibration: Calibration) -> Array:
        scaled = outputs[:, 0] if self.loss == "unbounded_mse" else sigmoid(outputs[:, 0])
        return calibration["origin"] + calibration["unit"] * scaled

    def decode(self, outputs: Array, calibration: Calibration) -> Columns:
        """Each threshold's columns are its lower and upper cut-off, and its tuned decision point."""
        cuts = {f"cut_{it}": [*calibration["cuts"][it], calibration["tuned"][it]] for it in self.thresholds}
        cuts["cut_range"] = calibration["range"]
        tiled = {name: np.broadcast_to(values, (len(outputs), len(values))) for name, values in cuts.items()}
        prediction = self._predict(outputs, calibration)
        probabilities = decisions.apply_platt(prediction[:, None], calibration["platt"])
        return {"prediction": prediction, "scores": prediction[:, None], "probabilities": probabilities, **tiled}

    def metrics(self, weights: Array, targets: Array, columns: Columns) -> dict[str, Array]:
        target, prediction, scores = targets[:, 0], columns["prediction"], columns["scores"][:, 0]
        found: dict[str, Array] = {}
        for threshold, probability in zip(self.thresholds, columns["probabilities"].T, strict=True):
            found |= _metrics_at(threshold, weights, target, columns, probability)
        squares, fold = (prediction - target) ** 2, folds_of(columns)
        slope, intercept = weighted.calibration(weights, target, prediction)
        found |= {
            "pearson": folds.within(fold, weights, lambda own, at: weighted.pearson(own, target[at], scores[at])),
            "spearman": folds.within(fold, weights, lambda own, at: weighted.spearman(own, target[at], scores[at])),
            "rmse": np.sqrt(weighted.mean(weights, squares)),
            "mae": weighted.mean(weights, np.abs(prediction - target)),
            "calibration_slope": slope,
            "calibration_intercept": intercept,
            **_binned_rmse(weights, target, squares, *columns["cut_range"].T),
        }
        if "low" in columns:
            covered = (columns["low"] <= target) & (target <= columns["high"])
            found["coverage"] = weighted.mean(weights * np.isfinite(columns["low"]), 1.0 * covered)
        return found

    def errors(self, targets: Array, columns: Columns) -> Array:
        squares = (targets - columns["prediction"][:, None]) ** 2
        return squares - squares.mean()

    def fit_bounds(self, targets: Array, columns: Columns, patients: int) -> Bounds:
        return [bounds.fit_interval(columns["prediction"], targets[:, 0], patients)]

    def bounds(self, columns: Columns, fitted: Bounds) -> Columns:
        """The prediction interval, which stays within the range of the training targets."""
        prediction = columns["prediction"]
        if (interval := fitted[0]) is None:
            return dict.fromkeys(["low", "high"], np.full(len(prediction), np.nan))
        limits = (-np.inf, np.inf) if interval.get("open") else columns["cut_range"].T
        low, high = bounds.apply_interval(prediction, interval, *limits)
        return {"low": low, "high": high}

    def rows(self, targets: Array | None, columns: Columns) -> dict[str, Any]:
        """The classes are at the first threshold."""
        rows: dict[str, Any] = {name: columns[name] for name in ("prediction", "low", "high") if name in columns}
        rows |= {} if targets is None else {"target": targets[:, 0]}
        for threshold in self.thresholds[:1]:
            rows["probabilities"] = columns["probabilities"].tolist()
            rows["predicted_class"] = np.where(calls(threshold, columns), "positive", "negative")
            if targets is not None:
                positive, scored = classes_at(threshold, targets[:, 0], columns[f"cut_{threshold}"])
                rows["target_class"] = np.where(scored, np.where(positive, "positive", "negative"), "middle")
        return rows


def _metrics_at(
    threshold: str, weights: Array, target: Array, columns: Columns, probability: Array
) -> dict[str, Array]:
    name, cuts = threshold_name(threshold), columns[f"cut_{threshold}"]
    positive, scored = classes_at(threshold, target, cuts)
    ranking = folds_of(columns), weights, positive, direction(threshold) * columns["scores"][:, 0], scored
    found = {f"auroc_{name}": folds.auroc(*ranking), f"auprc_{name}": folds.average_precision(*ranking)}
    weights = weights * scored
    # The HRD paper applies the threshold itself to the prediction; for tertiles, the nearer cut-off wins.
    as_in_paper = beyond(threshold, columns["prediction"], cuts[:, :2].mean(axis=1))
    for suffix, called in (("", as_in_paper), ("_tuned", calls(threshold, columns))):
        decided = weighted.decisions(weights, positive, called)
        found |= {f"{key}_{name}{suffix}": decided[key] for key in ("balanced_accuracy", "recall", "precision")}
    return found | {f"brier_{name}": weighted.mean(weights, (positive - probability) ** 2)}


def _binned_rmse(weights: Array, target: Array, squares: Array, low: Array, high: Array) -> dict[str, Array]:
    """In equal bins over the training range, the outer two open-ended; and the mean over those that hold anyone."""
    own_bin = np.clip((target - low) * BINS // np.maximum(high - low, 1e-300), 0, BINS - 1)
    members = 1.0 * (own_bin[:, None] == np.arange(BINS))
    each = np.sqrt(weighted.ratio(weights @ (members * squares[:, None]), weights @ members))
    overall = weighted.ratio(np.nansum(each, axis=1), np.isfinite(each).sum(axis=1))
    return {"binned_rmse": overall} | {f"binned_rmse_{number}": values for number, values in enumerate(each.T)}
