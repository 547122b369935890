"""A continuous target, also scored as classes at cut-offs, as the HRD paper does."""

import re
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from pydantic import field_validator
from torch import Tensor

from slidelake.errors import InputError
from slidelake.evaluation import weighted
from slidelake.tasks.base import Array, Calibration, Columns, Labelled, Task, logit, numbers, quantile_groups, sigmoid

BINS = 7
_COMPARISON = re.compile(r"([<>]=?)(-?\d+\.?\d*)")
_WORDS = {">": "gt", ">=": "ge", "<": "lt", "<=": "le"}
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
    """Who is predicted to be positive; for tertiles, whoever is nearer the upper cut-off."""
    return beyond(threshold, columns["prediction"], columns[f"cut_{threshold}"][:, :2].mean(axis=1))


class Regression(Task):
    losses: ClassVar = ("mse", "weighted_mse", "unbounded_mse")
    linear_loss: ClassVar = "unbounded_mse"

    kind: Literal["regression"] = "regression"
    loss: Literal["mse", "weighted_mse", "unbounded_mse"] = "mse"
    """The first two pass a sigmoid, so predictions stay within the training range."""
    thresholds: tuple[str, ...] = ()

    @field_validator("thresholds", mode="before")
    @classmethod
    def _written_out(cls, given: Any) -> tuple[str, ...]:
        texts = tuple(
            str(it).replace(" ", "").lower() for it in (given if isinstance(given, list | tuple) else [given])
        )
        for text in texts:
            if text not in ("median", "tertiles") and not _COMPARISON.fullmatch(text):
                raise ValueError(f'{text} is not median, tertiles, or a comparison such as ">42" or ">=42"')
        return texts

    @property
    def main_metric(self) -> str:
        return f"auroc_{threshold_name(self.thresholds[0])}" if self.thresholds else "pearson"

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
        return calibration | {"cuts": {it: self._cuts(it, values) for it in self.thresholds}}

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
        """Predictions shrink to the mean, so also find each threshold's best decision point on validation."""
        predicted, tuned = self._predict(outputs[validation], calibration), {}
        for threshold, cuts in calibration["cuts"].items():
            positive, scored = classes_at(threshold, targets[validation, 0], np.array(cuts))
            candidates = np.unique(np.quantile(predicted, np.linspace(0, 1, 101)))
            called = direction(threshold) * (predicted - candidates[:, None]) > 0
            tuned[threshold] = float(np.mean(cuts))
            if positive.any() and (negative := scored & ~positive).any():
                gain = called[:, positive].mean(axis=1) - called[:, negative].mean(axis=1)
                tuned[threshold] = float(candidates[gain.argmax()])
        return calibration | {"tuned": tuned}

    def _predict(self, outputs: Array, calibration: Calibration) -> Array:
        scaled = outputs[:, 0] if self.loss == "unbounded_mse" else sigmoid(outputs[:, 0])
        return calibration["origin"] + calibration["unit"] * scaled

    def decode(self, outputs: Array, calibration: Calibration) -> Columns:
        """Each threshold's columns are its lower and upper cut-off, and its tuned decision point."""
        cuts = {f"cut_{it}": [*calibration["cuts"][it], calibration["tuned"][it]] for it in self.thresholds}
        cuts["cut_range"] = calibration["range"]
        tiled = {name: np.tile(it, (len(outputs), 1)) for name, it in cuts.items()}
        return {"prediction": self._predict(outputs, calibration), **tiled}

    def metrics(self, weights: Array, targets: Array, columns: Columns) -> dict[str, Array]:
        target, prediction = targets[:, 0], columns["prediction"]
        found: dict[str, Array] = {}
        for threshold in self.thresholds:
            found |= _metrics_at(threshold, weights, target, columns)
        squares = (prediction - target) ** 2
        slope, intercept = weighted.calibration(weights, target, prediction)
        found |= {
            "pearson": weighted.pearson(weights, target, prediction),
            "spearman": weighted.spearman(weights, target, prediction),
            "rmse": np.sqrt(weighted.mean(weights, squares)),
            "mae": weighted.mean(weights, np.abs(prediction - target)),
            "calibration_slope": slope,
            "calibration_intercept": intercept,
            **_binned_rmse(weights, target, squares, *columns["cut_range"].T),
        }
        if "margin" in columns:
            found["coverage"] = weighted.mean(weights, 1.0 * (squares <= columns["margin"] ** 2))
        return found

    def rows(self, targets: Array | None, columns: Columns) -> dict[str, Any]:
        """The classes are at the first threshold."""
        rows = {"prediction": columns["prediction"]} | ({} if targets is None else {"target": targets[:, 0]})
        for threshold in self.thresholds[:1]:
            rows["predicted_class"] = np.where(calls(threshold, columns), "positive", "negative")
            if targets is not None:
                positive, scored = classes_at(threshold, targets[:, 0], columns[f"cut_{threshold}"])
                rows["target_class"] = np.where(scored, np.where(positive, "positive", "negative"), "middle")
        return rows


def _metrics_at(threshold: str, weights: Array, target: Array, columns: Columns) -> dict[str, Array]:
    name, cuts, sign = threshold_name(threshold), columns[f"cut_{threshold}"], direction(threshold)
    positive, scored = classes_at(threshold, target, cuts)
    auroc, auprc = weighted.auroc_auprc(weights, positive, sign * columns["prediction"], among=scored)
    found = {f"auroc_{name}": auroc, f"auprc_{name}": auprc}
    tuned = sign * (columns["prediction"] - cuts[:, 2]) > 0
    for suffix, called in (("", calls(threshold, columns)), ("_tuned", tuned)):
        decided = weighted.decisions(weights, positive, called, scored)
        found |= {f"{key}_{name}{suffix}": decided[key] for key in ("balanced_accuracy", "recall", "precision")}
    return found


def _binned_rmse(weights: Array, target: Array, squares: Array, low: Array, high: Array) -> dict[str, Array]:
    """In equal bins over the training range, the outer two open-ended; and the mean over those that hold anyone."""
    own_bin = np.clip((target - low) * BINS // np.maximum(high - low, 1e-300), 0, BINS - 1)
    members = 1.0 * (own_bin[:, None] == np.arange(BINS))
    each = np.sqrt(weighted.ratio(weights @ (members * squares[:, None]), weights @ members))
    overall = weighted.ratio(np.nansum(each, axis=1), np.isfinite(each).sum(axis=1))
    return {"binned_rmse": overall} | {f"binned_rmse_{number}": values for number, values in enumerate(each.T)}
