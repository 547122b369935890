"""How far a configuration's folds depend on each other, as its fits show. See `evaluation.dependence` for why."""

from dataclasses import dataclass

import numpy as np

from slidelake.tasks.metrics.dependence import PairedScores, reciprocity
from slidelake.tasks.task import is_error, take
from slidelake.workflows.study.scoring import Design, Member, standardised

_MOST_FITS = 500  # more tell nothing new, and every pair of them is looked at


@dataclass(frozen=True)
class Dependence:
    reciprocity: float
    scores: PairedScores
    errors: PairedScores

    def __sub__(self, other: "Dependence") -> "Dependence":
        """That of two configurations' difference."""
        most = max(self.reciprocity, other.reciprocity)
        return Dependence(most, self.scores - other.scores, self.errors - other.errors)

    def of(self, metric: str) -> float:
        """The variance that the bootstrap cannot see, as a share of what it can."""
        return self.reciprocity * (self.errors if is_error(metric) else self.scores).instability()


def measure_dependence(design: Design, tested: list[Member]) -> Dependence:
    """A fit's validation patients are another's test patients, so both have scored them without training on them."""
    if not (members := tested[:_MOST_FITS]):
        nobody = PairedScores(np.empty(0), np.empty(0), 0)
        return Dependence(0, nobody, nobody)
    everyone = np.arange(len(members[0].split.groups))
    is_tested = np.stack([np.isin(everyone, member.split.test) for member in members])
    trained = np.stack([_training_shares(member, of_validation=1) for member in members])
    # A head's validation outputs come from one that was fitted with the other half of those patients.
    overlaps = trained @ np.stack([_training_shares(member, of_validation=0.5) for member in members]).T

    validators = np.concatenate([np.full(len(member.split.validation), at) for at, member in enumerate(members)])
    patients = np.concatenate([member.split.validation for member in members])
    twice = np.isin(patients, np.concatenate([member.split.test for member in members]))
    validators, patients = validators[twice], patients[twice]
    testers = is_tested.argmax(axis=0)[patients]
    overlap = overlaps[testers, validators].sum() / max(1, len(patients))

    columns = [take(member.columns, everyone) for member in members]
    scores = np.stack([standardised(own["scores"], everyone) for own in columns])
    errors = np.stack([design.task.errors(design.targets[everyone], own) for own in columns])
    pairs = (PairedScores(own[testers, patients], own[validators, patients], overlap) for own in (scores, errors))
    return Dependence(reciprocity(is_tested, trained > 0), *pairs)


def _training_shares(member: Member, *, of_validation: float) -> np.ndarray:
    """Scaled so that the product of two fits' is the share of their training patients that they have in common."""
    shares = np.zeros(len(member.split.groups))
    shares[member.split.train] = 1
    shares[member.split.validation] = of_validation * member.head_only
    return shares / np.sqrt(shares.sum())
