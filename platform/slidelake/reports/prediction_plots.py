"""The figures of a study's predictions. Each draws all the rows behind the number that it states."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from slidelake.reports import figures
from slidelake.reports.comparisons import Block
from slidelake.reports.html import number
from slidelake.reports.results import Results, Setting, estimate
from slidelake.tasks.metrics import censored, folds
from slidelake.training.configuration import baseline_name

_KEPT = 17  # characters at each end of a long name in a legend


def plots(results: Results, setting: Setting) -> Iterator[Block]:
    """Of the MIL configuration that did best on inner validation, and of its linear rival."""
    task, validation = results.populations[setting.population]["task"], setting._replace(split="validation")
    best, settings = max(
        results.matching(),
        key=lambda named: np.nan_to_num(results.value(validation, named[0], results.main, "mean"), nan=-1),
    )
    shown = {name: results.predictions(setting, name) for name in (best, baseline_name(settings["extractor"]))}

    def stated(name: str, metric: str) -> str:
        return " ".join(estimate(results.find(setting, name, metric)[0])).strip()

    for name, rows in shown.items():
        if task["kind"] == "regression":
            painter = figures.predicted_against_true(rows, len(rows["seed"].unique()))
            yield figures.figure(name, painter, stating=f"RMSE {stated(name, 'rmse')}")
        elif task["kind"] == "survival":
            repeats = len(rows) / len(rows.group_by(["cohort", "patient"]).aggregate([]))
            numbers = f"Hazard ratio {stated(name, 'hazard_ratio')}, p {stated(name, 'log_rank_p')}"
            yield figures.figure(name, figures.kaplan_meier(rows, repeats), stating=numbers)
    if len(classes := task.get("classes", ())) > 2:
        curves = [(_shortened(name), _rankings(shown[best], task, code)) for code, name in enumerate(classes)]
        title = f"{best}: each class against the rest"
        yield figures.figure(title, figures.roc(curves), stating=f"Mean AUROC {stated(best, 'auroc')}")
    elif classes or task.get("thresholds"):
        curves = [
            (f"{_shortened(name)}: {number(results.value(setting, name, results.main))}", _rankings(rows, task))
            for name, rows in shown.items()
        ]
        title = f"Class {classes[1]}" if classes else f"Target {task['thresholds'][0]}"
        yield figures.figure(title, figures.roc(curves), stating="With the area under each curve")


def _shortened(name: str) -> str:
    """In the middle, since names that begin alike differ at the end."""
    return name if len(name) <= 2 * _KEPT + 1 else f"{name[:_KEPT]}…{name[-_KEPT:]}"


def _rankings(rows: pa.Table, task: dict[str, Any], code: int = 1) -> list[figures.Ranking]:
    """One for each set of rows that the metrics rank together. `code` is the positive class's."""
    together, classes = rows["standard_scores"].null_count == 0, rows["target_class"].to_numpy()
    if task["kind"] == "regression":
        scores = _column(rows, "standard_scores", 0) if together else rows["prediction"].to_numpy()
        scores = -scores if task["thresholds"][0].startswith("<") else scores
        positive, importance = classes == "positive", 1.0 * (classes != "middle")
    else:
        scores = _column(rows, "standard_scores" if together else "probabilities", code)
        positive, importance = classes == task["classes"][code], np.ones(len(rows))
    if task["kind"] == "horizon":
        _, importance = censored.status_by(rows["time"].to_numpy(), rows["event"].to_numpy(), task["horizon"])
    keys = [rows[name].fill_null(0).to_numpy() for name in (["seed"] if together else ["seed", "fold"])]
    fold = np.unique(np.column_stack(keys), axis=0, return_inverse=True)[1].ravel()
    return [(positive[own], scores[own], importance[own]) for own in folds.rows_by_fold(fold)]


def _column(rows: pa.Table, name: str, number: int) -> np.ndarray:
    return np.array(rows[name].to_pylist())[:, number]
