"""A study's report: one page."""

import shlex
from collections.abc import Iterator
from typing import Any

from slidelake.data.store.store import StoredExtractor
from slidelake.encoders.catalogue import ENCODERS
from slidelake.errors import some
from slidelake.reports import comparisons
from slidelake.reports.comparisons import Block, table
from slidelake.reports.html import number, render
from slidelake.reports.outline import outlines
from slidelake.reports.prediction_plots import plots
from slidelake.reports.results import Results, TestSet, as_text
from slidelake.training.configuration import baseline_name

_RANKING_METRICS = ("auroc", "auprc", "pearson")
_HEADLINES = (*_RANKING_METRICS, "rmse", "c_index_uno", "hazard_ratio", "accuracy", "f1", "recall", "precision")


def study_page(results: Results) -> str:
    """Render a run's report as one self-contained page of HTML, which names no patient."""
    run = results.run
    study = run.record["study"]
    sections = {
        "Patients": _patients(results),
        "Results": _results(results),
        "Extractors": comparisons.extractors(results),
        "Upsampling": comparisons.upsampling(results),
        "Bags": comparisons.bags(results),
        "All metrics": _all_metrics(results),
    }
    design = f"split {study['split']}" if study["split"] else f"{study['folds']} folds"
    grouping = f"patient and {study['group_by']}" if study["group_by"] else "patient"
    summary = (
        f"{run.time:%Y-%m-%d %H:%M} UTC · {design}, by {grouping} · seeds {some(study['seeds'], 10)} · "
        f"final model: {study['final']} · code {run.record['code_version']}"
    )
    filled = [{"title": title, "blocks": listed} for title, blocks in sections.items() if (listed := list(blocks))]
    return render("study.html", title=run.study, summary=summary, sections=filled)


def _patients(results: Results) -> Iterator[Block]:
    rows = []
    overlaps = set()
    anyone_left_out = False
    for name, population in results.populations.items():
        for split, patient_set in population["rolls"].items():
            rows.append([str(TestSet(name, split)), "included", f"{patient_set['patients']:,}", patient_set["targets"]])
            for why, patients in patient_set["left_out"].items():
                rows.append(["", f"left out: {why}", f"{len(patients):,}", ""])
                anyone_left_out = True
        rows += [["", "", "", note] for note in population["notes"]]
        for extractor, fields in population["extractors"].items():
            for source in _pretrained_on(StoredExtractor(**fields)):
                if any(source in f"{cohort} {patient}".upper() for cohort, patient in population["patients"]):
                    overlaps.add((extractor, source))
    yield table("", ["", "", "Patients", ""], rows)
    yield table("", ["", "Cohorts", "Target from", "Other columns that the query reads"], _queries(results))
    if anyone_left_out:
        command = shlex.join(["slidelake", "query", "left_out", f"study={results.run.study}"])
        yield f"This page names no patient. To list those who were left out, run: {command}"
    for extractor, source in sorted(overlaps):
        text = f"{extractor} was reportedly pretrained on {source} slides, so results on {source} may flatter it."
        yield {"kind": "notice", "text": text}


def _queries(results: Results) -> Iterator[list[str]]:
    for population in results.populations:
        for split, outline in outlines(results.run.record, population).items():
            cohorts = [f"{cohort} ({count:,})" for cohort, count in outline.cohorts.items()]
            lists = (cohorts, outline.target_columns, outline.other_columns)
            yield [str(TestSet(population, split)), *(some(names, 10) for names in lists)]


def _pretrained_on(extractor: StoredExtractor) -> tuple[str, ...]:
    if not extractor.imported:
        return tuple(extractor.record["extractor"]["encoder"]["pretrained_on"])
    known = ENCODERS.get((extractor.record["method"]["encoder"] or extractor.name).lower())
    return known.pretrained_on if known else ()


def _results(results: Results) -> Iterator[Block]:
    resamples = results.run.record["study"]["resamples"]
    selected = (
        " “selected” has no such bias. In each fold, it is the MIL configuration that did best on inner validation."
    )
    yield (
        "Metrics of ranking, such as AUROC, C-index and correlations, are taken within each test fold and averaged "
        "over folds and seeds. Errors and calls are pooled. The 95% intervals come from "
        f"{resamples:,} resamples, and allow for the training patients that folds share. Differences are paired. "
        "The trivial predictor never sees a slide. The best of many rows looks better than it is, because it was "
        f"picked.{selected if 'selected' in results.names else ''}"
    )
    for name, population in results.populations.items():
        yield from ({"kind": "notice", "text": f"{name}: {note}."} for note in population["scoring_notes"])
    others = [metric for metric in _HEADLINES if metric in results.metrics and metric != results.main]
    header = ["Configuration", results.main, "Over linear", "Median of fits", "Inner validation", *others]
    for test_set in results.test_sets:
        rows = (_result_row(results, test_set, name, others) for name in results.ranked(test_set))
        yield table(str(test_set), [*header, "Seconds a fit", "Memory, GB"], rows)
        yield from plots(results, test_set)


def _result_row(results: Results, test_set: TestSet, name: str, others: list[str]) -> Iterator[Any]:
    yield name
    yield results.estimate(test_set, name, results.main)
    yield as_text(results.over_linear(test_set, name), signed=True)
    yield number(results.value(test_set, name, results.main, "median"))
    yield number(results.value(test_set._replace(split="validation"), name, results.main, "mean"))
    yield from (results.estimate(test_set, name, metric) for metric in others)
    training = test_set._replace(split="training")
    for cost in ("seconds", "memory_gb"):
        yield "" if name == "trivial" else number(results.value(training, name, cost, "mean"))


def _all_metrics(results: Results) -> Iterator[Block]:
    yield "These are for the best configuration on inner validation and the baselines. The metrics relation has all."
    for test_set in results.test_sets:
        best = results.populations[test_set.population]["best"]
        extractor = results.configurations[best]["extractor"]
        names = results.names if len(results.names) <= 5 else dict.fromkeys([best, baseline_name(extractor), "trivial"])
        metrics = [metric for metric in results.metrics if results.find(test_set, best, metric)]
        rows = ([metric, *(" ".join(results.estimate(test_set, name, metric)) for name in names)] for metric in metrics)
        yield table(str(test_set), ["Metric", *names], rows)
