"""The parts of a report that set side by side what a study varied. Each is empty if the study did not."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from slidelake.reports import figures
from slidelake.reports.html import number
from slidelake.reports.results import Results, Setting, estimate
from slidelake.tasks.metrics import weighted
from slidelake.training.configuration import BASELINE, without_upsampling

Block = str | dict[str, Any]

_AVERAGED = "Mean over the configurations with these settings"


def table(title: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> dict[str, Any]:
    return {"kind": "table", "title": title, "header": list(header), "rows": [list(row) for row in rows]}


def _typical(results: Results, setting: Setting, metric: str, **wanted: Any) -> float:
    """The HRD paper's summary: the median over folds, or the mean over seeds, averaged over configurations."""
    scope = "median" if setting.split == "test" else "mean"
    values = [results.value(setting, name, metric, scope) for name, _ in results.matching(**wanted)]
    return float(np.mean(values)) if values else float("nan")


def extractors(results: Results) -> Iterator[Block]:
    if not (names := results.varied("extractor")):
        return
    models = list(dict.fromkeys(it["model"] for _, it in results.matching()))
    yield "The median over folds (for an external set, the mean over fits), averaged over the other settings."

    def grid(title: str, metric: str, own: list[str]) -> Block:
        def cell(setting: Setting, extractor: str) -> str:
            return number(
                float(np.mean([_typical(results, setting, metric, extractor=extractor, model=it) for it in own]))
            )

        return table(title, ["", *names], ([str(it), *(cell(it, name) for name in names)] for it in results.settings))

    if len(models) > 1:
        yield grid(f"{results.main}, averaged over {', '.join(models)}", results.main, models)
    for model in dict.fromkeys([*models, BASELINE]):
        for metric in [it for it in results.metrics if it.startswith("auroc_")] or [results.main]:
            if model != BASELINE or metric == results.main:
                yield grid(f"{metric}, {model}", metric, [model])
    for setting in results.settings:
        contests: dict[Any, dict[str, float]] = {}
        for name, it in results.matching():
            for row in results.find(setting, name, results.main, "fit"):
                key = name.removeprefix(it["extractor"]), row["seed"], row["fold"]
                contests.setdefault(key, {})[it["extractor"]] = row["value"]
        scores = np.array([[own.get(name) for name in names] for own in contests.values()], float)
        if len(scores := scores[np.isfinite(scores).all(axis=1)]):
            places = 0.5 + (0.5 + 0.5 * np.sign(scores[:, None] - scores[:, :, None])).sum(axis=2)
            yield figures.figure(
                f"{setting}: extractors by {results.main}", figures.ranks(dict(zip(names, places.T, strict=True)))
            )


def upsampling(results: Results) -> Iterator[Block]:
    for population, described in results.populations.items():
        for it in described["distributions"]:
            bins, title = it["bins"], ", ".join(f"{key} {value}" for key, value in it["settings"].items())
            groups = described["task"].get("classes") or [f"{row['low']:.3g}" for row in bins]
            series = {when: [row[when] for row in bins] for when in ("before", "after")}
            painter = figures.bars(groups, series, xlabel="Target, from", ylabel="Bags in the first training fold")
            yield figures.figure(f"{population}: {title}", painter)
    if not results.varied("upsampling"):
        return
    suffix = results.main.removeprefix("auroc")
    shown = [it for it in (f"recall{suffix}", f"balanced_accuracy{suffix}", "rmse") if it in results.metrics]
    binned = [it for it in results.metrics if it.startswith("binned_rmse_")]
    for setting in results.settings if binned else ():
        series = {
            label: [_mean(results, setting, metric, upsampling=on) for metric in binned]
            for label, on in (("original", False), ("upsampled", True))
        }
        painter = figures.bars(
            [str(it + 1) for it in range(len(binned))], series, xlabel="Seventh of the target's range", ylabel="RMSE"
        )
        yield figures.figure(f"{setting}: error by target", painter, stating=_AVERAGED)
    yield "A tuned decision point is chosen on inner validation, for the model trained without upsampling."
    for setting in results.settings:
        rows = []
        for name, settings in results.matching(upsampling=True):
            if not (plain := without_upsampling(settings, results.configurations)):
                continue
            for metric in shown:
                change = next(it for it in results.find(setting, name, metric, "difference") if it["versus"] == plain)
                tuned = next(iter(results.find(setting, plain, f"{metric}_tuned")), None)
                before, after = (estimate(results.find(setting, it, metric)[0]) for it in (plain, name))
                rows.append([name, metric, before, after, estimate(change, signed=True), estimate(tuned)])
        yield table(
            str(setting), ["Configuration", "Metric", "Original", "Upsampled", "Change", "Tuned decision point"], rows
        )


def _mean(results: Results, setting: Setting, metric: str, **wanted: Any) -> float:
    values = [results.value(setting, name, metric) for name, _ in results.matching(**wanted)]
    return float(np.mean(values)) if values else float("nan")


def bags(results: Results) -> Iterator[Block]:
    sizes = sorted(results.varied("bag_size"), key=lambda size: np.inf if size == "all" else size)
    samplings, correlations = results.varied("sampling"), []
    steps = sizes or [it["bag_size"] for _, it in results.matching() if "sampling" in it][:1]
    for setting in results.settings:
        curves: list[tuple[str, list[Any], dict[str, str]]] = [("sampling", samplings, {})] if samplings else []
        for model in dict.fromkeys(it["model"] for _, it in results.matching()) if sizes else ():
            curves.append(
                ("extractor", list(dict.fromkeys(it["extractor"] for _, it in results.matching())), {"model": model})
            )
            sized = [(name, it["bag_size"]) for name, it in results.matching(model=model) if it["bag_size"] != "all"]
            for metric in [it for it in (results.main, "rmse") if it in results.metrics and len(sized) > 2]:
                found = np.array([results.value(setting, name, metric) for name, _ in sized])
                r = weighted.pearson(np.ones((1, len(sized))), np.array([size for _, size in sized], float), found)
                correlations.append([str(setting), model, metric, number(float(r[0]))])
        for key, values, fixed in curves:
            series = {
                it: [_mean(results, setting, results.main, bag_size=size, **{key: it}, **fixed) for size in steps]
                for it in values
            }
            title = f"{setting}: {fixed.get('model', 'sampling')}"
            painter = figures.lines(steps, series, xlabel="Bag size", ylabel=results.main)
            yield figures.figure(title, painter, stating=_AVERAGED)
    if correlations:
        yield table("Correlation with bag size", ["Patients", "Model", "Metric", "Pearson's r"], correlations)
