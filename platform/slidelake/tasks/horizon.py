"""Whether an event comes by a given time, as two classes.

A patient censored before then has no class. Leaving them out would overstate the risk, because an early event needs
less follow-up than its absence. In training, such a patient is divided between the classes by the chance of an event
in the time that was left. In scoring, the others stand in for them, each weighted by the inverse of the chance of being
followed that long. The targets' columns are the class, the time and the event.
"""

from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat
from typing_extensions import override

from slidelake.errors import InputError
from slidelake.tasks.classification import Classification
from slidelake.tasks.metrics import censored
from slidelake.tasks.task import Array, Calibration, Columns

CLASSES = ("no_event", "event")
_STEPS = 50


class Horizon(Classification):
    """The task that `Survival` becomes when it has a horizon and keeps the patients censored before it."""

    kind: Literal["horizon"] = "horizon"  # type: ignore[assignment]
    horizon: PositiveFloat

    def _known(self, targets: Array) -> Array:
        return censored.known_by(targets[:, 1], targets[:, 2] == 1, self.horizon)

    @override
    def importance(self, targets: Array) -> Array:
        return censored.status_by(targets[:, 1], targets[:, 2] == 1, self.horizon)[1]

    @override
    def describe(self, targets: Array) -> str:
        known = self._known(targets)
        risk = np.mean(self.importance(targets) * targets[:, 0])
        return (
            f"{super().describe(targets[known])}, {(~known).sum():,} censored before {self.horizon:g}; "
            f"allowing for those, {risk:.1%} have an event by then"
        )

    @override
    def strata(self, targets: Array) -> Array:
        known = self._known(targets)
        if min(counts := np.bincount(targets[known, 0].astype(int), minlength=2)) < 3:
            raise InputError(
                f"by time {self.horizon:g}, {counts[1]:,} patients have had an event and {counts[0]:,} are known to "
                "have had none, but each class needs 3. Give the horizon in the unit of time, within the follow-up"
            )
        return np.where(known, targets[:, 0], 2).astype(int)

    def calibrate(self, training: Array) -> Calibration:
        """Estimate the Kaplan–Meier curve at even steps, since a model must not hold its patients' own times."""
        times, survival, _ = censored.kaplan_meier(training[:, 1], training[:, 2] == 1)
        return {"survival": censored.step(times, survival, self._steps(), start=1.0).tolist()}

    def _steps(self) -> Array:
        return np.linspace(0, self.horizon, _STEPS + 1)

    def encode(self, targets: Array, calibration: Calibration) -> Array:
        """Divide censored patients between the classes. Weights would teach which sites follow up only briefly."""
        survival = calibration["survival"]
        event_free = survival[-1] / np.maximum(np.interp(targets[:, 1], self._steps(), survival), 1e-12)
        risk = np.where(self._known(targets), targets[:, 0], 1 - event_free)
        return np.column_stack([1 - risk, risk])

    @override
    def rows(self, targets: Array | None, columns: Columns) -> dict[str, Any]:
        rows = super().rows(targets, columns)
        if targets is None:
            return rows
        for name in ("target", "target_class"):
            rows[name] = np.ma.masked_array(rows[name], ~self._known(targets)).tolist()
        return rows | {"time": targets[:, 1], "event": targets[:, 2] == 1}
