"""A study's report: one page."""

import shlex
from collections.abc import Iterator

from slidelake.data.store.store import StoredExtractor
from slidelake.encoders.catalogue import ENCODERS
from slidelake.errors import some
from slidelake.reports import comparisons
from slidelake.reports.comparisons import Block, table
from slidelake.reports.html import number, render
from slidelake.reports.outline import outlines
from slidelake.reports.prediction_plots import plots
from slidelake.reports.results import Results, Setting, estimate
from slidelake.training.configuration import baseline_name

_HEADLINES = (
    "auroc",
    "auprc",
    "pearson",
    "rmse",
    "c_index_uno",
    "hazard_ratio",
    "accuracy",
    "f1",
    "recall",
    "precision",
)


def study_page(results: Results) -> str:
    run, study = results.run, results.run.record["study"]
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
    rows, overlaps = [], set()
    for population, described in results.populations.items():
        for split, patient_set in described["rolls"].items():
            rows.append(
                [str(Setting(population, split)), "included", f"{patient_set['patients']:,}", patient_set["targets"]]
            )
            for why, patients in patient_set["left_out"].items():
                rows.append(["", f"left out: {why}", f"{len(patients):,}", ""])
        rows += [["", "", "", note] for note in described["notes"]]
        for name, extractor in described["extractors"].items():
            for source in _pretrained_on(StoredExtractor(**extractor)):
                if any(source in f"{cohort} {patient}".upper() for cohort, patient in described["patients"]):
                    overlaps.add((name, source))
    yield table("", ["", "", "Patients", ""], rows)
    yield table("", ["", "Cohorts", "Target from", "Other columns that the query reads"], _queries(results))
    if any(
        patient_set["left_out"]
        for described in results.populations.values()
        for patient_set in described["rolls"].values()
    ):
        command = shlex.join(["slidelake", "query", "left_out", f"study={results.run.study}"])
        yield f"This page names no patient. To list those who were left out, run: {command}"
    for name, source in sorted(overlaps):
        yield {
            "kind": "notice",
            "text": f"{name} was reportedly pretrained on {source} slides, so results on {source} may flatter it.",
        }


def _queries(results: Results) -> Iterator[list[str]]:
    for population in results.populations:
        for split, outline in outlines(results.run.record, population).items():
            cohorts = [f"{cohort} ({count:,})" for cohort, count in outline.cohorts.items()]
            lists = (cohorts, outline.target_columns, outline.other_columns)
            yield [str(Setting(population, split)), *(some(names, 10) for names in lists)]


def _pretrained_on(extractor: StoredExtractor) -> tuple[str, ...]:
    if not extractor.imported:
        return tuple(extractor.record["extractor"]["encoder"]["pretrained_on"])
    known = ENCODERS.get((extractor.record["method"]["encoder"] or extractor.name).lower())
    return known.pretrained_on if known else ()


def _results(results: Results) -> Iterator[Block]:
    resamples = results.run.record["study"]["resamples"]
    yield (
        "Metrics of ranking, such as AUROC, C-index and correlations, are taken within each test fold and averaged "
        "over folds and seeds. Errors and calls are pooled. The 95% intervals come from "
        f"{resamples:,} resamples, and allow for the training patients that folds share. Differences are paired. "
        "The trivial predictor never sees a slide. The top row of many is flattered by having been picked"
        + (
            "; “selected” is not: in each fold it is the MIL configuration that did best on inner validation."
            if "selected" in results.names
            else "."
        )
    )
    for population, described in results.populations.items():
        yield from ({"kind": "notice", "text": f"{population}: {note}."} for note in described["scoring_notes"])
    others = [it for it in _HEADLINES if it in results.metrics and it != results.main]
    for setting in results.settings:
        training, validation = (setting._replace(split=it) for it in ("training", "validation"))
        yield table(
            str(setting),
            [
                "Configuration",
                results.main,
                "Over linear",
                "Median of fits",
                "Inner validation",
                *others,
                "Seconds a fit",
                "Memory, GB",
            ],
            (
                [
                    name,
                    estimate(results.find(setting, name, results.main)[0]),
                    estimate(results.over_linear(setting, name), signed=True),
                    number(results.value(setting, name, results.main, "median")),
                    number(results.value(validation, name, results.main, "mean")),
                    *(estimate(results.find(setting, name, metric)[0]) for metric in others),
                    *(
                        number(results.value(training, name, it, "mean")) if name != "trivial" else ""
                        for it in ("seconds", "memory_gb")
                    ),
                ]
                for name in results.ranked(setting)
            ),
        )
        yield from plots(results, setting)


def _all_metrics(results: Results) -> Iterator[Block]:
    yield "For the best configuration on inner validation, and the baselines. The metrics relation has every one's."
    for setting in results.settings:
        best = results.populations[setting.population]["best"]
        extractor = results.configurations[best]["extractor"]
        names = results.names if len(results.names) <= 5 else dict.fromkeys([best, baseline_name(extractor), "trivial"])
        metrics = [it for it in results.metrics if results.find(setting, best, it)]
        yield table(
            str(setting),
            ["Metric", *names],
            ([it, *(" ".join(estimate(results.find(setting, name, it)[0])) for name in names)] for it in metrics),
        )
