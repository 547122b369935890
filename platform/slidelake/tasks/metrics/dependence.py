"""How much wider cross-validation makes an interval than a bootstrap of its predictions suggests.

The bootstrap takes the fits as given. But patient A helps to train the fit that scores B, and B the fit that scores A.
If the two happen to be alike in both slide and target, that one accident is counted twice, and the bootstrap takes it
for two. So the part of a metric's variance that comes from accidents of the training patients is doubled, and the part
that any training patients would give is not. The variance is the bootstrap's times 1 + reciprocity × instability.
"""

from dataclasses import dataclass

import numpy as np

from slidelake.tasks.metrics.weighted import Array


def reciprocity(tested: Array, trained: Array) -> float:
    """Measure how far patients swap roles: 1 where all who are not tested are trained on, and 0 with one test set.

    Both are (fits, patients), and say whom each fit is scored on and who shaped its weights.
    """
    tested = tested.astype(np.float32)
    trained = trained.astype(np.float32)
    crossed = tested @ trained.T
    return float((crossed * crossed.T).sum() / ((tested @ tested.T) * (trained @ trained.T)).sum())


@dataclass(frozen=True)
class PairedScores:
    """Scores, or errors, of the same patients by two fits, neither of which was trained on them."""

    first: Array
    second: Array
    overlap: float  # The share of their training patients that the two fits have in common.

    def __sub__(self, other: "PairedScores") -> "PairedScores":
        return PairedScores(self.first - other.first, self.second - other.second, max(self.overlap, other.overlap))

    def instability(self, seeds: float = 1) -> float:
        """Return the share of their variance that other training patients would change: 1 where a model fits noise.

        The rest is steady, or comes from the fit's own chance, such as its starting weights. Two fits agree in the
        steady part and in `overlap` of this one. That leaves it open, so this is the most that their agreement allows.
        Scoring each patient with several `seeds` averages the fits' own chance away.
        """
        spread = (self.first.var(axis=0) + self.second.var(axis=0)).sum() if len(self.first) else 0
        if not spread > 0:
            return 1.0
        disagreement = min(1, (self.first - self.second).var(axis=0).sum() / spread)
        if disagreement < 1 - self.overlap:
            return float(disagreement / (1 - self.overlap))
        unstable = (1 - disagreement) / max(self.overlap, 1e-9)  # nothing is steady, and the rest is chance
        return float(unstable / (unstable + (1 - unstable) / seeds))
