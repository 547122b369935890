"""Two or more classes."""

from collections import Counter
from decimal import Decimal
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field, field_validator
from torch import Tensor

from slidelake.errors import InputError, counted, some
from slidelake.tasks.metrics import decisions, folds, weighted
from slidelake.tasks.task import Array, Calibration, Columns, Labelled, Task, column, folds_of

MAX_CLASSES = 100
_NO_AND_YES = {("0", "1"), ("false", "true")}  # numbers and truth values that a query has made text


def _as_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float | Decimal):
        return str(float(value)).removesuffix(".0")
    return str(value)


def _default_order(counts: Counter[Any]) -> tuple[str, ...]:
    """Sorted. But the alphabet says nothing of which of two words is the finding, so there the rarer comes second."""
    ordered = sorted(counts)
    if len(ordered) == 2 and isinstance(ordered[0], str) and tuple(map(str.casefold, ordered)) not in _NO_AND_YES:
        ordered.sort(key=lambda word: -counts[word])
    return tuple(map(_as_text, ordered))


class Classification(Task):
    losses: ClassVar = ("cross_entropy", "mse")
    linear_loss: ClassVar = "cross_entropy"
    scoring_settings: ClassVar = {"classes", "sensitivity"}

    kind: Literal["classification"] = "classification"
    loss: Literal["cross_entropy", "mse"] = "cross_entropy"
    classes: tuple[str, ...] = ()
    """Of two, the second is the positive one. By default the target's values, in the order of `_default_order`."""
    sensitivity: float | None = Field(None, gt=0, lt=1)
    """The share of positives that calls should find. By default they have the best balanced accuracy."""

    @field_validator("classes", mode="before")
    @classmethod
    def _texts(cls, given: Any) -> Any:
        if not isinstance(given, list | tuple):
            return given
        texts = tuple(map(_as_text, given))
        if len(texts) == 1 or len(set(texts)) < len(texts):
            raise ValueError("list two or more, each once")
        return texts

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def main_metric(self) -> str:
        return "auroc"

    def separate_pairs(self, targets: Array, columns: Columns) -> int:
        return int(np.bincount(targets[:, 0].astype(int), self.importance(targets) > 0, self.width).min())

    def read(self, rows: pa.Table) -> Labelled:
        values = [None if it != it else it for it in column(rows, "target").to_pylist()]
        found = _default_order(Counter(value for value in values if value is not None))
        classes = self.classes or found
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise InputError(
                f"its target has {counted(len(classes), 'value')} ({some(classes)}), and classification takes 2 to "
                f"{MAX_CLASSES}. Check the query, or use `kind: regression`"
            )
        if self.sensitivity and len(classes) > 2:
            raise InputError(
                f"its target has {len(classes)} classes, and sensitivity is for two. Merge some, or drop it"
            )
        spellings = Counter(it.casefold() for it in {*found, *classes})
        if alike := [it for it in dict.fromkeys([*found, *classes]) if spellings[it.casefold()] > 1]:
            raise InputError(f"its classes differ only in case ({some(alike)}). Write `lower(...) AS target`")
        codes = {name: code for code, name in enumerate(classes)}
        targets = np.full((len(values), 1), np.nan)
        left_out: list[str | None] = [None] * len(values)
        for patient, value in enumerate(values):
            if value is None:
                left_out[patient] = "no target"
            elif (name := _as_text(value)) in codes:
                targets[patient] = codes[name]
            else:
                left_out[patient] = f"class {name} is not among the classes"
        return Labelled(self.model_copy(update={"classes": classes}), targets, left_out)

    def describe(self, targets: Array) -> str:
        counts = np.bincount(targets[:, 0].astype(int), minlength=self.width)
        listed = ", ".join(f"{count:,} {name}" for name, count in zip(self.classes, counts, strict=True))
        return listed + (" (the positive class)" if self.width == 2 else "")

    def strata(self, targets: Array) -> Array:
        codes = targets[:, 0].astype(int)
        if rare := [self.classes[code] for code in np.flatnonzero(np.bincount(codes, minlength=self.width) < 3)]:
            raise InputError(f"fewer than 3 patients are {some(rare)}. Merge that class, or leave it out of `classes`")
        return codes

    def encode(self, targets: Array, calibration: Calibration) -> Array:
        return np.eye(self.width)[targets[:, 0].astype(int)]

    def batch_loss(self, outputs: Tensor, encoded: Tensor, weights: Tensor) -> Tensor:
        if self.loss == "mse":
            return ((outputs.softmax(-1) - encoded).square().mean(-1) * weights).sum(-1)
        return -((outputs.log_softmax(-1) * encoded).sum(-1) * weights).sum(-1)

    def constant(self, encoded: Array) -> Array:
        return np.log(encoded.mean(axis=0) + 1e-6)

    def finish(
        self, calibration: Calibration, targets: Array, outputs: Array, *, train: Array, validation: Array
    ) -> Calibration:
        """Platt's scaling of each class against the rest and, for two classes, the probability to call at."""
        known, importance = np.union1d(train, validation), np.zeros(len(targets))
        importance[known] = self.importance(targets[known])
        log_odds, lines = _log_odds(outputs), []
        for code in range(self.width):
            positive = targets[:, 0] == code
            own, weights = decisions.calibration_set(positive, importance, train=train, validation=validation)
            lines.append(decisions.fit_platt(log_odds[own, code], positive[own], weights))
        if self.width > 2:
            return calibration | {"platt": lines}
        probability = _probabilities(outputs[own], lines)[:, 1]
        point = decisions.decision_point(probability, positive[own], weights, self.sensitivity)
        return calibration | {"platt": lines, "point": 0.5 if point is None else point}

    def decode(self, outputs: Array, calibration: Calibration) -> Columns:
        probabilities = _probabilities(outputs, calibration["platt"])
        columns = {"prediction": probabilities[:, -1], "probabilities": probabilities, "scores": probabilities}
        return columns | ({"cut_point": np.full(len(outputs), calibration["point"])} if self.width == 2 else {})

    def _calls(self, columns: Columns) -> Array:
        if self.width == 2:
            return (columns["prediction"] > columns["cut_point"]).astype(int)
        return columns["probabilities"].argmax(axis=1)

    def outcomes(self, targets: Array) -> list[tuple[Array, Array]]:
        importance = self.importance(targets)
        return [(targets[:, 0] == code, importance) for code in range(self.width)]

    def metrics(self, weights: Array, targets: Array, columns: Columns) -> dict[str, Array]:
        """Of the positive class or, with more than two, the unweighted mean over the classes."""
        truth, called, importance = targets[:, 0], self._calls(columns), self.importance(targets)
        counted = weights * importance
        decided = [weighted.decisions(counted, truth == code, called == code) for code in range(self.width)]
        each = []
        for code in [1] if self.width == 2 else range(self.width):
            ranking = folds_of(columns), weights, truth == code, columns["scores"][:, code], importance
            areas = {"auroc": folds.auroc(*ranking), "auprc": folds.average_precision(*ranking)}
            brier = weighted.mean(counted, ((truth == code) - columns["probabilities"][:, code]) ** 2)
            each.append(areas | decided[code] | {"brier": brier})
        return {name: np.mean([own[name] for own in each], axis=0) for name in each[0]} | {
            "accuracy": weighted.mean(counted, 1.0 * (called == truth)),
            "balanced_accuracy": np.mean([own["recall"] for own in decided], axis=0),
            **{f"recall_{name}": own["recall"] for name, own in zip(self.classes, decided, strict=True)},
        }

    def rows(self, targets: Array | None, columns: Columns) -> dict[str, Any]:
        called, names = self._calls(columns), np.array(self.classes)
        known = {} if targets is None else {"target": targets[:, 0], "target_class": names[targets[:, 0].astype(int)]}
        return known | {
            "prediction": columns["prediction"] if self.width == 2 else called.astype(float),
            "predicted_class": names[called],
            "probabilities": columns["probabilities"].tolist(),
        }


def _log_odds(outputs: Array) -> Array:
    """Of each class against the rest."""
    rests = [np.logaddexp.reduce(np.delete(outputs, code, axis=1), axis=1) for code in range(outputs.shape[1])]
    return outputs - np.column_stack(rests)


def _probabilities(outputs: Array, lines: list[list[float]]) -> Array:
    chances = decisions.apply_platt(_log_odds(outputs), lines)
    return chances / chances.sum(axis=1, keepdims=True)
