"""A patient's prediction, in the words and columns that users get."""

from typing import Any

from slidelake.prediction.model import Model
from slidelake.tasks import regression
from slidelake.tasks.base import Columns
from slidelake.tasks.classification import Classification
from slidelake.tasks.survival import Survival


def score_columns(model: Model, columns: Columns) -> dict[str, Any]:
    task, rows = model.task, model.task.rows(None, columns)
    found: dict[str, Any] = {"prediction": float(rows["prediction"][0])}
    if isinstance(task, regression.Regression):
        if margin := model.card.margin:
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


def score_meaning(model: Model, scores: dict[str, Any]) -> str:
    """What a patch's score is, for a colour bar."""
    task = model.task
    if isinstance(task, Classification):
        return f"Probability of {task.classes[1] if task.width == 2 else scores['class']}"
    return "Risk" if isinstance(task, Survival) else "Prediction"
