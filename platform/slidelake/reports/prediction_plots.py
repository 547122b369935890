"""The figures of a study's predictions. Each draws all the rows behind the number that it states."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from slidelake.reports import figures
from slidelake.reports.comparisons import Block
from slidelake.reports.html import number
from slidelake.reports.results import Results, TestSet
from slidelake.tasks.metrics import censored, folds
from slidelake.training.configuration import baseline_name

_KEPT = 17  # characters at each end of a long name in a legend


def plots(results: Results, test_set: TestSet) -> Iterator[Block]:
    """Plot the MIL configuration that did best on inner validation, and its baseline."""
    task = results.populations[test_set.population]["task"]
    validation = test_set._replace(split="validation")
    values = {name: results.value(validation, name, results.main, "mean") for name in results.matching()}
    best = max(values, key=lambda name: np.nan_to_num(values[name], nan=-1))
    baseline = baseline_name(results.configurations[best]["extractor"])
    shown = {name: results.predictions(test_set, name) for name in (best, baseline)}

    def stated(name: str, metric: str) -> str:
        return " ".join(results.estimate(test_set, name, metric)).strip()

    for name, rows in shown.items():
        if task["kind"] == "regression":
            yield figures.figure(name, f"RMSE {stated(name, 'rmse')}", figures.predicted_against_true, rows)
        elif task["kind"] == "survival":
            numbers = f"Hazard ratio {stated(name, 'hazard_ratio')}, log-rank p {stated(name, 'log_rank_p')}"
            yield figures.figure(name, numbers, figures.kaplan_meier, rows)
    if len(classes := task.get("classes", ())) > 2:
        curves = [(_shortened(name), _rankings(shown[best], task, code)) for code, name in enumerate(classes)]
        title = f"{best}: each class against the rest"
        yield figures.figure(title, f"Mean AUROC {stated(best, 'auroc')}", figures.roc, curves)
    elif classes or task.get("thresholds"):
        curves = [
            (f"{_shortened(name)}: {number(results.value(test_set, name, results.main))}", _rankings(rows, task))
            for name, rows in shown.items()
        ]
        title = f"Class {classes[1]}" if classes else f"Target {task['thresholds'][0]}"
        yield figures.figure(title, "With the area under each curve", figures.roc, curves)


def _shortened(name: str) -> str:
    """Shorten a name in the middle, since names that begin alike differ at the end."""
    return name if len(name) <= 2 * _KEPT + 1 else f"{name[:_KEPT]}…{name[-_KEPT:]}"


def _rankings(rows: pa.Table, task: dict[str, Any], code: int = 1) -> list[figures.Ranking]:
    """Divide the rows into the sets that the metrics rank together. `code` is the positive class's number."""
    together = rows["standard_scores"].null_count == 0
    classes = rows["target_class"].to_numpy()
    if task["kind"] == "regression":
        scores = _column(rows, "standard_scores", 0) if together else rows["prediction"].to_numpy()
        scores = -scores if task["thresholds"][0].startswith("<") else scores
        positive = classes == "positive"
        importance = 1.0 * (classes != "middle")
    else:
        scores = _column(rows, "standard_scores" if together else "probabilities", code)
        positive = classes == task["classes"][code]
        importance = np.ones(len(rows))
    if task["kind"] == "horizon":
        _, importance = censored.status_by(rows["time"].to_numpy(), rows["event"].to_numpy(), task["horizon"])
    keys = [rows[name].fill_null(0).to_numpy() for name in (["seed"] if together else ["seed", "fold"])]
    fold = np.unique(np.column_stack(keys), axis=0, return_inverse=True)[1].ravel()
    return [(positive[in_fold], scores[in_fold], importance[in_fold]) for in_fold in folds.rows_by_fold(fold)]


def _column(rows: pa.Table, name: str, number: int) -> np.ndarray:
    return np.array(rows[name].to_pylist())[:, number]
