"""A patient's prediction, in the words and columns that users get."""

from collections.abc import Mapping
from typing import Any

from slidelake.prediction.model import Model
from slidelake.reports.headline import Headline
from slidelake.tasks import regression
from slidelake.tasks.base import Columns
from slidelake.tasks.classification import Classification
from slidelake.tasks.survival import Survival


def score_columns(model: Model, columns: Columns) -> dict[str, Any]:
    task, rows = model.task, model.task.rows(None, columns)
    found: dict[str, Any] = {"prediction": float(rows["prediction"][0])}
    if isinstance(task, regression.Regression):
        if (margin := model.card.margin) is not None:
            found |= {"low": found["prediction"] - margin, "high": found["prediction"] + margin}
        for threshold in task.thresholds:
            name, positive = regression.threshold_name(threshold), regression.calls(threshold, columns)[0]
            found[f"class_{name}"] = "positive" if positive else "negative"
        return found
    names = (
        task.classes if isinstance(task, Classification) else [f"event_by_{it:g}" for it in getattr(task, "times", ())]
    )
    chances = {f"probability_{name}": chance for name, chance in zip(names, rows["probabilities"][0], strict=True)}
    return found | {"class": str(rows["predicted_class"][0])} | chances


def headline(model: Model, row: Mapping[str, Any]) -> Headline:
    task = model.task
    if isinstance(task, Classification):
        name = task.classes[1] if task.width == 2 else row["class"]
        return Headline(f"Probability of {name}", row[f"probability_{name}"], (0, 1))
    if isinstance(task, Survival):
        return Headline("Log hazard ratio", row["prediction"], None)
    ranges = [calibration["range"] for calibration in model.card.calibrations]
    return Headline("Prediction", row["prediction"], (min(low for low, _ in ranges), max(high for _, high in ranges)))
