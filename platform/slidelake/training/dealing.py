"""Dealing groups of patients into parts of given sizes, so that each part has its share of each stratum."""

from collections.abc import Sequence

import numpy as np

# These outweigh any distance from the shares: a part that lacks a class cannot be scored, nor an empty one used.
_LACKING_STRATUM = 1e6
_EMPTY_PART = 1e9


def deal(strata: np.ndarray, groups: np.ndarray, shares: Sequence[float], seed: int) -> np.ndarray:
    """Return each patient's part. No part is empty, if there are as many groups as parts.

    Groups are placed in a seeded order, each where it best suits the shares, and are then moved while that helps.
    Another seed ends in another of the many divisions that no single move improves.
    """
    group_of, stratum_of = (np.unique(values, return_inverse=True)[1] for values in (groups, strata))
    counts = np.zeros((group_of.max() + 1, stratum_of.max() + 2))  # of each stratum, and last of all patients
    np.add.at(counts, (group_of, stratum_of), 1)
    counts[:, -1] = counts.sum(axis=1)
    expected = np.outer(shares, counts.sum(axis=0)) / sum(shares)
    held = np.zeros_like(expected)

    def distances(group: int) -> np.ndarray:
        """Return how much adding the group to each part would raise that part's χ² distance from its share."""
        return (counts[group] * (2 * (held - expected) + counts[group]) / expected).sum(axis=1)

    def rewards(group: int) -> np.ndarray:
        filled = (held == 0) & (counts[group] > 0)
        return _LACKING_STRATUM * filled[:, :-1].sum(axis=1) + _EMPTY_PART * filled[:, -1]

    # Large groups tend to come first, since small ones can then even the parts out.
    order = np.argsort(-counts[:, -1] * np.random.default_rng(seed).random(len(counts)))
    part_of = np.zeros(len(counts), int)
    for group in order:
        part_of[group] = distances(group).argmin()
        held[part_of[group]] += counts[group]
    moved = True
    while moved:
        moved = False
        for group in order[::-1]:
            held[part_of[group]] -= counts[group]
            cost = distances(group) - rewards(group)
            if cost.min() < cost[part_of[group]] - 1e-6:
                part_of[group] = cost.argmin()
                moved = True
            held[part_of[group]] += counts[group]
    return part_of[group_of]
