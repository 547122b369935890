"""From fits' outputs to each configuration's predictions and its final model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from slidelake.tasks.regression import Regression
from slidelake.tasks.task import Bounds, Calibration, Columns, Task, ensemble, take
from slidelake.training.configuration import Configuration
from slidelake.training.splits import Split

SMALLEST_FOLD = 8


@dataclass(frozen=True)
class Design:
    """What all of a study's configurations are scored on. The training cohort's patients come first."""

    task: Task
    targets: np.ndarray
    groups: np.ndarray
    external: dict[str, np.ndarray]  # the positions of each external set's patients
    refit: bool
    resamples: int

    def metrics(self, patients: np.ndarray, columns: Columns) -> dict[str, float]:
        """Compute every metric for these patients. `columns` has a row for each of them."""
        found = self.task.metrics(np.ones((1, len(patients))), self.targets[patients], columns)
        return {metric: float(value) for metric, (value,) in found.items()}


@dataclass(frozen=True)
class Fit:
    """A fit as training left it: see `Trained`. `outputs` has a row for every patient of the design."""

    key: str  # empty for the trivial predictor
    split: Split
    calibration: Calibration
    outputs: np.ndarray
    impartial: np.ndarray
    cost: dict[str, float]


@dataclass(frozen=True)
class ScoredFit:
    """A fit, with its predictions for every patient."""

    key: str  # empty for the trivial predictor
    split: Split
    calibration: Calibration
    columns: Columns
    validation: float  # the main metric on its inner validation patients
    head_only: bool  # whether only a linear head was fitted, which uses the validation patients too
    cost: dict[str, float]


@dataclass(frozen=True)
class Predictions:
    """A row for each patient and seed, out of fold; or for each patient of an external set, by the final model."""

    patients: np.ndarray
    columns: Columns
    seeds: np.ndarray | None = None
    folds: np.ndarray | None = None
    together: bool = False  # whether the folds are too small to score, so that each seed's are ranked together


@dataclass(frozen=True)
class ScoredConfiguration:
    """A configuration's fits, its final model, and its predictions for each test or external set."""

    name: str
    extractor: str | None
    model: str
    fits: list[ScoredFit]
    final: list[ScoredFit]  # the fits whose ensemble is the configuration's model
    bounds: Bounds
    splits: dict[str, Predictions]

    @property
    def tested(self) -> list[ScoredFit]:
        """The fits that have a test fold, which a refit lacks."""
        return _tested(self.fits)

    @property
    def validation(self) -> float:
        """The mean of the main metric on inner validation, over the fits for which it is defined."""
        defined = [fit.validation for fit in self.fits if not math.isnan(fit.validation)]
        return float(np.mean(defined)) if defined else math.nan


def score(
    design: Design, configurations: Mapping[str, Configuration], trained: Mapping[str, Sequence[Fit]]
) -> list[ScoredConfiguration]:
    """Score each configuration's fits, then `selected` if there is a choice of MIL ones, and last `trivial`."""
    fits = {}
    for name, configuration in configurations.items():
        task = configuration.adapt(design.task)
        fits[name] = [_score_fit(design, task, fit, head_only=not configuration.optimiser) for fit in trained[name]]
    if len(rivals := [fits[name] for name in configurations if not configurations[name].is_baseline]) > 1:
        # Chosen fold by fold: one choice over all folds would have seen each test patient in some validation split.
        fits["selected"] = [max(fold, key=_validation_rank) for fold in zip(*rivals, strict=True)]
    fits["trivial"] = [_trivial_fit(design, fit.split) for fit in next(iter(trained.values()))]
    together = _too_small(design, _tested(fits["trivial"]))
    return [_combine(design, name, configurations.get(name), fits[name], together=together) for name in fits]


def best_on_validation(scored: Sequence[ScoredConfiguration]) -> ScoredConfiguration:
    """Return the trained configuration that did best on inner validation."""
    return max((configuration for configuration in scored if configuration.extractor), key=_validation_rank)


def can_be_ranked(design: Design, trivial: ScoredFit) -> bool:
    """Tell whether the targets of this fit's test fold define the main metric."""
    metrics = design.metrics(trivial.split.test, take(trivial.columns, trivial.split.test))
    return not math.isnan(metrics[design.task.main_metric])


def _validation_rank(scored: ScoredFit | ScoredConfiguration) -> float:
    """Round the value, so that a tie goes to the grid's first configuration rather than to rounding noise."""
    return -math.inf if math.isnan(scored.validation) else round(scored.validation, 6)


def _tested(fits: list[ScoredFit]) -> list[ScoredFit]:
    return [fit for fit in fits if fit.split.fold is not None]


def _score_fit(design: Design, task: Task, fit: Fit, *, head_only: bool) -> ScoredFit:
    split = fit.split
    targets = design.targets
    calibration = task.finish(fit.calibration, targets, fit.outputs, train=split.train, validation=split.validation)
    # Each half's outputs come from a checkpoint of its own.
    halves = task.decode(fit.impartial, calibration) | {"fold": split.validation_halves(targets)}
    validation = design.metrics(split.validation, halves)[design.task.main_metric]
    columns = task.decode(fit.outputs, calibration)
    return ScoredFit(fit.key, split, calibration, columns, validation, head_only, fit.cost)


def _trivial_fit(design: Design, split: Split) -> ScoredFit:
    task = design.task.model_copy(update={"loss": design.task.linear_loss})
    calibration = task.calibrate(design.targets[split.known])
    constant = task.constant(task.encode(design.targets, calibration)[split.known])
    outputs = np.tile(constant, (len(design.targets), 1))
    return _score_fit(design, task, Fit("", split, calibration, outputs, outputs[split.validation], {}), head_only=True)


def _too_small(design: Design, trivial: list[ScoredFit]) -> bool:
    """Tell whether most test patients are in folds that cannot be scored alone."""
    sizes = np.array([len(fit.split.test) for fit in trivial])
    scorable = [len(fit.split.test) >= SMALLEST_FOLD and can_be_ranked(design, fit) for fit in trivial]
    return any(fit.split.fold for fit in trivial) and bool(2 * sizes[scorable].sum() < sizes.sum())


def _combine(
    design: Design, name: str, configuration: Configuration | None, fits: list[ScoredFit], *, together: bool
) -> ScoredConfiguration:
    tested = _tested(fits)
    final = [fit for fit in fits if (fit.split.fold is None) == design.refit]
    bounds = _fit_bounds(design, tested, final)
    splits = {"test": _out_of_fold(design, tested, together=together)} if tested else {}
    for split, patients in design.external.items():
        columns = ensemble([take(fit.columns, patients) for fit in final])
        splits[split] = Predictions(patients, columns | design.task.bounds(columns, bounds))
    extractor, model = (configuration.extractor, configuration.model) if configuration else (None, name)
    return ScoredConfiguration(name, extractor, model, fits, final, bounds, splits)


def _fit_bounds(design: Design, tested: list[ScoredFit], otherwise: list[ScoredFit]) -> Bounds:
    """Fit intervals to the test patients of `tested`, or else to the validation patients of `otherwise`."""
    held_out = [(fit, fit.split.test if tested else fit.split.validation) for fit in tested or otherwise]
    patients = np.concatenate([rows for _, rows in held_out])
    columns = _stacked([take(fit.columns, rows) for fit, rows in held_out])
    return design.task.fit_bounds(design.targets[patients], columns, len(set(patients)))


def _out_of_fold(design: Design, tested: list[ScoredFit], *, together: bool) -> Predictions:
    places = [(fit.split.seed, fit.split.fold, patient) for fit in tested for patient in fit.split.test]
    seeds, folds, patients = np.array(places).T
    parts = [take(fit.columns, fit.split.test) for fit in tested]
    predictions = {"prediction": np.concatenate([columns["prediction"] for columns in parts])}
    for number, (fit, columns) in enumerate(zip(tested, parts, strict=True)):
        split = fit.split
        if isinstance(design.task, Regression):  # from the other folds, so that its coverage is a fair test
            if (others := (seeds == split.seed) & (folds != split.fold)).any():
                targets = design.targets[patients[others]]
                bounds = design.task.fit_bounds(targets, take(predictions, others), len(targets))
            else:
                bounds = _fit_bounds(design, [], [fit])
            columns |= design.task.bounds(columns, bounds)
        if together:
            columns["scores"] = standardised(fit.columns["scores"], split.train)[split.test]
        columns["fold"] = np.full(len(split.test), split.seed if together else number)
    return Predictions(patients, _stacked(parts), seeds, folds, together)


def standardised(scores: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Standardise all the scores by the mean and standard deviation of these patients' scores."""
    shifted = scores - scores[0]  # so that a constant becomes exactly 0, and not rounding noise
    spread = shifted[patients].std(axis=0)
    return (shifted - shifted[patients].mean(axis=0)) / np.where(spread > 0, spread, 1)


def _stacked(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
