"""The fields of a run's record, which the lake stores as JSON.

Lakes hold these keys, so none may be renamed. Runs of the first release lack those that are `NotRequired`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from slidelake.data.store.store import Snapshot

Patients = Sequence[Sequence[str]]
"""A cohort and a name for each patient."""


class StudyRecord(TypedDict):
    """The study file, with its defaults filled in. `Study` describes the fields."""

    name: str
    patients: str | dict[str, str]
    external: dict[str, str]
    task: dict[str, Any]
    slides: str
    patches: str | None
    grid: dict[str, list[Any]]
    folds: int
    split: str | list[int] | None
    group_by: str | None
    seeds: list[int]
    final: str
    resamples: int


class PatientSetRecord(TypedDict):
    """How many patients a query gave, a summary of their targets, and who was left out, by reason."""

    patients: int
    targets: str
    left_out: Mapping[str, Patients]


class SplitRecord(TypedDict):
    """One split, as positions in the population's `patients`. A fit on the whole cohort has no fold."""

    seed: int
    fold: int | None
    train: list[int]
    validation: list[int]
    test: list[int]


class ConfigurationRecord(TypedDict):
    """A configuration's settings, the keys of its fits in the order of the splits, and its final model."""

    settings: dict[str, Any]
    fits: list[str]
    final: list[str]
    calibrations: NotRequired[list[dict[str, Any]]]
    bounds: NotRequired[list[dict[str, Any] | None]]
    margin: NotRequired[float | None]  # only in the first release, in place of `bounds`


class PopulationRecord(TypedDict):
    """One population: its patients, its splits, and what was trained on them."""

    task: dict[str, Any]
    patients: Patients  # the training patients, and then each external set's
    rolls: dict[str, PatientSetRecord]  # the training patients under `test`, and then each external set
    notes: list[str]
    scoring_notes: NotRequired[list[str]]
    copies: NotRequired[Sequence[Patients]]  # sets of patients who have the same slide
    fingerprints: NotRequired[dict[str, list[list[str]]]]  # by extractor, for each training patient
    splits: list[SplitRecord]
    extractors: dict[str, dict[str, Any]]  # the fields of each `StoredExtractor`
    distributions: list[dict[str, Any]]  # the targets before and after each kind of upsampling
    best: str  # the configuration that did best on inner validation
    configurations: dict[str, ConfigurationRecord]


class RunRecord(TypedDict):
    """Everything that is needed to reproduce a run."""

    study: StudyRecord
    code_version: str
    scoring: NotRequired[str]
    snapshot: Snapshot
    inputs: NotRequired[dict[str, str]]  # digests of the labels, slides and vectors that it read
    main_metric: str
    patients: Patients  # including those who were left out
    fits: list[str]
    populations: dict[str, PopulationRecord]
