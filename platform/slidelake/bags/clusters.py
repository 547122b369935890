"""K-means over each patient's patches, several patients at a time."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from slidelake.bags.noise import uniform

_ITERATIONS = 25
_BATCH_VALUES = {"cpu": 1 << 20, "cuda": 1 << 29}


def cluster_patients(patients: Iterable[np.ndarray], k: int, device: torch.device) -> Iterator[np.ndarray]:
    """The cluster of each patch. Seeded: the same patches always get the same clusters."""
    batch: list[np.ndarray] = []
    for vectors in patients:
        batch.append(vectors)
        if len(batch) * max(it.size for it in batch) >= _BATCH_VALUES[device.type]:
            yield from _cluster(batch, k, device)
            batch = []
    yield from _cluster(batch, k, device)


def _cluster(batch: list[np.ndarray], k: int, device: torch.device) -> Iterator[np.ndarray]:
    large = [torch.tensor(vectors, device=device) for vectors in batch if len(vectors) > k]
    if large:
        mask = pad_sequence([torch.ones(len(it), dtype=torch.bool, device=device) for it in large], batch_first=True)
        found = iter(kmeans(pad_sequence(large, batch_first=True).float(), mask, k).cpu().numpy())
    for vectors in batch:
        yield (next(found)[: len(vectors)] if len(vectors) > k else np.arange(len(vectors))).astype(np.int16)


def kmeans(points: Tensor, mask: Tensor, k: int) -> Tensor:
    """Lloyd's algorithm from a k-means++ start: (sets, n, dim) to (sets, n). Padding is zero."""
    points = points - points.sum(1, keepdim=True) / mask.sum(1)[:, None, None]  # squared norms stay small
    centres, labels = _spread_centres(points, mask, k), None
    for _ in range(_ITERATIONS):
        nearest = torch.baddbmm(centres.square().sum(-1)[:, None], points, centres.mT, alpha=-2).argmin(-1)
        if labels is not None and torch.equal(nearest, labels):
            break
        labels = nearest
        members = points.new_zeros(*mask.shape, k).scatter_(2, labels[..., None], mask[..., None].float())
        sizes = members.sum(1)[..., None]
        centres = torch.where(sizes > 0, members.mT @ points / sizes, centres)
    assert labels is not None
    return labels


def _spread_centres(points: Tensor, mask: Tensor, k: int) -> Tensor:
    sets, norms = torch.arange(len(points), device=points.device), points.square().sum(-1)
    # The largest weight ÷ exponential draw is a draw by weight.
    waits = -uniform(torch.zeros((), dtype=torch.int32, device=points.device), 0, k, points.shape[1]).log()
    gaps, centres = mask.float(), []
    for number, wait in enumerate(waits):
        centres.append(centre := points[sets, (gaps / wait).argmax(1)])
        gap = (norms - 2 * (points @ centre[..., None])[..., 0] + centre.square().sum(-1, keepdim=True)).clamp(min=0)
        gaps = torch.minimum(gaps, gap) if number else gap * mask
    return torch.stack(centres, dim=1)
