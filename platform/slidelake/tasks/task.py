"""The interface of a task."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from torch import Tensor

from slidelake._util.settings import Settings
from slidelake.errors import InputError
from slidelake.tasks.metrics import bounds
from slidelake.tasks.metrics.resampling import Scale
from slidelake.tasks.metrics.weighted import Array

Calibration = dict[str, Any]
"""What a fit learned from its own patients besides weights: scaling, bins and cut-offs. Plain JSON."""
Columns = dict[str, Array]
"""A row per patient: `prediction`, `probabilities`, the `scores` that are ranked, and the fit's cut-offs as `cut_...`.

Where the rows come from several fits, `fold` says which may be ranked against each other.
"""
Bounds = list[dict[str, Any] | None]
"""What held-out predictions showed of how far off one may be. Plain JSON."""


@dataclass(frozen=True)
class Labelled:
    """The targets that a task read from a study's query."""

    task: Task  # The task, with whatever the data decide filled in, such as the classes.
    targets: Array  # (patients, columns)
    left_out: list[str | None]  # For each patient, why they cannot be used, or None.


class Task(Settings):
    """A kind of target, with its loss, calibration and metrics. `targets` is always (patients, columns)."""

    losses: ClassVar[tuple[str, ...]]
    linear_loss: ClassVar[str]
    scoring_settings: ClassVar[set[str]]
    """The names of the settings that have no effect on a fit's weights."""
    tests: ClassVar[dict[str, str]] = {}
    """The names of p-values, each with the ratio that it tests against 1."""
    loss: str

    def read(self, rows: pa.Table) -> Labelled:
        """Read the targets from the result of a study's query."""
        raise NotImplementedError

    def describe(self, targets: Array) -> str:
        """Summarise the targets in a phrase for the user."""
        raise NotImplementedError

    def strata(self, targets: Array) -> Array:
        """Give each patient a stratum. The folds should share each stratum evenly."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        """The number of outputs of the model's head."""
        return 1

    @property
    def main_metric(self) -> str:
        """The name of the metric that configurations are compared by. Higher is better."""
        raise NotImplementedError

    def separate_pairs(self, targets: Array, columns: Columns) -> int:
        """Count the pairs that the main metric can compare, if no patient is in two of them."""
        raise NotImplementedError

    def importance(self, targets: Array) -> Array:
        """Return how much each patient counts when these patients are scored together."""
        return np.ones(len(targets))

    def calibrate(self, training: Array) -> Calibration:
        """Learn from the training fold's targets what `encode` needs, such as their scale."""
        return {}

    def encode(self, targets: Array, calibration: Calibration) -> Array:
        """Turn targets into the form that `batch_loss` takes."""
        return targets

    def batch_loss(self, outputs: Tensor, encoded: Tensor, weights: Tensor) -> Tensor:
        """Compute each batch's loss: (..., bags, width), (..., bags, columns) and (..., bags) to (...).

        A batch's weights sum to 1, and those of its padding are 0.
        """
        raise NotImplementedError

    def constant(self, encoded: Array) -> Array:
        """Return the best outputs that ignore the slide: the trivial predictor, and the head's first bias."""
        raise NotImplementedError

    def finish(
        self, calibration: Calibration, targets: Array, outputs: Array, *, train: Array, validation: Array
    ) -> Calibration:
        """Add what scoring needs: cut-offs, and whatever comes from the trained model's outputs."""
        return calibration

    def decode(self, outputs: Array, calibration: Calibration) -> Columns:
        """Turn the head's outputs, (patients, width), into predictions."""
        raise NotImplementedError

    def metrics(self, weights: Array, targets: Array, columns: Columns) -> dict[str, Array]:
        """Compute each metric under each row of `weights`, which is (weightings, patients)."""
        raise NotImplementedError

    def outcomes(self, targets: Array) -> list[tuple[Array, Array]]:
        """Return, for each column of `probabilities`, to whom it happened and each patient's importance."""
        raise NotImplementedError

    def errors(self, targets: Array, columns: Columns) -> Array:
        """Return each patient's weighted squared errors less their mean, as (patients, columns)."""
        happened, importance = np.transpose(self.outcomes(targets), (1, 2, 0))
        squares = (happened - columns["probabilities"]) ** 2
        return importance * (squares - (importance * squares).mean(axis=0))

    def fit_bounds(self, targets: Array, columns: Columns, patients: int) -> Bounds:
        """Learn the bounds from held-out predictions. With several seeds there are more rows than `patients`."""
        pairs = zip(columns["probabilities"].T, self.outcomes(targets), strict=True)
        return [bounds.fit_band(probability, *outcome, patients) for probability, outcome in pairs]

    def bounds(self, columns: Columns, fitted: Bounds) -> Columns:
        """Return `low` and `high` of the prediction, or `low_probabilities` and `high_probabilities`."""
        ends = [bounds.apply_band(*pair) for pair in zip(columns["probabilities"].T, fitted, strict=True)]
        low, high = np.transpose(ends, (1, 2, 0))
        return {"low_probabilities": low, "high_probabilities": high}

    def rows(self, targets: Array | None, columns: Columns) -> dict[str, Any]:
        """Return the task's columns of the `predictions` relation. New patients have no `targets`."""
        raise NotImplementedError


def scale_of(metric: str) -> Scale:
    """Return the range of values that a metric can take, from its name."""
    if metric in ("pearson", "spearman"):
        return "correlation"
    if metric.startswith(("rmse", "mae", "binned_rmse")):
        return "error"
    if metric == "hazard_ratio":
        return "ratio"
    return "any" if metric.startswith("calibration_") else "share"


def is_error(metric: str) -> bool:
    """Say whether a metric is an error, which varies less with the accidents of training than a ranking does."""
    return metric.startswith(("rmse", "mae", "binned_rmse", "brier", "coverage"))


def folds_of(columns: Columns) -> Array:
    """Return each row's fold, which is 0 where all rows come from one fit."""
    return columns.get("fold", np.zeros(len(columns["prediction"]), int))


def take(columns: Columns, rows: Array) -> Columns:
    """Select the same rows from every column."""
    return {name: values[rows] for name, values in columns.items()}


def ensemble(fits: list[Columns]) -> Columns:
    """Combine several fits' predictions for the same patients: the median of cut-offs, and the mean of the rest."""
    return {
        name: (np.median if name.startswith("cut_") else np.mean)([columns[name] for columns in fits], axis=0)
        for name in fits[0]
    }


def column(rows: pa.Table, name: str) -> pa.ChunkedArray:
    """Return a column of the query's result, or tell the user how to add it."""
    if name not in rows.column_names:
        raise InputError(f"the query gives no column named {name}. Write `SELECT cohort, patient, ... AS {name}`")
    return rows[name]


def numbers(rows: pa.Table, name: str) -> Array:
    """Return a numeric column of the query's result as float64, with NaN for what is missing."""
    values = column(rows, name)
    if values.null_count == len(values):
        return np.full(len(values), np.nan)
    if not any(test(values.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)):
        raise InputError(
            f"the column {name} holds values such as {values.drop_null()[0].as_py()!r}, which are not numbers. "
            f"Look at the column, then write `TRY_CAST(... AS DOUBLE) AS {name}`, which makes the rest missing"
        )
    return values.cast(pa.float64(), safe=False).to_numpy()


def quantile_groups(values: Array, count: int) -> Array:
    """Number each value by which of `count` equally large groups it falls in, from the lowest."""
    return np.searchsorted(np.quantile(values, np.arange(1, count) / count), values) if len(values) else values
