"""K-means over each patient's patches, several patients at a time."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from slidelake._util.devices import tf32
from slidelake.models.noise import uniform

_ITERATIONS = 25
_SEEDING_POINTS_PER_CLUSTER = 64
_BATCH_VALUES = {"cpu": 1 << 20, "cuda": 1 << 29}


def cluster_patients(patients: Iterable[np.ndarray], k: int, device: torch.device) -> Iterator[np.ndarray]:
    """Yield the cluster of each patch of each patient. The same patches always get the same clusters."""
    batch: list[np.ndarray] = []
    largest = 0
    for vectors in patients:
        largest = max(largest, vectors.size)
        if (len(batch) + 1) * largest > _BATCH_VALUES[device.type]:  # all are padded to the largest
            yield from _cluster(batch, k, device)
            batch = []
            largest = vectors.size
        batch.append(vectors)
    yield from _cluster(batch, k, device)


def _cluster(batch: list[np.ndarray], k: int, device: torch.device) -> Iterator[np.ndarray]:
    """Cluster a batch of patients. A patient with up to k patches gets a cluster for each patch."""
    large = [torch.tensor(vectors, device=device) for vectors in batch if len(vectors) > k]
    if large:
        mask = pad_sequence([points.new_ones(len(points), dtype=torch.bool) for points in large], batch_first=True)
        labels = iter(kmeans(pad_sequence(large, batch_first=True).float(), mask, k).cpu().numpy())
    for vectors in batch:
        yield (next(labels)[: len(vectors)] if len(vectors) > k else np.arange(len(vectors))).astype(np.int16)


@tf32(allowed=False)  # rounding would give a patient other clusters, and so other bags, on another device
def kmeans(points: Tensor, mask: Tensor, k: int) -> Tensor:
    """Label (sets, n, dim) points by Lloyd's algorithm, as (sets, n). Padding is zero. `points` is centred in place."""
    points -= points.sum(1, keepdim=True) / mask.sum(1)[:, None, None]  # squared norms stay small
    centres = _spread_centres(*_thinned(points, mask, k), k)
    labels = torch.full(mask.shape, -1, device=points.device)
    sums = torch.zeros_like(centres)
    sizes = points.new_zeros(len(points), k, 1)
    clusters = torch.arange(k, device=points.device)[:, None]
    for _ in range(_ITERATIONS):
        nearest = torch.baddbmm(centres.square().sum(-1)[:, None], points, centres.mT, alpha=-2).argmin(-1)
        nearest = torch.where(mask, nearest, -1)
        # Few points move after the first passes, and only those change the sums.
        moved = (nearest != labels).any(0).nonzero()[:, 0]
        if not len(moved):
            break
        if 2 * len(moved) > mask.shape[1]:
            moved = slice(None)  # type: ignore[assignment]  # cheaper than copying them
        change = (nearest[:, None, moved] == clusters).float() - (labels[:, None, moved] == clusters).float()
        sums += change @ points[:, moved]
        sizes += change.sum(-1, keepdim=True)
        centres = torch.where(sizes > 0, sums / sizes, centres)
        labels = nearest
    return labels


def _thinned(points: Tensor, mask: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Keep evenly spaced points of each large set, since seeding reads all that it is given k times."""
    most = _SEEDING_POINTS_PER_CLUSTER * k
    if mask.shape[1] <= most:
        return points, mask
    kept = torch.arange(most, device=mask.device) * mask.sum(1, keepdim=True).clamp(min=most) // most
    return points[torch.arange(len(points), device=mask.device)[:, None], kept], mask[:, :most]


def _spread_centres(points: Tensor, mask: Tensor, k: int) -> Tensor:
    """Seed by greedy k-means++: draw a few points by their squared distance from the centres, and keep the best."""
    sets = torch.arange(len(points), device=points.device)
    last = mask.sum(1, keepdim=True) - 1
    norms = torch.linalg.vector_norm(points, dim=-1).square()
    chances = uniform(torch.zeros((), dtype=torch.int32, device=points.device), 0, k, 2 + int(math.log(k)))
    gaps = mask.float()
    centres = []
    for number, chance in enumerate(chances):
        running = gaps.double().cumsum(1)
        drawn = torch.minimum(torch.searchsorted(running, chance * running[:, -1:]), last)
        candidates = points[sets[:, None], drawn]
        own_norms = norms.gather(1, drawn)
        distances = torch.baddbmm(norms[:, None] + own_norms[..., None], candidates, points.mT, alpha=-2).clamp(min=0)
        remaining = torch.minimum(distances, gaps[:, None]) if number else distances * mask[:, None]
        # Two points that are each other's only neighbours tie exactly, and rounding must not choose between them.
        totals = remaining.sum(-1)
        best = (totals <= 1.0001 * totals.amin(-1, keepdim=True)).int().argmax(-1)
        gaps = remaining[sets, best]
        centres.append(candidates[sets, best])
    return torch.stack(centres, dim=1)
