"""The parts of a report that set side by side what a study varied. Each is empty if the study did not."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy.stats import rankdata

from slidelake.reports import figures
from slidelake.reports.html import number
from slidelake.reports.results import Results, TestSet, as_text
from slidelake.tasks.metrics import weighted
from slidelake.training.configuration import BASELINE, without_upsampling

Block = str | dict[str, Any]

_AVERAGED = "Mean over the configurations with these settings"


def table(title: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> Block:
    """Make a table for the report. A cell is text, or a pair of texts of which the second is set small."""
    return {"kind": "table", "title": title, "header": list(header), "rows": [list(row) for row in rows]}


def _mean(results: Results, test_set: TestSet, metric: str, scope: str = "pooled", /, **wanted: Any) -> float:
    values = [results.value(test_set, name, metric, scope) for name in results.matching(**wanted)]
    return float(np.mean(values)) if values else float("nan")


def extractors(results: Results) -> Iterator[Block]:
    """Compare the extractors as the HRD paper does, in tables and by their ranks."""
    if not (names := results.varied("extractor")):
        return
    yield "Each value is the median over folds (or an external set's mean over fits), averaged over the other settings."

    def grid(title: str, metric: str, models: list[str]) -> Block:
        def cell(test_set: TestSet, extractor: str) -> str:
            scope = "median" if test_set.split == "test" else "mean"
            means = [_mean(results, test_set, metric, scope, extractor=extractor, model=model) for model in models]
            return number(float(np.mean(means)))

        rows = ([str(test_set), *(cell(test_set, name) for name in names)] for test_set in results.test_sets)
        return table(title, ["", *names], rows)

    if len(models := results.distinct("model")) > 1:
        yield grid(f"{results.main}, averaged over {', '.join(models)}", results.main, models)
    for model in dict.fromkeys([*models, BASELINE]):
        for metric in [metric for metric in results.metrics if metric.startswith("auroc_")] or [results.main]:
            if model != BASELINE or metric == results.main:
                yield grid(f"{metric}, {model}", metric, [model])
    for test_set in results.test_sets:
        by_fit: dict[Any, dict[str, float]] = {}
        for name, settings in results.matching().items():
            for row in results.find(test_set, name, results.main, "fit"):
                key = name.removeprefix(settings["extractor"]), row["seed"], row["fold"]
                by_fit.setdefault(key, {})[settings["extractor"]] = row["value"]
        scores = np.array([[values.get(name) for name in names] for values in by_fit.values()], float)
        if len(scores := scores[np.isfinite(scores).all(axis=1)]):
            ranks = dict(zip(names, rankdata(-scores, axis=1).T, strict=True))
            yield figures.figure(f"{test_set}: extractors by {results.main}", "", figures.ranks, ranks)


def upsampling(results: Results) -> Iterator[Block]:
    """Show what upsampling does to the training targets, and to the results."""
    for name, population in results.populations.items():
        for distribution in population["distributions"]:
            title = ", ".join(f"{key} {value}" for key, value in distribution["settings"].items())
            groups = population["task"].get("classes") or [f"{row['low']:.3g}" for row in distribution["bins"]]
            series = {when: [row[when] for row in distribution["bins"]] for when in ("before", "after")}
            labels = {"xlabel": "Target, from", "ylabel": "Bags in the first training fold"}
            yield figures.figure(f"{name}: {title}", "", figures.bars, groups, series, **labels)
    if not results.varied("upsampling"):
        return
    binned = [metric for metric in results.metrics if metric.startswith("binned_rmse_")]
    for test_set in results.test_sets if binned else ():
        series = {
            label: [_mean(results, test_set, metric, upsampling=on) for metric in binned]
            for label, on in (("original", False), ("upsampled", True))
        }
        groups = [str(index + 1) for index in range(len(binned))]
        labels = {"xlabel": "Seventh of the target's range", "ylabel": "RMSE"}
        yield figures.figure(f"{test_set}: error by target", _AVERAGED, figures.bars, groups, series, **labels)
    yield "A tuned decision point is chosen on inner validation, for the model trained without upsampling."
    header = ["Configuration", "Metric", "Original", "Upsampled", "Change", "Tuned decision point"]
    for test_set in results.test_sets:
        yield table(str(test_set), header, _upsampling_rows(results, test_set))


def _upsampling_rows(results: Results, test_set: TestSet) -> Iterator[list[Any]]:
    suffix = results.main.removeprefix("auroc")
    shown = [name for name in (f"recall{suffix}", f"balanced_accuracy{suffix}", "rmse") if name in results.metrics]
    for name, settings in results.matching(upsampling=True).items():
        if plain := without_upsampling(settings, results.configurations):
            for metric in shown:
                differences = results.find(test_set, name, metric, "difference")
                change = next(row for row in differences if row["versus"] == plain)
                before, after = (results.estimate(test_set, each, metric) for each in (plain, name))
                tuned = results.estimate(test_set, plain, f"{metric}_tuned")
                yield [name, metric, before, after, as_text(change, signed=True), tuned]


def bags(results: Results) -> Iterator[Block]:
    """Plot the main metric against the bag size, for each way of sampling and for each model."""
    sizes = sorted(results.varied("bag_size"), key=lambda size: np.inf if size == "all" else size)
    steps = sizes or [settings["bag_size"] for settings in results.matching().values() if "sampling" in settings][:1]

    def plot(test_set: TestSet, title: str, key: str, **fixed: str) -> Block:
        series = {
            value: [_mean(results, test_set, results.main, bag_size=size, **{key: value}, **fixed) for size in steps]
            for value in results.distinct(key)
        }
        labels = {"xlabel": "Bag size", "ylabel": results.main}
        return figures.figure(f"{test_set}: {title}", _AVERAGED, figures.lines, steps, series, **labels)

    correlations = []
    for test_set in results.test_sets:
        if results.varied("sampling"):
            yield plot(test_set, "sampling", "sampling")
        for model in results.distinct("model") if sizes else ():
            yield plot(test_set, model, "extractor", model=model)
            matching = results.matching(model=model).items()
            sized = {name: settings["bag_size"] for name, settings in matching if settings["bag_size"] != "all"}
            for metric in [name for name in (results.main, "rmse") if name in results.metrics and len(sized) > 2]:
                values = np.array([results.value(test_set, name, metric) for name in sized])
                (r,) = weighted.pearson(np.ones((1, len(sized))), np.array(list(sized.values()), float), values)
                correlations.append([str(test_set), model, metric, number(float(r))])
    if correlations:
        yield table("Correlation with bag size", ["Patients", "Model", "Metric", "Pearson's r"], correlations)
