"""From fits' outputs to each configuration's predictions and its final model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from slidelake.tasks.regression import Regression
from slidelake.tasks.task import Bounds, Calibration, Columns, Task, ensemble, take
from slidelake.training.configuration import BASELINE
from slidelake.training.splits import Split

TRIVIAL, SELECTED = "trivial", "selected"
SMALLEST_FOLD = 8


@dataclass(frozen=True)
class Design:
    """What all of a study's configurations are scored on. The training cohort's patients come first."""

    task: Task
    targets: np.ndarray
    groups: np.ndarray
    external: dict[str, np.ndarray]
    """The numbers of each external set's patients."""
    refit: bool
    resamples: int

    def main_metric(self, patients: np.ndarray, columns: Columns) -> float:
        found = self.task.metrics(np.ones((1, len(patients))), self.targets[patients], columns)
        return float(found[self.task.main_metric][0])


@dataclass(frozen=True)
class Fit:
    """As training left it: see `Trained`. `outputs` has a row for every patient of the design."""

    key: str | None
    split: Split
    calibration: Calibration
    outputs: np.ndarray
    impartial: np.ndarray
    cost: dict[str, float]


@dataclass(frozen=True)
class Candidate:
    """A configuration, with a fit for each split."""

    extractor: str
    model: str
    task: Task
    """With the configuration's loss."""
    head_only: bool
    """Whether only a head was solved, to which the validation patients contribute too."""
    fits: list[Fit]


@dataclass(frozen=True)
class Member:
    """A fit, with its predictions for every patient."""

    key: str | None
    split: Split
    calibration: Calibration
    columns: Columns
    validation: float
    """The main metric on its inner validation patients."""
    head_only: bool
    cost: dict[str, float]


@dataclass(frozen=True)
class Predicted:
    """A row for each patient and seed, out of fold; or for each patient of an external set, by the final model."""

    patients: np.ndarray
    columns: Columns
    seeds: np.ndarray | None = None
    folds: np.ndarray | None = None
    together: bool = False
    """Whether the folds are too small to score, so that each seed's are ranked together."""


@dataclass(frozen=True)
class Scored:
    name: str
    extractor: str | None
    model: str
    members: list[Member]
    final: list[Member]
    """Those whose ensemble is the configuration's model."""
    bounds: Bounds
    splits: dict[str, Predicted]

    @property
    def tested(self) -> list[Member]:
        return _tested(self.members)

    @property
    def validation(self) -> float:
        defined = [member.validation for member in self.members if not math.isnan(member.validation)]
        return float(np.mean(defined)) if defined else math.nan


def score(design: Design, candidates: Mapping[str, Candidate]) -> list[Scored]:
    """The candidates, then `selected` if there is a choice of MIL configurations, and last `trivial`."""
    members = {
        name: [_member(design, candidate.task, fit, head_only=candidate.head_only) for fit in candidate.fits]
        for name, candidate in candidates.items()
    }
    if len(rivals := [members[name] for name, candidate in candidates.items() if candidate.model != BASELINE]) > 1:
        # Chosen fold by fold: one choice over all folds would have seen each test patient in some validation split.
        members[SELECTED] = [max(fold, key=_merit) for fold in zip(*rivals, strict=True)]
    members[TRIVIAL] = [_constant(design, fit.split) for fit in next(iter(candidates.values())).fits]
    together = _too_small(design, _tested(members[TRIVIAL]))
    return [_scored(design, name, candidates.get(name), own, together=together) for name, own in members.items()]


def best_on_validation(scored: Sequence[Scored]) -> Scored:
    return max((own for own in scored if own.extractor), key=_merit)


def can_be_ranked(design: Design, trivial: Member) -> bool:
    """Whether a test fold's targets define the main metric."""
    return not math.isnan(design.main_metric(trivial.split.test, take(trivial.columns, trivial.split.test)))


def _merit(own: Member | Scored) -> float:
    """Rounded, so that a tie goes to the grid's first configuration rather than to rounding noise."""
    return -math.inf if math.isnan(own.validation) else round(own.validation, 6)


def _tested(members: list[Member]) -> list[Member]:
    return [member for member in members if member.split.fold is not None]


def _member(design: Design, task: Task, fit: Fit, *, head_only: bool) -> Member:
    split = fit.split
    calibration = task.finish(
        fit.calibration, design.targets, fit.outputs, train=split.train, validation=split.validation
    )
    # Each half's outputs come from a checkpoint of its own.
    halves = task.decode(fit.impartial, calibration) | {"fold": split.validation_halves(design.targets)}
    validation = design.main_metric(split.validation, halves)
    return Member(fit.key, split, calibration, task.decode(fit.outputs, calibration), validation, head_only, fit.cost)


def _constant(design: Design, split: Split) -> Member:
    task = design.task.model_copy(update={"loss": design.task.linear_loss})
    calibration = task.calibrate(design.targets[split.known])
    constant = task.constant(task.encode(design.targets, calibration)[split.known])
    outputs = np.tile(constant, (len(design.targets), 1))
    return _member(design, task, Fit(None, split, calibration, outputs, outputs[split.validation], {}), head_only=True)


def _too_small(design: Design, trivial: list[Member]) -> bool:
    """Whether most test patients are in folds that cannot be scored alone."""
    sizes = np.array([len(member.split.test) for member in trivial])
    scorable = [len(member.split.test) >= SMALLEST_FOLD and can_be_ranked(design, member) for member in trivial]
    return any(member.split.fold for member in trivial) and bool(2 * sizes[scorable].sum() < sizes.sum())


def _scored(design: Design, name: str, candidate: Candidate | None, members: list[Member], *, together: bool) -> Scored:
    tested = _tested(members)
    final = [member for member in members if (member.split.fold is None) == design.refit]
    bounds = _fit_bounds(design, tested, final)
    splits = {"test": _out_of_fold(design, tested, together=together)} if tested else {}
    for split, patients in design.external.items():
        columns = ensemble([take(member.columns, patients) for member in final])
        splits[split] = Predicted(patients, columns | design.task.bounds(columns, bounds))
    extractor, model = (candidate.extractor, candidate.model) if candidate else (None, name)
    return Scored(name, extractor, model, members, final, bounds, splits)


def _fit_bounds(design: Design, tested: list[Member], otherwise: list[Member]) -> Bounds:
    """On the test patients of `tested` or, if there are none, on the validation patients of `otherwise`."""
    held_out = [(member, member.split.test if tested else member.split.validation) for member in tested or otherwise]
    patients = np.concatenate([rows for _, rows in held_out])
    columns = _stacked([take(member.columns, rows) for member, rows in held_out])
    return design.task.fit_bounds(design.targets[patients], columns, len(set(patients)))


def _out_of_fold(design: Design, tested: list[Member], *, together: bool) -> Predicted:
    places = [(member.split.seed, member.split.fold, patient) for member in tested for patient in member.split.test]
    seeds, folds, patients = np.array(places).T
    parts = [take(member.columns, member.split.test) for member in tested]
    predictions = {"prediction": np.concatenate([columns["prediction"] for columns in parts])}
    for number, (member, columns) in enumerate(zip(tested, parts, strict=True)):
        split = member.split
        if isinstance(design.task, Regression):  # from the other folds, so that its coverage is a fair test
            if (others := (seeds == split.seed) & (folds != split.fold)).any():
                targets = design.targets[patients[others]]
                bounds = design.task.fit_bounds(targets, take(predictions, others), len(targets))
            else:
                bounds = _fit_bounds(design, [], [member])
            columns |= design.task.bounds(columns, bounds)
        if together:
            columns["scores"] = standardised(member.columns["scores"], split.train)[split.test]
        columns["fold"] = np.full(len(split.test), split.seed if together else number)
    return Predicted(patients, _stacked(parts), seeds, folds, together)


def standardised(scores: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """By the mean and deviation of these patients' scores."""
    shifted = scores - scores[0]  # so that a constant becomes exactly 0, and not rounding noise
    spread = shifted[patients].std(axis=0)
    return (shifted - shifted[patients].mean(axis=0)) / np.where(spread > 0, spread, 1)


def _stacked(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
