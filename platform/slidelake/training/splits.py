"""Dividing patients. Those who share a group, and always those who share a name, stay on one side."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from slidelake.errors import InputError, some
from slidelake.training.dealing import deal

_PARTS = {"train": "train", "training": "train", "val": "validation", "valid": "validation"}
_PARTS |= {"validation": "validation", "test": "test", "testing": "test"}


@dataclass(frozen=True)
class Split:
    """The patients that one fit trains, validates and is tested on, by their numbers."""

    seed: int
    fold: int | None
    """None for a fit on the whole cohort."""
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    groups: np.ndarray
    extra: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """Training patients drawn again by upsampling."""

    @property
    def known(self) -> np.ndarray:
        """The training fold: all whose targets the fit may use."""
        return np.concatenate([self.train, self.validation])

    def validation_halves(self, targets: np.ndarray) -> np.ndarray:
        """Give each validation patient a half, 0 or 1, so that both halves have similar targets."""
        return np.lexsort(targets[self.validation].T[::-1]).argsort() % 2


def link(*memberships: Sequence[tuple[int, object]], count: int) -> np.ndarray:
    """Number the groups of `count` patients, joining any two who share a value within one list of (patient, value).

    A joined group keeps the number of the side that had the value first. Fits' keys and seeded splits depend on these
    numbers, so SciPy's own choice of roots is not used.
    """
    groups = DisjointSet(range(count))
    numbers = np.arange(count)  # by each group's root
    for membership in memberships:
        first_with: dict[object, int] = {}
        for patient, value in membership:
            first = first_with.setdefault(value, patient)
            number = numbers[groups[first]]
            groups.merge(first, patient)
            numbers[groups[first]] = number
    return numbers[[groups[patient] for patient in range(count)]]


@dataclass(frozen=True)
class Splitter:
    """Makes stratified splits. `strata` and `groups` have an entry for each patient."""

    strata: np.ndarray
    groups: np.ndarray
    validation_share: float

    def folds(self, count: int, seed: int) -> list[Split]:
        """Split for cross-validation, so that each patient is tested in one of `count` folds."""
        parts = self._partition(np.arange(len(self.strata)), count, seed)
        return [self.around(test, seed, fold) for fold, test in enumerate(parts)]

    def holdout(self, ratios: tuple[int, int, int], seed: int) -> list[Split]:
        """Make one split, in the ratios of training to validation to test."""
        train, validation, test = self._deal(np.arange(len(self.strata)), ratios, seed)
        return [Split(seed, 0, train, validation, test, self.groups)]

    def given(self, values: Sequence[str], seed: int) -> list[Split]:
        """Follow the user's own split: each patient's value is train, validation or test, or the name of a fold."""
        named = np.array([_PARTS.get(value.lower(), value) for value in values])
        if len({*zip(self.groups, named, strict=True)}) > len(set(self.groups)):
            raise InputError("the split puts one patient, or one group, on two sides. Correct its column")
        kinds = sorted(set(named.tolist()), key=lambda name: (len(name), name))
        if not set(kinds) & set(_PARTS) and len(kinds) > 1:
            return [self.around(np.flatnonzero(named == kind), seed, fold) for fold, kind in enumerate(kinds)]
        if set(kinds) - {"validation"} != {"train", "test"}:
            raise InputError(f"the split holds {some(kinds)}. Give train, test and perhaps validation, or fold numbers")
        train, validation, test = (np.flatnonzero(named == part) for part in ("train", "validation", "test"))
        return [Split(seed, 0, train, validation, test, self.groups) if len(validation) else self.around(test, seed, 0)]

    def around(self, test: np.ndarray, seed: int, fold: int | None) -> Split:
        """Make the split that tests on `test`. Everyone else trains, except for an inner validation set."""
        rest = np.setdiff1d(np.arange(len(self.strata)), test)
        count = min(round(1 / self.validation_share), max(2, len(set(self.groups[rest]))))
        parts = self._partition(rest, count, seed)
        validation = min(parts, key=lambda part: abs(len(part) - len(rest) / count))
        return Split(seed, fold, np.setdiff1d(rest, validation), validation, test, self.groups)

    def _partition(self, patients: np.ndarray, count: int, seed: int) -> list[np.ndarray]:
        """Divide patients into `count` parts of equal size."""
        from sklearn.model_selection import StratifiedKFold  # a second to import

        strata = self.strata[patients]
        # scikit-learn's way with groups barely heeds the seed, and it refuses strata that are all smaller than `count`.
        if len(set(self.groups[patients])) < len(patients) or np.bincount(strata).max(initial=0) < count:
            return self._deal(patients, [1] * count, seed)
        with warnings.catch_warnings(action="ignore"):  # a stratum may be smaller than the number of folds
            folds = StratifiedKFold(count, shuffle=True, random_state=seed).split(strata, strata)
            return [patients[part] for _, part in folds]

    def _deal(self, patients: np.ndarray, shares: Sequence[int], seed: int) -> list[np.ndarray]:
        groups = self.groups[patients]
        count = len(shares)
        if (distinct := len(set(groups))) < count:
            raise InputError(f"{distinct} patients or groups cannot be split {count} ways. Use more, or fewer folds")
        parts = deal(self.strata[patients], groups, shares, seed)
        return [patients[parts == part] for part in range(count)]
