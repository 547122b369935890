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

Array = np.ndarray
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
    task: Task
    """With whatever the data decide, such as the classes, filled in."""
    targets: Array
    """(patients, columns)"""
    left_out: list[str | None]
    """Why, for each patient who cannot be used."""


class Task(Settings):
    losses: ClassVar[tuple[str, ...]]
    linear_loss: ClassVar[str]
    scoring_settings: ClassVar[set[str]]
    """Those that have no effect on a fit's weights."""
    tests: ClassVar[dict[str, str]] = {}
    """The names of p-values, each with the ratio that it tests against 1."""
    loss: str

    def read(self, rows: pa.Table) -> Labelled:
        """Targets from the result of a study's query."""
        raise NotImplementedError

    def describe(self, targets: Array) -> str:
        raise NotImplementedError

    def strata(self, targets: Array) -> Array:
        """Groups that folds should share evenly."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        return 1

    @property
    def main_metric(self) -> str:
        """Higher is better."""
        raise NotImplementedError

    def separate_pairs(self, targets: Array, columns: Columns) -> int:
        """How many pairs the main metric can compare, if no patient is in two."""
        raise NotImplementedError

    def importance(self, targets: Array) -> Array:
        """How much each patient counts, among these."""
        return np.ones(len(targets))

    def calibrate(self, training: Array) -> Calibration:
        return {}

    def encode(self, targets: Array, calibration: Calibration) -> Array:
        """As `batch_loss` takes them."""
        return targets

    def batch_loss(self, outputs: Tensor, encoded: Tensor, weights: Tensor) -> Tensor:
        """(..., bags, width), (..., bags, columns) and (..., bags) to (...). Weights sum to 1; padding's are 0."""
        raise NotImplementedError

    def constant(self, encoded: Array) -> Array:
        """The outputs that do best without looking at the slide: the trivial predictor, and the head's start."""
        raise NotImplementedError

    def finish(
        self, calibration: Calibration, targets: Array, outputs: Array, *, train: Array, validation: Array
    ) -> Calibration:
        """Add what scoring needs: cut-offs, and whatever comes from the trained model's outputs."""
        return calibration

    def decode(self, outputs: Array, calibration: Calibration) -> Columns:
        raise NotImplementedError

    def metrics(self, weights: Array, targets: Array, columns: Columns) -> dict[str, Array]:
        raise NotImplementedError

    def outcomes(self, targets: Array) -> list[tuple[Array, Array]]:
        """For each column of `probabilities`: to whom it happened, and each patient's importance."""
        raise NotImplementedError

    def errors(self, targets: Array, columns: Columns) -> Array:
        """(patients, columns): each one's squared error, weighted, less the mean."""
        happened, importance = np.transpose(self.outcomes(targets), (1, 2, 0))
        squares = (happened - columns["probabilities"]) ** 2
        return importance * (squares - (importance * squares).mean(axis=0))

    def fit_bounds(self, targets: Array, columns: Columns, patients: int) -> Bounds:
        """From held-out predictions. With several seeds there are more rows than `patients`."""
        pairs = zip(columns["probabilities"].T, self.outcomes(targets), strict=True)
        return [bounds.fit_band(probability, *outcome, patients) for probability, outcome in pairs]

    def bounds(self, columns: Columns, fitted: Bounds) -> Columns:
        """`low` and `high` of the prediction, or `low_probabilities` and `high_probabilities`."""
        ends = [bounds.apply_band(*pair) for pair in zip(columns["probabilities"].T, fitted, strict=True)]
        low, high = np.transpose(ends, (1, 2, 0))
        return {"low_probabilities": low, "high_probabilities": high}

    def rows(self, targets: Array | None, columns: Columns) -> dict[str, Any]:
        """Columns of the `predictions` relation."""
        raise NotImplementedError


def scale_of(metric: str) -> Scale:
    if metric in ("pearson", "spearman"):
        return "correlation"
    if metric.startswith(("rmse", "mae", "binned_rmse")):
        return "error"
    if metric == "hazard_ratio":
        return "ratio"
    return "any" if metric.startswith("calibration_") else "share"


def is_error(metric: str) -> bool:
    """Such a metric varies mostly with the targets, and less with the accidents of training than a ranking does."""
    return metric.startswith(("rmse", "mae", "binned_rmse", "brier", "coverage"))


def folds_of(columns: Columns) -> Array:
    return columns.get("fold", np.zeros(len(columns["prediction"]), int))


def take(columns: Columns, rows: Array) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


def ensemble(members: list[Columns]) -> Columns:
    return {
        name: (np.median if name.startswith("cut_") else np.mean)([member[name] for member in members], axis=0)
        for name in members[0]
    }


def column(rows: pa.Table, name: str) -> pa.ChunkedArray:
    if name not in rows.column_names:
        raise InputError(f"it gives no column named {name}. Write `SELECT cohort, patient, ... AS {name}`")
    return rows[name]


def numbers(rows: pa.Table, name: str) -> Array:
    """With NaN for what is missing."""
    values = column(rows, name)
    if values.null_count == len(values):
        return np.full(len(values), np.nan)
    if not any(test(values.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)):
        raise InputError(
            f"its {name} holds {values.drop_null()[0].as_py()!r} and the like, which are not numbers. "
            f"Look at the column, then write `TRY_CAST(... AS DOUBLE) AS {name}`, which makes the rest missing"
        )
    return values.cast(pa.float64(), safe=False).to_numpy()


def sigmoid(values: Array) -> Array:
    return np.exp(-np.logaddexp(0, -values))


def logit(shares: Array) -> Array:
    shares = np.clip(shares, 1e-4, 1 - 1e-4)
    return np.log(shares / (1 - shares))


def quantile_groups(values: Array, count: int) -> Array:
    return np.searchsorted(np.quantile(values, np.arange(1, count) / count), values) if len(values) else values
