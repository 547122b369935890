"""Getting new slides' vectors, made just as those that the model was trained on."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from slidelake._util.console import log
from slidelake.data.ingest.add_slides import add_slides
from slidelake.data.ingest.import_features import import_features
from slidelake.data.ingest.slide_table import SlideRow
from slidelake.data.sql.session import Session
from slidelake.data.sql.slide_choice import answerable, scorable, undecided
from slidelake.data.store.identity import Naming
from slidelake.data.store.store import Store, StoredExtractor, differences
from slidelake.errors import InputError, PartlyFailedError, SlideError, counted, some
from slidelake.runtime.connection import Resources
from slidelake.slides.names import FEATURE_SUFFIXES, slide_name
from slidelake.workflows.embed.embed_slides import Limits, embed, plan_work
from slidelake.workflows.embed.request import as_extractor, resolve_exactly

Failures = dict[str, str]  # the cause, by file, slide or patient

_OVERRULE = "Give --slides another condition, or `--slides true` to score them all."
_FEW_SLIDES = 4  # Ray takes longer to start than a GPU takes for these


def enter_files(
    store: Store, cohort: str, paths: Sequence[str | os.PathLike[str]], trained: StoredExtractor, **naming: Any
) -> Failures:
    """Add slides or import vectors, whichever the model takes."""
    for path in map(Path, paths):
        if trained.imported and path.exists() and not _holds_features(path):
            raise InputError(
                f"{path} holds no feature files. This model was trained on imported vectors ({trained.name}), which "
                "slidelake cannot make from slides. Give files that the same tool made with the same settings."
            )
        if not trained.imported and path.suffix.lower() in (".h5", ".hdf5", ".pt"):  # Parquet may be a manifest
            raise InputError(
                f"{path} holds another tool's vectors, and this model takes only those that it makes. Give the slides."
            )
    try:
        with _silenced():  # their messages are about a lake that the user never sees
            if trained.imported:
                patch_um = trained.record["method"].get("patch_um")  # for files that do not state it
                import_features(store, cohort, paths, extractor=trained.name, patch_um=patch_um, **naming)
            else:
                add_slides(store, cohort, paths, **naming)
    except PartlyFailedError as error:
        if isinstance(error, InputError):  # every one of them
            raise
        return error.failures
    return {}


def patients_of(files: Failures, patient_regex: str | None) -> Iterator[str]:
    """Yield the patient of each refused file, where its name tells."""
    for name in (slide_name(Path(file)) for file in files):
        with suppress(SlideError):
            yield Naming(patient_regex).of_new(name)


def _holds_features(path: Path) -> bool:
    return any(file.suffix.lower() in FEATURE_SUFFIXES for file in (path.rglob("*") if path.is_dir() else [path]))


@contextmanager
def _silenced() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def choose_slides(store: Store, cohort: str, studied: str, given: str | None) -> tuple[str, set[str]]:
    """Return the SQL that chooses the slides to score, and their names. `given` replaces the study's condition."""
    session = Session(store)
    condition = given or answerable(session, studied)  # in the user's own, a column that is absent is a slip

    def where(test: str) -> list[str]:
        query = f"SELECT slide FROM slides WHERE cohort = $cohort AND {test} ORDER BY slide"
        try:
            return list(session.table(session.sql(query, {"cohort": cohort}))["slide"].to_pylist())
        except InputError as error:
            raise InputError(f"These slides cannot be chosen by ({given or studied}). {error}\n{_OVERRULE}") from None

    if not (names := where(scorable(condition))):
        raise InputError(
            f"Each of these slides fails the condition ({given or studied}) or is normal tissue. {_OVERRULE}"
        )
    if unknown := where(f"excluded IS NULL AND {undecided(condition)}"):
        log.warning(
            "Scoring %s not known to meet the condition (%s): %s.",
            counted(len(unknown), "slide"),
            given or studied,
            some(unknown),
        )
    return scorable(condition), set(names)


def embed_missing(
    store: Store, slides: Sequence[SlideRow], trained: StoredExtractor, weights: Path | None, resources: Resources
) -> Failures:
    """Embed the slides that lack vectors. `trained` is the model's extractor, under its name in this lake."""
    is_stored = trained.imported or trained.name in store.extractors()
    if is_stored and (changes := differences(store.extractor(trained.name), trained)):
        remedy = "Give vectors made in the same way" if trained.imported else "Give --extractor a new name to embed as"
        raise InputError(f"These are not the vectors that the model was trained on ({some(changes, 3)}). {remedy}.")
    if trained.imported:
        return {}
    wanted = [resolve_exactly(as_extractor(trained).model_copy(update={"name": trained.name}), weights, store)]
    if len(plan_work(store, slides, wanted)) <= (1 if resources.address else _FEW_SLIDES):
        resources = replace(resources, ray=False, address=None)
    try:
        embed(store, slides, wanted, resources, Limits())
    except PartlyFailedError as error:
        return error.failures
    return {}
