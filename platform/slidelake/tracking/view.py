"""A saved view for the MLflow UI, whose runs table otherwise opens with no metric and no setting in it."""

import json
import time
from collections.abc import Sequence

CURRENT, BEST = "current", "best_on_validation"
"""Tags: on the parent runs of a study's latest results, and on the one among them that holds the model."""

_NAME = "leaderboard"


def view_link(experiment: str) -> str:
    return f"#/experiments/{experiment}/runs?viewStateShareKey={_NAME}&workflowType=machine_learning"


def view_tags(metrics: Sequence[str], settings: Sequence[str]) -> dict[str, str]:
    """The experiment's tags. Its configurations are ranked by the first of `metrics`."""
    columns = [*(f"metrics.`{it}`" for it in metrics), *(f"params.`{it}`" for it in settings), f"tags.`{BEST}`"]
    state = {
        "searchFilter": f"tags.{CURRENT} = 'true'",
        "orderByKey": columns[0],
        "orderByAsc": False,
        "selectedColumns": columns,
    }
    view = {"name": _NAME, "createdAt": int(1000 * time.time()), "state": json.dumps(state)}
    return {f"mlflow.sharedViewState.{_NAME}": json.dumps(view)}
