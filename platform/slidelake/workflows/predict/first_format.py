"""Models of format 1, and the runs that they came from, in today's terms."""

from typing import Any

from slidelake.tasks.task import Calibration


def upgraded(task: dict[str, Any], calibrations: list[Calibration], margin: float | None) -> dict[str, Any]:
    """A card's `calibrations` and `bounds`. No probability was calibrated, and intervals had one width, unclipped."""
    if task["kind"] == "regression":
        interval = None if margin is None else {"knots": [0], "below": [margin], "above": [margin], "open": True}
        return {"calibrations": [own | {"platt": []} for own in calibrations], "bounds": [interval]}
    if task["kind"] == "survival":
        return {"calibrations": calibrations, "bounds": [None] * len(task["times"])}
    unchanged = {"platt": [[0, 1]] * len(task["classes"]), "point": 0.5}
    return {"calibrations": [own | unchanged for own in calibrations], "bounds": [None] * len(task["classes"])}
