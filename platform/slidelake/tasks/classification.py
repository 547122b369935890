"""Predicting one of two or more classes."""

from collections import Counter
from decimal import Decimal
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field, field_validator
from torch import Tensor
from typing_extensions import override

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
    """Sort the classes. Of two words the rarer comes second, as the alphabet cannot say which is the finding."""
    ordered = sorted(counts)
    if len(ordered) == 2 and isinstance(ordered[0], str) and tuple(map(str.casefold, ordered)) not in _NO_AND_YES:
        ordered.sort(key=lambda word: -counts[word])
    return tuple(map(_as_text, ordered))


class Classification(Task):
    """The task of predicting a class. Its one column of targets holds the index of the class in `classes`."""

    losses: ClassVar = ("cross_entropy", "mse")
    linear_loss: ClassVar = "cross_entropy"
    scoring_settings: ClassVar = {"classes", "sensitivity"}

    kind: Literal["classification"] = "classification"
    loss: Literal["cross_entropy", "mse"] = "cross_entropy"
    classes: tuple[str, ...] = ()
    """Of two, the second is the positive one. By default the target's values, in the order of `_default_order`."""
    sensitivity: float | None = Field(None, gt=0, lt=1)
    """The share of positives that calls should find. By default it is the same as of negatives."""

    @field_validator("classes", mode="before")
    @classmethod
    def _texts(cls, given: Any) -> Any:
        if not isinstance(given, list | tuple):
            return given
        texts = tuple(map(_as_text, given))
        if len(texts) == 1 or len(set(texts)) < len(texts):
            raise ValueError("list two or more classes, and each only once")
        return texts

    @property
    @override
    def width(self) -> int:
        return len(self.classes)

    @property
    @override
    def main_metric(self) -> str:
        return "auroc"

    @override
    def separate_pairs(self, targets: Array, columns: Columns) -> int:
        return int(np.bincount(targets[:, 0].astype(int), self.importance(targets) > 0, self.width).min())

    @override
    def read(self, rows: pa.Table) -> Labelled:
        values = [None if value != value else value for value in column(rows, "target").to_pylist()]  # NaN is missing
        present = _default_order(Counter(value for value in values if value is not None))
        classes = self.classes or present
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise InputError(
                f"the target has {counted(len(classes), 'value')} ({some(classes)}), and classification takes 2 to "
                f"{MAX_CLASSES}. Check the query, or use `kind: regression`"
            )
        if self.sensitivity and len(classes) > 2:
            raise InputError(f"sensitivity is for two classes, not {len(classes)}. Merge classes, or leave it out")
        spellings = Counter(name.casefold() for name in {*present, *classes})
        if alike := [name for name in dict.fromkeys([*present, *classes]) if spellings[name.casefold()] > 1]:
            raise InputError(f"some classes differ only in case ({some(alike)}). Write `lower(...) AS target`")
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

    @override
    def describe(self, targets: Array) -> str:
        counts = np.bincount(targets[:, 0].astype(int), minlength=self.width)
        listed = ", ".join(f"{count:,} {name}" for name, count in zip(self.classes, counts, strict=True))
        return listed + (" (the positive class)" if self.width == 2 else "")

    @override
    def strata(self, targets: Array) -> Array:
        codes = targets[:, 0].astype(int)
        if rare := [self.classes[code] for code in np.flatnonzero(np.bincount(codes, minlength=self.width) < 3)]:
            raise InputError(f"fewer than 3 patients are {some(rare)}. Merge that class, or leave it out of `classes`")
        return codes

    @override
    def encode(self, targets: Array, calibration: Calibration) -> Array:
        return np.eye(self.width)[targets[:, 0].astype(int)]

    @override
    def batch_loss(self, outputs: Tensor, encoded: Tensor, weights: Tensor) -> Tensor:
        if self.loss == "mse":
            return ((outputs.softmax(-1) - encoded).square().mean(-1) * weights).sum(-1)
        return -((outputs.log_softmax(-1) * encoded).sum(-1) * weights).sum(-1)

    @override
    def constant(self, encoded: Array) -> Array:
        return np.log(encoded.mean(axis=0) + 1e-6)

    def finish(
        self, calibration: Calibration, targets: Array, outputs: Array, *, train: Array, validation: Array
    ) -> Calibration:
        """Fit Platt's scaling of each class against the rest and, for two classes, the probability to call at."""
        known = np.union1d(train, validation)
        importance = np.zeros(len(targets))
        importance[known] = self.importance(targets[known])
        log_odds = _log_odds(outputs)
        lines = []
        for code in range(self.width):
            positive = targets[:, 0] == code
            rows, weights = decisions.calibration_set(positive, importance, train=train, validation=validation)
            lines.append(decisions.fit_platt(log_odds[rows, code], positive[rows], weights))
        if self.width > 2:
            return calibration | {"platt": lines}
        probability = _probabilities(outputs[rows], lines)[:, 1]
        point = decisions.decision_point(probability, positive[rows], weights, self.sensitivity)
        return calibration | {"platt": lines, "point": 0.5 if point is None else point}

    @override
    def decode(self, outputs: Array, calibration: Calibration) -> Columns:
        probabilities = _probabilities(outputs, calibration["platt"])
        columns = {"prediction": probabilities[:, -1], "probabilities": probabilities, "scores": probabilities}
        return columns | ({"cut_point": np.full(len(outputs), calibration["point"])} if self.width == 2 else {})

    def _calls(self, columns: Columns) -> Array:
        if self.width == 2:
            return (columns["prediction"] > columns["cut_point"]).astype(int)
        return columns["probabilities"].argmax(axis=1)

    @override
    def outcomes(self, targets: Array) -> list[tuple[Array, Array]]:
        importance = self.importance(targets)
        return [(targets[:, 0] == code, importance) for code in range(self.width)]

    def metrics(self, weights: Array, targets: Array, columns: Columns) -> dict[str, Array]:
        """Score the positive class or, with more than two classes, take the unweighted mean over them."""
        truth = targets[:, 0]
        called = self._calls(columns)
        importance = self.importance(targets)
        case_weights = weights * importance
        decided = [weighted.decisions(case_weights, truth == code, called == code) for code in range(self.width)]
        by_class = []
        for code in [1] if self.width == 2 else range(self.width):
            ranking = folds_of(columns), weights, truth == code, columns["scores"][:, code], importance
            areas = {"auroc": folds.auroc(*ranking), "auprc": folds.average_precision(*ranking)}
            brier = weighted.mean(case_weights, ((truth == code) - columns["probabilities"][:, code]) ** 2)
            by_class.append(areas | decided[code] | {"brier": brier})
        return {name: np.mean([scores[name] for scores in by_class], axis=0) for name in by_class[0]} | {
            "accuracy": weighted.mean(case_weights, 1.0 * (called == truth)),
            "balanced_accuracy": np.mean([scores["recall"] for scores in decided], axis=0),
            **{f"recall_{name}": scores["recall"] for name, scores in zip(self.classes, decided, strict=True)},
        }

    @override
    def rows(self, targets: Array | None, columns: Columns) -> dict[str, Any]:
        called = self._calls(columns)
        names = np.array(self.classes)
        known = {} if targets is None else {"target": targets[:, 0], "target_class": names[targets[:, 0].astype(int)]}
        return known | {
            "prediction": columns["prediction"] if self.width == 2 else called.astype(float),
            "predicted_class": names[called],
            "probabilities": columns["probabilities"].tolist(),
        }


def _log_odds(outputs: Array) -> Array:
    """Return the log odds of each class against the rest."""
    rests = [np.logaddexp.reduce(np.delete(outputs, code, axis=1), axis=1) for code in range(outputs.shape[1])]
    return outputs - np.column_stack(rests)


def _probabilities(outputs: Array, lines: list[list[float]]) -> Array:
    chances = decisions.apply_platt(_log_odds(outputs), lines)
    return chances / chances.sum(axis=1, keepdims=True)
