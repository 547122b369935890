"""Two or more classes."""

from collections import Counter
from decimal import Decimal
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from pydantic import field_validator
from torch import Tensor

from slidelake.errors import InputError, counted, some
from slidelake.evaluation import weighted
from slidelake.tasks.base import Array, Calibration, Columns, Labelled, Task, column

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

    kind: Literal["classification"] = "classification"
    loss: Literal["cross_entropy", "mse"] = "cross_entropy"
    classes: tuple[str, ...] = ()
    """Of two, the second is the positive one. By default the target's values, in the order of `_default_order`."""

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

    def read(self, rows: pa.Table) -> Labelled:
        values = [None if it != it else it for it in column(rows, "target").to_pylist()]
        found = _default_order(Counter(value for value in values if value is not None))
        classes = self.classes or found
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise InputError(
                f"its target has {counted(len(classes), 'value')} ({some(classes)}), and classification takes 2 to "
                f"{MAX_CLASSES}. Check the query, or use `kind: regression`"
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

    def decode(self, outputs: Array, calibration: Calibration) -> Columns:
        probabilities = np.exp(outputs - np.logaddexp.reduce(outputs, axis=1, keepdims=True))
        return {"prediction": probabilities[:, -1], "probabilities": probabilities}

    def metrics(self, weights: Array, targets: Array, columns: Columns) -> dict[str, Array]:
        """Of the positive class or, with more than two, the unweighted mean over the classes."""
        truth, probabilities = targets[:, 0], columns["probabilities"]
        called, each = probabilities.argmax(axis=1), []
        for code in range(self.width):
            auroc, auprc = weighted.auroc_auprc(weights, truth == code, probabilities[:, code])
            each.append({"auroc": auroc, "auprc": auprc} | weighted.decisions(weights, truth == code, called == code))
        scored = each[1:] if self.width == 2 else each
        return {name: np.mean([it[name] for it in scored], axis=0) for name in each[0]} | {
            "accuracy": weighted.mean(weights, 1.0 * (called == truth)),
            "balanced_accuracy": np.mean([it["recall"] for it in each], axis=0),
            **{f"recall_{name}": it["recall"] for name, it in zip(self.classes, each, strict=True)},
        }

    def rows(self, targets: Array | None, columns: Columns) -> dict[str, Any]:
        called, names = columns["probabilities"].argmax(axis=1), np.array(self.classes)
        known = {} if targets is None else {"target": targets[:, 0], "target_class": names[targets[:, 0].astype(int)]}
        return known | {
            "prediction": columns["prediction"] if self.width == 2 else called.astype(float),
            "predicted_class": names[called],
            "probabilities": columns["probabilities"].tolist(),
        }
