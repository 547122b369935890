"""A patient's prediction, in the words and columns that users get."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from slidelake.reports.html import Headline, number
from slidelake.tasks import regression
from slidelake.tasks.classification import Classification
from slidelake.tasks.survival import Survival
from slidelake.tasks.task import Columns
from slidelake.workflows.predict.saved_model import Model

_RISK_LIMITS = (-2, 2)  # from a seventh of the median patient's hazard to seven times it


def score_columns(model: Model, columns: Columns) -> dict[str, Any]:
    """Return a patient's columns of the table of scores, without any bounds that the model lacks."""
    task = model.task
    columns = columns | task.bounds(columns, model.card.bounds)
    row = {name: values[0] for name, values in columns.items()}
    if isinstance(task, regression.Regression):
        found = {name: row[name] for name in ("prediction", "low", "high")}
        names = list(map(regression.threshold_name, task.thresholds))
        for name, threshold in zip(names, task.thresholds, strict=True):
            found[f"class_{name}"] = "positive" if regression.calls(threshold, columns)[0] else "negative"
        found |= _named("probability", names, row["probabilities"])
    else:
        rows = task.rows(None, columns)
        found = {"prediction": rows["prediction"][0], "class": str(rows["predicted_class"][0])}
        names = [f"event_by_{time:g}" for time in task.times] if isinstance(task, Survival) else task.classes  # type: ignore[attr-defined]
        found |= _named("probability", names, row["probabilities"])
        for end in ("low", "high"):
            if isinstance(task, Classification) and task.width == 2:
                found[end] = row[f"{end}_probabilities"][1]
            else:
                found |= _named(f"{end}_probability", names, row[f"{end}_probabilities"])
    return {
        name: value if isinstance(value, str) else float(value)
        for name, value in found.items()
        if not (name.startswith(("low", "high")) and np.isnan(value))
    }


def _named(prefix: str, names: list[str], values: np.ndarray) -> dict[str, Any]:
    return {f"{prefix}_{name}": value for name, value in zip(names, values, strict=False)}  # format 1 has none for cuts


def how_calls_are_made(model: Model) -> list[str]:
    """State each decision point in a sentence. A reader would expect the threshold itself, or 0.5."""
    task = model.task
    calibrations = model.card.calibrations
    if isinstance(task, regression.Regression):
        sentences = []
        for threshold in task.thresholds:
            point = number(np.median([calibration["tuned"][threshold] for calibration in calibrations]))
            side = "above" if regression.direction(threshold) > 0 else "below"
            sentences.append(f"The call at {threshold} is positive for predictions {side} {point}, its decision point.")
        return sentences
    if isinstance(task, Classification) and task.width == 2:
        point = number(np.median([calibration["point"] for calibration in calibrations]))
        return [f"The call is {task.classes[1]} where its probability is above {point}, its decision point."]
    return []


def headline(model: Model, row: Mapping[str, Any]) -> Headline:
    """Choose the number that a patient's page leads with, from their row of the table of scores."""
    task = model.task
    calls = how_calls_are_made(model)
    if isinstance(task, Classification):
        name = task.classes[1] if task.width == 2 else row["class"]
        return Headline(f"Probability of {name}", row[f"probability_{name}"], (0, 1), calls)
    if isinstance(task, Survival):
        return Headline("Log hazard ratio", row["prediction"], _RISK_LIMITS, calls)
    lows, highs = zip(*(calibration["range"] for calibration in model.card.calibrations), strict=True)
    return Headline("Prediction", row["prediction"], (min(lows), max(highs)), calls)
