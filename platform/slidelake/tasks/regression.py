"""Predicting a continuous target, which is also scored as classes at thresholds, as in the HRD paper."""

import re
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, field_validator, model_validator
from scipy.special import expit
from torch import Tensor
from typing_extensions import override

from slidelake.errors import InputError
from slidelake.tasks.metrics import bounds, decisions, folds, weighted
from slidelake.tasks.task import Array, Bounds, Calibration, Columns, Labelled, Task, folds_of, numbers, quantile_groups

BINS = 7
_COMPARISON = re.compile(r"([<>]=?)(-?\d+\.?\d*)")
_WORDS = {">": "gt", ">=": "ge", "<": "lt", "<=": "le"}
_LOG_ODDS_PER_DEVIATION = 1.7  # with which the logistic curve is nearest to the normal
_SMOOTHING = (0.858, 0.946, 1, 0.946, 0.858)


def threshold_name(threshold: str) -> str:
    """Spell a threshold as it appears in the names of metrics: `>=42` becomes `ge42`."""
    found = _COMPARISON.fullmatch(threshold)
    return _WORDS[found[1]] + found[2] if found else threshold


def direction(threshold: str) -> int:
    """Return 1 where the values above the threshold are positive, and -1 where those below it are."""
    return -1 if threshold.startswith("<") else 1


def _beyond(threshold: str, values: Array, cut: Array) -> Array:
    inclusive = "=" in threshold or threshold == "tertiles"
    return (np.greater_equal if inclusive else np.greater)(direction(threshold) * values, direction(threshold) * cut)


def _classes_at(threshold: str, values: Array, cuts: Array) -> tuple[Array, Array]:
    """Say who is positive, and who is scored at all: tertiles leave out the middle."""
    positive = _beyond(threshold, values, cuts[..., 1])
    return positive, positive | (values <= cuts[..., 0]) | (threshold != "tertiles")


def calls(threshold: str, columns: Columns) -> Array:
    """Say who is called positive. Predictions shrink to the mean, so the fit's own decision point is used."""
    return direction(threshold) * (columns["prediction"] - columns[f"cut_{threshold}"][:, 2]) > 0


class Regression(Task):
    """The task of predicting a number, which is its one column of targets."""

    losses: ClassVar = ("mse", "weighted_mse", "unbounded_mse")
    linear_loss: ClassVar = "unbounded_mse"
    scoring_settings: ClassVar = {"thresholds", "sensitivity"}

    kind: Literal["regression"] = "regression"
    loss: Literal["mse", "weighted_mse", "unbounded_mse"] = "mse"
    """The first two pass a sigmoid, so predictions stay within the training range."""
    thresholds: tuple[str, ...] = ()
    sensitivity: float | None = Field(None, gt=0, lt=1)
    """The share of positives that calls should find. By default it is the same as of negatives."""

    @field_validator("thresholds", mode="before")
    @classmethod
    def _written_out(cls, given: Any) -> tuple[str, ...]:
        listed = given if isinstance(given, list | tuple) else [given]
        texts = [str(threshold).replace(" ", "").lower() for threshold in listed]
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
    @override
    def main_metric(self) -> str:
        return f"auroc_{threshold_name(self.thresholds[0])}" if self.thresholds else "pearson"

    @override
    def separate_pairs(self, targets: Array, columns: Columns) -> int:
        for threshold in self.thresholds[:1]:
            positive, scored = _classes_at(threshold, targets[:, 0], columns[f"cut_{threshold}"])
            return int(np.bincount(positive, scored, 2).min())
        return len(targets) // 2

    @override
    def read(self, rows: pa.Table) -> Labelled:
        values = numbers(rows, "target")
        return Labelled(self, values[:, None], [None if np.isfinite(value) else "no target" for value in values])

    @override
    def describe(self, targets: Array) -> str:
        low, median, high = np.quantile(targets, [0, 0.5, 1])
        counts = ""
        for threshold in self.thresholds:
            if match := _COMPARISON.fullmatch(threshold):
                counts += f", {_beyond(threshold, targets[:, 0], np.array(float(match[2]))).sum():,} {threshold}"
        return f"target from {low:.4g} to {high:.4g}, median {median:.4g}{counts}"

    @override
    def strata(self, targets: Array) -> Array:
        if np.ptp(targets) == 0:
            raise InputError("every patient has the same target, so there is nothing to learn. Check the query")
        return quantile_groups(targets[:, 0], int(np.clip(len(targets) // 10, 1, 10)))

    def _cuts(self, threshold: str, values: Array) -> list[float]:
        if found := _COMPARISON.fullmatch(threshold):
            return [float(found[2])] * 2
        return np.percentile(values, [50, 50] if threshold == "median" else [33, 66]).tolist()

    @override
    def calibrate(self, training: Array) -> Calibration:
        values = training[:, 0]
        origin, unit = (values.mean(), values.std()) if self.loss == "unbounded_mse" else (values.min(), np.ptp(values))
        calibration = {"origin": float(origin), "unit": float(unit) or 1.0, "range": [values.min(), values.max()]}
        if self.loss == "weighted_mse":  # by the inverse of the smoothed density of the targets
            counts, edges = np.histogram(values, "auto")
            density = np.maximum(np.convolve(counts, _SMOOTHING)[2:-2], 1)
            weights = len(values) / density / (counts / density).sum()
            calibration |= {"edges": edges[1:-1].tolist(), "weights": weights.tolist()}
        return calibration

    @override
    def encode(self, targets: Array, calibration: Calibration) -> Array:
        bins = np.searchsorted(calibration.get("edges", []), targets[:, 0], side="right")
        weights = np.array(calibration.get("weights", [1.0]))[bins]
        return np.column_stack([(targets[:, 0] - calibration["origin"]) / calibration["unit"], weights])

    @override
    def batch_loss(self, outputs: Tensor, encoded: Tensor, weights: Tensor) -> Tensor:
        predicted = outputs if self.loss == "unbounded_mse" else outputs.sigmoid()
        return ((predicted.squeeze(-1) - encoded[..., 0]).square() * (encoded[..., 1] * weights)).sum(-1)

    @override
    def constant(self, encoded: Array) -> Array:
        centre = np.average(encoded[:, :1], axis=0, weights=encoded[:, 1])
        return centre if self.loss == "unbounded_mse" else bounds.clipped_logit(centre)

    def finish(
        self, calibration: Calibration, targets: Array, outputs: Array, *, train: Array, validation: Array
    ) -> Calibration:
        """Fit each threshold's cut-offs, its point to call at, and the line from a prediction to its log odds."""
        target = targets[:, 0]
        prediction = self._predict(outputs, calibration)
        error = np.sqrt(np.mean((target - prediction)[validation] ** 2)) or calibration["unit"]
        fitted: Calibration = {"cuts": {}, "tuned": {}, "platt": []}
        for threshold in self.thresholds:
            cuts = self._cuts(threshold, target[np.union1d(train, validation)])
            sign = direction(threshold)
            positive, scored = _classes_at(threshold, target, np.array(cuts))
            rows, importance = decisions.calibration_set(positive, 1.0 * scored, train=train, validation=validation)
            point = decisions.decision_point(sign * prediction[rows], positive[rows], importance, self.sensitivity)
            # The log odds that normal errors would give are where Platt's scaling starts.
            middle = float(np.mean(cuts))
            steepness = sign * _LOG_ODDS_PER_DEVIATION / error
            intercept, slope = decisions.fit_platt(steepness * (prediction[rows] - middle), positive[rows], importance)
            fitted["cuts"][threshold] = cuts
            fitted["tuned"][threshold] = middle if point is None else sign * point
            fitted["platt"].append([intercept - slope * steepness * middle, slope * steepness])
        return calibration | fitted

    def _predict(self, outputs: Array, calibration: Calibration) -> Array:
        scaled = outputs[:, 0] if self.loss == "unbounded_mse" else expit(outputs[:, 0])
        return calibration["origin"] + calibration["unit"] * scaled

    def decode(self, outputs: Array, calibration: Calibration) -> Columns:
        """Predict. Each threshold's `cut_` columns are its lower and upper cut-off, and its tuned decision point."""
        cuts = {f"cut_{name}": [*calibration["cuts"][name], calibration["tuned"][name]] for name in self.thresholds}
        cuts["cut_range"] = calibration["range"]
        tiled = {name: np.broadcast_to(values, (len(outputs), len(values))) for name, values in cuts.items()}
        prediction = self._predict(outputs, calibration)
        probabilities = decisions.apply_platt(prediction[:, None], calibration["platt"])
        return {"prediction": prediction, "scores": prediction[:, None], "probabilities": probabilities, **tiled}

    @override
    def metrics(self, weights: Array, targets: Array, columns: Columns) -> dict[str, Array]:
        target = targets[:, 0]
        prediction = columns["prediction"]
        scores = columns["scores"][:, 0]
        metrics: dict[str, Array] = {}
        for threshold, probability in zip(self.thresholds, columns["probabilities"].T, strict=True):
            metrics |= _metrics_at(threshold, weights, target, columns, probability)
        squares = (prediction - target) ** 2
        fold = folds_of(columns)
        slope, intercept = weighted.calibration(weights, target, prediction)
        metrics |= {
            "pearson": folds.within(fold, weights, lambda part, at: weighted.pearson(part, target[at], scores[at])),
            "spearman": folds.within(fold, weights, lambda part, at: weighted.spearman(part, target[at], scores[at])),
            "rmse": np.sqrt(weighted.mean(weights, squares)),
            "mae": weighted.mean(weights, np.abs(prediction - target)),
            "calibration_slope": slope,
            "calibration_intercept": intercept,
            **_binned_rmse(weights, target, squares, *columns["cut_range"].T),
        }
        if "low" in columns:
            covered = (columns["low"] <= target) & (target <= columns["high"])
            metrics["coverage"] = weighted.mean(weights * np.isfinite(columns["low"]), 1.0 * covered)
        return metrics

    @override
    def errors(self, targets: Array, columns: Columns) -> Array:
        squares = (targets - columns["prediction"][:, None]) ** 2
        return squares - squares.mean()

    @override
    def fit_bounds(self, targets: Array, columns: Columns, patients: int) -> Bounds:
        return [bounds.fit_interval(columns["prediction"], targets[:, 0], patients)]

    def bounds(self, columns: Columns, fitted: Bounds) -> Columns:
        """Return the prediction interval, which stays within the range of the training targets."""
        prediction = columns["prediction"]
        if (interval := fitted[0]) is None:
            return dict.fromkeys(["low", "high"], np.full(len(prediction), np.nan))
        limits = (-np.inf, np.inf) if interval.get("open") else columns["cut_range"].T
        low, high = bounds.apply_interval(prediction, interval, *limits)
        return {"low": low, "high": high}

    def rows(self, targets: Array | None, columns: Columns) -> dict[str, Any]:
        """Return the columns of the `predictions` relation, with the classes at the first threshold."""
        rows: dict[str, Any] = {name: columns[name] for name in ("prediction", "low", "high") if name in columns}
        rows |= {} if targets is None else {"target": targets[:, 0]}
        for threshold in self.thresholds[:1]:
            rows["probabilities"] = columns["probabilities"].tolist()
            rows["predicted_class"] = np.where(calls(threshold, columns), "positive", "negative")
            if targets is not None:
                positive, scored = _classes_at(threshold, targets[:, 0], columns[f"cut_{threshold}"])
                rows["target_class"] = np.where(scored, np.where(positive, "positive", "negative"), "middle")
        return rows


def _metrics_at(
    threshold: str, weights: Array, target: Array, columns: Columns, probability: Array
) -> dict[str, Array]:
    name = threshold_name(threshold)
    cuts = columns[f"cut_{threshold}"]
    positive, scored = _classes_at(threshold, target, cuts)
    ranking = folds_of(columns), weights, positive, direction(threshold) * columns["scores"][:, 0], scored
    metrics = {f"auroc_{name}": folds.auroc(*ranking), f"auprc_{name}": folds.average_precision(*ranking)}
    weights = weights * scored
    # The HRD paper applies the threshold itself to the prediction; for tertiles, the nearer cut-off wins.
    as_in_paper = _beyond(threshold, columns["prediction"], cuts[:, :2].mean(axis=1))
    for suffix, called in (("", as_in_paper), ("_tuned", calls(threshold, columns))):
        decided = weighted.decisions(weights, positive, called)
        metrics |= {f"{key}_{name}{suffix}": decided[key] for key in ("balanced_accuracy", "recall", "precision")}
    return metrics | {f"brier_{name}": weighted.mean(weights, (positive - probability) ** 2)}


def _binned_rmse(weights: Array, target: Array, squares: Array, low: Array, high: Array) -> dict[str, Array]:
    """Compute the RMSE in equal bins over the training range, the outer two open-ended, and its mean over them."""
    bins = np.clip((target - low) * BINS // np.maximum(high - low, 1e-300), 0, BINS - 1)
    in_bin = 1.0 * (bins[:, None] == np.arange(BINS))
    by_bin = np.sqrt(weighted.ratio(weights @ (in_bin * squares[:, None]), weights @ in_bin))
    overall = weighted.ratio(np.nansum(by_bin, axis=1), np.isfinite(by_bin).sum(axis=1))
    return {"binned_rmse": overall} | {f"binned_rmse_{number}": values for number, values in enumerate(by_bin.T)}
