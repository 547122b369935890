"""From slides to a table of patients' scores, and the evidence for each."""

import datetime
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from slidelake.bags.bag import join_slides
from slidelake.cluster.session import Resources
from slidelake.console import log, progress
from slidelake.errors import InputError, PartlyFailedError, SlideError, refuse, some
from slidelake.extraction.embed import Limits, embed
from slidelake.extraction.request import as_extractor, resolve_exactly
from slidelake.ingest.formats import SUFFIXES
from slidelake.ingest.importing import import_features
from slidelake.ingest.slides import add_slides
from slidelake.models.network import MODELS
from slidelake.outputs import file_name, replacing, write_csv
from slidelake.prediction.model import Model
from slidelake.prediction.outcome import score_columns, score_meaning
from slidelake.prediction.scorer import Evidence, Scorer
from slidelake.sql.bags import NOT_NORMAL, Part, assemble_bags, read_part, read_slides
from slidelake.sql.session import Session
from slidelake.store.store import Contents, Store, StoredExtractor, require_same

_FEW_SLIDES = 4  # Ray takes longer to start than a GPU takes for these
_NEW = "new"


@dataclass(frozen=True)
class Options:
    out: Path | None
    heatmaps: bool = True
    keep_scores: bool = False
    weights: Path | None = None
    extractor: str | None = None
    """The lake's name for the model's extractor, where that differs."""


def predict_files(
    model: Model, paths: Sequence[str | os.PathLike[str]], options: Options, resources: Resources, **naming: Any
) -> pa.Table:
    """The slides pass through a lake of their own, so they are read, embedded and bagged just as in training."""
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    failures: dict[str, str] = {}
    with tempfile.TemporaryDirectory(prefix=".lake-", dir=options.out) as folder:
        store = Store(folder)
        try:
            _enter(store, model.card.extractor, paths, naming)
        except PartlyFailedError as error:
            if isinstance(error, InputError):
                raise
            failures = error.failures
        few = len(store.slides(_NEW)) <= _FEW_SLIDES
        resources = replace(resources, ray=False) if few else resources
        return _predict(model, store, _NEW, NOT_NORMAL, replace(options, extractor=None), resources, failures)


def predict_cohort(model: Model, store: Store, cohort: str, options: Options, resources: Resources) -> pa.Table:
    return _predict(model, store, cohort, model.card.slides, options, resources, {})


def _enter(
    store: Store, extractor: StoredExtractor, paths: Sequence[str | os.PathLike[str]], naming: dict[str, Any]
) -> None:
    are_vectors = [
        Path(it).suffix.lower() in SUFFIXES or any(any(Path(it).rglob(f"*{s}")) for s in SUFFIXES) for it in paths
    ]
    if not extractor.imported:
        if any(Path(it).suffix.lower() in (".h5", ".hdf5", ".pt") for it in paths):
            raise InputError("This model was trained on vectors that slidelake made, and takes no others. Give slides.")
        add_slides(store, _NEW, paths, **naming)
    elif all(are_vectors):
        import_features(store, _NEW, paths, extractor=extractor.name, **naming)
    else:
        raise InputError(
            f"This model was trained on imported vectors ({extractor.name}), and slidelake cannot make those from "
            "slides. Give feature files that the same tool made with the same settings."
        )


def _vectors(
    model: Model, store: Store, cohort: str, chosen: str, options: Options, resources: Resources
) -> tuple[Contents, dict[str, str]]:
    """Embed what is missing. Returns the vectors, and the slides that failed."""
    trained, failures = model.card.extractor, {}
    name = options.extractor or trained.name
    if trained.imported or name in store.extractors():
        try:
            require_same(store.extractor(name), replace(trained, name=name))
        except InputError as error:
            cause = str(error).partition(", and vectors")[0]
            raise InputError(
                f"These are not the vectors that the model was trained on. {cause}. Use --extractor."
            ) from None
    if not trained.imported:
        sql = f"SELECT slide FROM slides WHERE cohort = $cohort AND ({chosen}\n)"
        names = {slide for (slide,) in Session(store).sql(sql, {"cohort": cohort}).fetchall()}
        wanted = resolve_exactly(as_extractor(trained).model_copy(update={"name": name}), options.weights, store)
        try:
            embed(store, [it for it in store.slides(cohort) if it["slide"] in names], [wanted], resources, Limits())
        except PartlyFailedError as error:
            failures = error.failures
        if name not in store.extractors():
            refuse(failures, total=len(failures), what="slides failed")
    return store.contents(store.extractor(name)), failures


def _predict(
    model: Model,
    store: Store,
    cohort: str,
    chosen: str,
    options: Options,
    resources: Resources,
    failures: dict[str, str],
) -> pa.Table:
    slides = {row["slide"]: row for row in store.slides(cohort)}
    contents, unembedded = _vectors(model, store, cohort, chosen, options, resources)
    failures, name = failures | unembedded, options.extractor or model.card.extractor.name
    patients = sorted({(cohort, row["patient"]) for row in slides.values()})
    bags = assemble_bags(Session(store), name, patients, slides=chosen, patches=model.card.patches)
    if unused := slides.keys() - {part.slide for bag in bags.values() for part in bag}:
        log.warning("Left out, as normal tissue, excluded, or without vectors: %s.", some(sorted(unused)))
    use_gpu = torch.cuda.is_available() and resources.gpus != 0
    scorer, rows, kept = Scorer(model, torch.device("cuda" if use_gpu else "cpu")), [], []
    with progress("Predicting", len(bags)) as show:
        for done, ((_, patient), parts) in enumerate(bags.items(), 1):
            try:
                row, evidence = _one_patient(model, scorer, contents, patient, parts, options)
            except SlideError as error:
                failures[patient] = str(error)
                continue
            rows.append(row | {"slides_left_out": sum(slides[it]["patient"] == patient for it in unused)})
            if options.keep_scores:
                kept += [_score_row(model, name, patient, part, own) for part, own in zip(parts, evidence, strict=True)]
            if options.out and options.heatmaps:
                from slidelake.reports.patient import write_patient

                places = [read_part(contents, part, ["x", "y", "extent", "x_um", "y_um"]) for part in parts]
                shown = [(slides[part.slide], *rest) for part, *rest in zip(parts, places, evidence, strict=True)]
                write_patient(options.out / file_name(patient), model.card, rows[-1], score_meaning(model, row), shown)
            show(done, f"{done:,} of {len(bags):,} patients")
    store["patch_scores"].append(store["patch_scores"].rows(kept))
    if rows and options.out:
        with replacing(options.out / "predictions.csv") as draft, draft.open("w", newline="", encoding="utf-8") as file:
            write_csv(file, list(rows[0]), (list(row.values()) for row in rows))
    _warn(rows)
    if not rows and not failures:
        raise InputError("No slide is left to score. Check the slides, and the study's `slides` condition.")
    refuse(failures, total=len(failures) + len(rows), what="slides or patients could not be scored")
    return pa.Table.from_pylist(rows)


def _one_patient(
    model: Model, scorer: Scorer, contents: Contents, patient: str, parts: list[Part], options: Options
) -> tuple[dict[str, Any], list[Evidence]]:
    slides, configuration = read_slides(contents, parts), model.configuration
    patches, limit = join_slides(slides), MODELS[configuration.model].max_patches
    if configuration.needs_positions and patches.positions is None:
        raise SlideError(
            "the model needs patches' coordinates, and these came without them. Import files that have them"
        )
    if configuration.bagging.bag_size == "all" and len(patches.vectors) > limit * (2 if configuration.merging else 1):
        raise SlideError(f"{configuration.model} takes up to {limit:,} patches. Train it with a bag_size")
    columns, novelty = scorer.predict(patches), max(scorer.novelty(vectors) for vectors, _ in slides)
    row = {"patient": patient, **score_columns(model, columns), "unfamiliar": novelty > 1, "novelty": novelty}
    row |= {"trained_on": model.was_trained_on(patient), "slides": len(parts), "patches": len(patches.vectors)}
    if not options.keep_scores and not (options.out and options.heatmaps):
        return row, []
    whole, ends = scorer.explain(patches, columns), np.cumsum([part.patches for part in parts])[:-1]
    return row, list(map(Evidence, np.split(whole.scores, ends), np.split(whole.attention, ends)))


def _score_row(model: Model, extractor: str, patient: str, part: Part, evidence: Evidence) -> dict[str, Any]:
    slide = {"cohort": part.cohort, "patient": patient, "slide": part.slide, "revision": part.revision}
    values = {"patch": part.patch_numbers, "score": evidence.scores.astype(np.float32), "attention": evidence.attention}
    return (
        slide
        | values
        | {"study": model.card.study, "extractor": extractor, "time": datetime.datetime.now(datetime.UTC)}
    )


def _warn(rows: list[dict[str, Any]]) -> None:
    if seen := [row["patient"] for row in rows if row["trained_on"]]:
        log.warning("The model was trained on %s, so their scores are no test of it.", some(seen))
    if strange := [row["patient"] for row in rows if row["unfamiliar"]]:
        log.warning("Slides of %s are unlike the training slides, so their scores may mean nothing.", some(strange))
