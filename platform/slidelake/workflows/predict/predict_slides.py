"""From slides to a table of patients' scores, and the evidence for each."""

import datetime
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from slidelake._util.console import log, progress
from slidelake._util.devices import CPU, choose_device
from slidelake._util.outputs import write_csv
from slidelake.data.sql.bag_rows import Part, assemble_bags, read_part, read_slides
from slidelake.data.sql.session import Session
from slidelake.data.store.fingerprints import fingerprints
from slidelake.data.store.store import Store
from slidelake.data.store.upkeep import lease
from slidelake.errors import InputError, SlideError, counted, refuse, some
from slidelake.models.bag import join_slides
from slidelake.runtime.connection import Resources
from slidelake.workflows.predict.new_slides import Failures, choose_slides, embed_missing, enter_files, patients_of
from slidelake.workflows.predict.output_folder import SCORES_FILE, patient_folder, replace_prediction, require_room
from slidelake.workflows.predict.saved_model import Model
from slidelake.workflows.predict.score_columns import headline, how_calls_are_made, score_columns
from slidelake.workflows.predict.scorer import Evidence, Scorer

_NEW = "new"  # the cohort in a temporary lake
_Row = dict[str, Any]


@dataclass(frozen=True)
class Options:
    """What `predict` writes, and which weights, extractor and slides it uses. `Lake.predict` describes each."""

    out: Path | None
    heatmaps: bool = True
    keep_scores: bool = False
    weights: Path | None = None
    extractor: str | None = None  # the lake's name for the model's extractor, where that differs
    slides: str | None = None  # a condition to use in place of the study's

    def __post_init__(self) -> None:
        if self.out and self.out.exists() and not self.out.is_dir():
            raise InputError(f"{self.out} is a file. Give --out a folder.")


def predict_files(
    model: Model,
    paths: Sequence[str | os.PathLike[str]],
    options: Options,
    resources: Resources,
    *,
    patient_regex: str | None = None,
    mpp: float | None = None,
) -> pa.Table:
    """Score files by way of a temporary lake, so that they are read, embedded and bagged just as in training."""
    if options.out:  # a cluster's nodes are likelier to share this folder than the temporary one
        options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".lake-", dir=options.out and options.out.absolute()) as folder:
        store = Store(folder)
        refused = enter_files(store, _NEW, paths, model.card.extractor, patient_regex=patient_regex, mpp=mpp)
        prediction = _Prediction(model, store, _NEW, replace(options, extractor=None), resources)
        prediction.failures |= refused
        prediction.slides_left_out.update(patients_of(refused, patient_regex))
        return prediction.run()


def predict_cohort(model: Model, store: Store, cohort: str, options: Options, resources: Resources) -> pa.Table:
    """Score a cohort of the lake, after embedding any slides that lack vectors."""
    return _Prediction(model, store, cohort, options, resources).run()


class _Prediction:
    def __init__(self, model: Model, store: Store, cohort: str, options: Options, resources: Resources) -> None:
        self.failures: Failures = {}
        self.slides_left_out: Counter[str] = Counter()  # by patient
        self._model = model
        self._store = store
        self._cohort = cohort
        self._options = options
        self._resources = resources
        self._extractor = replace(model.card.extractor, name=options.extractor or model.card.extractor.name)
        self._slides = {row["slide"]: row for row in store.slides(cohort)}
        self._scorer = Scorer(model, CPU if resources.gpus == 0 else choose_device())
        self._patch_scores: list[_Row] = []
        self._started = datetime.datetime.now(datetime.UTC)

    def run(self) -> pa.Table:
        """Score every patient. If a slide or patient fails, raise only after the others' results are written."""
        with self._draft_folder() as draft:
            bags = self._bags()
            rows = []
            self._trained_on = self._training_patients()
            self._warn_of_other_filters(bags)
            with progress("Predicting", len(bags)) as show:
                for done, (patient, parts) in enumerate(bags.items(), 1):
                    try:
                        rows.append(self._score_patient(patient, parts, draft))
                    except SlideError as error:
                        self.failures[patient] = str(error)
                    show(done, f"{done:,} of {len(bags):,} patients")
            if rows:
                self._finish(rows, draft)
        if not rows and not self.failures:
            raise InputError(f"No slide of {self._cohort} has vectors to score. See `slidelake status`.")
        refuse(self.failures, total=len(self.failures) + len(rows), what="could not be scored")
        return pa.Table.from_pylist(rows)

    @contextmanager
    def _draft_folder(self) -> Iterator[Path | None]:
        """Yield a folder to write in, so that an earlier prediction in `out` stays until this one is whole."""
        if (out := self._options.out) is None:
            yield None
            return
        drawn = self._slides if self._options.heatmaps else {}
        require_room(out, {slide: row["patient"] for slide, row in drawn.items()})
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=out) as draft:
            yield Path(draft)

    def _bags(self) -> dict[str, list[Part]]:
        store = self._store
        name = self._extractor.name
        studied, patches = self._model.conditions
        condition, names = choose_slides(store, self._cohort, studied, self._options.slides)
        chosen = [self._slides[slide] for slide in sorted(names)]
        failed = embed_missing(store, chosen, self._extractor, self._options.weights, self._resources)
        failed = {key.removeprefix(f"{self._cohort}/"): cause for key, cause in failed.items()}
        self.failures |= failed
        if name not in store.extractors():  # every slide failed
            return {}
        self._contents = store.contents(store.extractor(name))
        lease(self, [self._contents.table])
        patients = sorted({(self._cohort, row["patient"]) for row in chosen})
        bags = assemble_bags(Session(store), name, patients, slides=condition, patches=patches)
        unused = self._slides.keys() - {part.slide for parts in bags.values() for part in parts}
        self.slides_left_out.update(self._slides[slide]["patient"] for slide in unused)
        unchosen = f"for failing the condition ({self._options.slides or studied}) or as normal tissue"
        reasons = {unchosen: unused - names, "as excluded or without vectors": unused & names}
        for why, slides in reasons.items():
            if listed := sorted(slides - failed.keys()):
                log.warning("Left out %s, %s: %s.", counted(len(listed), "slide"), why, some(listed))
        return {patient: parts for (_, patient), parts in bags.items()}

    def _warn_of_other_filters(self, bags: dict[str, list[Part]]) -> None:
        known = self._model.card.filter_versions
        others = [part.slide for parts in bags.values() for part in parts if part.filter_version not in (None, *known)]
        if known and others and self._extractor.depends_on_filter:
            log.warning(
                "%s and the model's training slides were cut by different versions of the tissue filter, which can "
                "shift the scores. Remove the older vectors, embed again, and run the study again if it used them.",
                some(others),
            )

    def _training_patients(self) -> set[str]:
        """Find the patients whom the model knows by any slide, even one that is left out of their score."""
        found = fingerprints(self._store, self._extractor.name, self._slides.values())
        slides = ((self._slides[slide], contents) for (_, slide), contents in found.items())
        return {row["patient"] for row, contents in slides if self._model.was_trained_on(row, contents)}

    def _score_patient(self, patient: str, parts: list[Part], draft: Path | None) -> _Row:
        options = self._options
        slides = read_slides(self._contents, parts)
        patches = join_slides(slides)
        columns = self._scorer.predict(patches)
        novelty = max(self._scorer.novelty(vectors) for vectors, _ in slides)
        row = {
            "patient": patient,
            **score_columns(self._model, columns),
            "unfamiliar": novelty > 1,
            "novelty": novelty,
            "trained_on": patient in self._trained_on,
            "slides": len(parts),
            "slides_left_out": self.slides_left_out[patient],
            "patches": len(patches.vectors),
        }
        if options.keep_scores or (draft and options.heatmaps):
            evidence = self._scorer.explain(patches, columns).split([part.patches for part in parts])
            explained = list(zip(parts, evidence, strict=True))
            if options.keep_scores:
                self._patch_scores += [self._patch_row(patient, *pair) for pair in explained]
            if draft and options.heatmaps:
                self._write_page(draft, row, explained)
        return row

    def _patch_row(self, patient: str, part: Part, evidence: Evidence) -> _Row:
        return {
            "study": self._model.card.study,
            "extractor": self._extractor.name,
            "time": self._started,  # SQL hides scores from before the study's latest run, which may end meanwhile
            "cohort": part.cohort,
            "patient": patient,
            "slide": part.slide,
            "revision": part.revision,
            "filter_version": part.filter_version,
            "patch": part.patch_numbers,
            "score": evidence.scores,
            "attention": evidence.attention,
        }

    def _write_page(self, draft: Path, row: _Row, explained: list[tuple[Part, Evidence]]) -> None:
        from slidelake.reports.patient_page import PLACE_COLUMNS, ScoredSlide, write_patient

        slides = [
            ScoredSlide(self._slides[part.slide], read_part(self._contents, part, PLACE_COLUMNS), *evidence)
            for part, evidence in explained
        ]
        folder = draft / patient_folder(row["patient"])
        write_patient(folder, self._model.card, row, headline(self._model, row), slides)

    def _finish(self, rows: list[_Row], draft: Path | None) -> None:
        if self._patch_scores:
            table = self._store["patch_scores"]
            table.append(table.rows(self._patch_scores))
        scored = f"Scored {counted(len(rows), 'patient')} from {counted(sum(row['slides'] for row in rows), 'slide')}"
        if (out := self._options.out) and draft:
            with (draft / SCORES_FILE).open("w", newline="", encoding="utf-8") as file:
                write_csv(file, list(rows[0]), (list(row.values()) for row in rows))
            replace_prediction(out, draft)
        log.info("%s%s", scored, f": {out / SCORES_FILE}" if out else ".")
        for sentence in how_calls_are_made(self._model):
            log.info("%s", sentence)
        if seen := [row["patient"] for row in rows if row["trained_on"]]:
            log.warning("The model was trained on %s, so their scores are no test of it.", some(seen))
        if strange := [row["patient"] for row in rows if row["unfamiliar"]]:
            log.warning("Slides of %s are unlike the training slides, so their scores may mean nothing.", some(strange))
