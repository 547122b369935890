"""Drawing bags (section 3.2 of the HRD paper), for many patients at once and at a cost set by the bag's size."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from slidelake._util.settings import Settings
from slidelake.models.noise import uniform


class Bagging(Settings):
    """The settings for drawing a bag from a patient's patches."""

    bag_size: Annotated[int, Field(ge=1, le=1_000_000)] | Literal["all"] = "all"
    sampling: Literal["cluster_weighted", "clustered_random", "random"] = "cluster_weighted"
    clusters: int = Field(50, ge=1, le=1000)
    evaluation_bags: int = Field(5, ge=1, le=100)
    """A prediction is the mean over this many seeded bags."""

    @property
    def k(self) -> int | None:
        """The number of clusters that sampling needs, or None if it needs no clustering."""
        return None if self.bag_size == "all" or self.sampling == "random" else self.clusters

    def relevant(self) -> set[str]:
        """Return the names of the settings that have an effect."""
        if self.bag_size == "all":
            return {"bag_size"}
        return set(Bagging.model_fields) - (set() if self.k else {"clusters"})


def weighted_counts(sizes: np.ndarray, bag_size: int) -> np.ndarray:
    """Count the patches that each cluster gives: at least one, and otherwise in proportion to its size."""
    if sizes.sum() <= bag_size:
        return sizes
    quota = bag_size * sizes / sizes.sum()
    counts = np.minimum(sizes, np.maximum(1, np.floor(quota))).astype(np.int64)
    while counts.sum() < bag_size:
        counts[np.where(counts < sizes, quota - counts, -np.inf).argmax()] += 1
    while counts.sum() > bag_size and counts.max() > 1:
        counts[np.where(counts > 1, quota - counts, np.inf).argmin()] -= 1
    return counts


def _by_cluster(labels: np.ndarray) -> np.ndarray:
    """Order a patient's patches cluster after cluster, shuffled within each."""
    shuffled = np.random.default_rng(0).permutation(len(labels)).astype(np.int32)
    return shuffled[np.argsort(labels[shuffled], kind="stable")]


class Sampler:
    """Draws bags as rows of the pool. `clusters` holds each patient's labels, where `bagging` needs them."""

    def __init__(
        self, lengths: np.ndarray, clusters: Sequence[np.ndarray] | None, bagging: Bagging, device: torch.device
    ) -> None:
        self._size = int(lengths.max()) if bagging.bag_size == "all" else bagging.bag_size
        self._sampling = bagging.sampling
        self.whole = lengths.max() <= self._size
        """Whether every patient's bag holds all their patches."""
        self.lengths = np.minimum(lengths, self._size)
        """The size of each patient's bags."""
        self._totals = torch.from_numpy(lengths).to(device)
        self._starts = self._totals.cumsum(0) - self._totals
        if self.whole:
            return
        labels = clusters if bagging.k and clusters else [np.zeros(length, np.int16) for length in lengths]
        sizes = np.stack([np.bincount(patient, minlength=bagging.k or 1) for patient in labels])
        self._sizes = torch.from_numpy(sizes).to(device)
        self._counts = torch.from_numpy(np.stack([weighted_counts(row, self._size) for row in sizes])).to(device)
        self._order = torch.from_numpy(np.concatenate([_by_cluster(patient) for patient in labels])).to(device)

    def rows(self, patients: Tensor, keys: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Return `width` rows of the pool for each of `patients`, and a mask of those that are real."""
        slots = torch.arange(width, device=patients.device)
        starts = self._starts[patients, None]
        totals = self._totals[patients, None]
        mask = slots < totals.clamp(max=self._size)
        whole = starts + torch.minimum(slots, totals - 1)
        if self.whole:
            return whole, mask
        drawn = starts + self._order[starts + self._draw(patients, keys, slots) % totals]
        # In stored order, which reads faster and keeps neighbours together.
        return torch.where(totals <= self._size, whole, drawn.sort().values), mask

    def _draw(self, patients: Tensor, keys: Tensor, slots: Tensor) -> Tensor:
        """Draw a place in `_by_cluster` for each slot, none twice, without looking at the other patches.

        A cluster is cut into as many stretches as it gives patches, from a random start, and each gives one.
        """
        sizes = self._sizes[patients]
        counts = self._cluster_counts(patients, keys)
        ends = counts.cumsum(-1)
        cluster = torch.searchsorted(ends, slots.expand(len(ends), -1).contiguous(), right=True)
        cluster = cluster.clamp(max=sizes.shape[1] - 1)
        size = sizes.gather(1, cluster).clamp(min=1)
        count = counts.gather(1, cluster).clamp(min=1)
        stretch = slots - (ends - counts).gather(1, cluster)
        low = stretch * size // count
        high = (stretch + 1) * size // count
        turn = (uniform(keys, 1, sizes.shape[1]).double() * sizes).long().gather(1, cluster)
        within = low + (uniform(keys, 2, len(slots)).double() * (high - low)).long()
        return (sizes.cumsum(-1) - sizes).gather(1, cluster) + (within + turn) % size

    def _cluster_counts(self, patients: Tensor, keys: Tensor) -> Tensor:
        sizes = self._sizes[patients]
        counts = self._counts[patients]
        k = sizes.shape[1]
        if self._sampling == "clustered_random":
            counts = _random_counts(sizes, keys, self._size)
        if self._size < k:  # too few slots for every cluster: one patch each, from clusters drawn by size
            chosen = (sizes / _waits(keys, 4, k)).topk(self._size).indices
            crowded = (sizes > 0).sum(-1, keepdim=True) > self._size
            counts = torch.where(crowded, torch.zeros_like(sizes).scatter_(1, chosen, 1), counts)
        return counts


def _random_counts(sizes: Tensor, keys: Tensor, bag_size: int) -> Tensor:
    """Give one slot to each cluster, and each other slot to any cluster that has patches left, with equal chances.

    That is a race: each cluster offers a patch at once, and another after every random wait. The first offers win.
    """
    times = F.pad(_waits(keys, 3, sizes.shape[1], bag_size - 1).cumsum(-1), (1, 0))
    times.masked_fill_(torch.arange(bag_size, device=keys.device) >= sizes[..., None], torch.inf)
    winners = times.flatten(1).topk(bag_size, largest=False, sorted=False).indices // bag_size
    return torch.zeros_like(sizes).scatter_add_(1, winners, torch.ones_like(winners))


def _waits(keys: Tensor, stream: int, *shape: int) -> Tensor:
    """Draw exponentially distributed waiting times."""
    return -uniform(keys, stream, *shape).log()
