"""The interface of a task."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from torch import Tensor

from slidelake.errors import InputError
from slidelake.settings import Settings

Array = np.ndarray
Calibration = dict[str, Any]
"""What a fit learned from its own patients besides weights: scaling, bins and cut-offs. Plain JSON."""
Columns = dict[str, Array]
"""A row per patient: `prediction`, perhaps `probabilities`, and the fit's cut-offs as `cut_...`."""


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
        """Add what needs the trained model's outputs."""
        return calibration

    def decode(self, outputs: Array, calibration: Calibration) -> Columns:
        raise NotImplementedError

    def metrics(self, weights: Array, targets: Array, columns: Columns) -> dict[str, Array]:
        raise NotImplementedError

    def rows(self, targets: Array | None, columns: Columns) -> dict[str, Any]:
        """Columns of the `predictions` relation."""
        raise NotImplementedError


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
