"""Choosing the patches that each patch attends to in SuRe: a few from its near, middle and far third, or ring.

This is the only step that looks at all pairs of patches, and it needs no gradient.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from slidelake.models.noise import uniform

_BEST_PER_RING = (4, 2, 1)
_DRAWN_PER_RING = 4
_SLIDE_PITCH = 1.1  # a patient's slides lie side by side, a tenth of their width apart
_LOGITS_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 24}
_GROUP = 16


class Chosen(NamedTuple):
    """The patches that each patch attends to."""

    patches: Tensor  # (bags, heads or 1, n, choices)
    real: Tensor  # False where a ring had too few.


class TopRings:
    """Chooses, for each head, the 4, 2 and 1 patches with the highest logits in the near, middle and far ring."""

    def __init__(self, positions: Tensor, mask: Tensor) -> None:
        distances = _squared_distances(positions, mask)
        edges = _edges(distances.sort().values, mask, outermost=100)
        near, middle, far = (distances <= edge for edge in edges.split(1, dim=-1))
        # Added to the logits of every head and layer: adding is several times faster than masking.
        self._penalties = [torch.where(ring, 0.0, -torch.inf)[:, None] for ring in (near, middle ^ near, far ^ middle)]

    def choose(self, q: Tensor, k: Tensor, keys: Tensor, stream: int) -> Chosen:
        """Choose by the queries and keys `q` and `k`, which are (bags, heads, n, width)."""
        bags, heads, n, _ = q.shape
        step = max(1, _LOGITS_AT_ONCE[q.device.type] // (bags * heads * n))
        parts = []
        for start in range(0, n, step):
            rows = slice(start, start + step)
            logits = q[:, :, rows] @ k.mT
            best = [
                largest(logits + penalty[:, :, rows], min(count, n))
                for penalty, count in zip(self._penalties, _BEST_PER_RING, strict=True)
            ]
            parts.append([torch.cat(side, dim=-1) for side in zip(*best, strict=True)])
        scores, patches = (torch.cat(side, dim=2) for side in zip(*parts, strict=True))
        return Chosen(patches, scores > -torch.inf)


class RandomRings:
    """Draws four patches from each ring, for all the heads, leaving out the furthest 1%. Of up to 12, it takes all."""

    def __init__(self, positions: Tensor, mask: Tensor) -> None:
        distances, self._nearest_first = _squared_distances(positions, mask).sort(stable=True)
        edges = _edges(distances, mask, outermost=99)
        ends = torch.cat([(distances <= edge).sum(-1, keepdim=True) for edge in edges.split(1, dim=-1)], dim=-1)
        count = mask.sum(-1)[:, None, None]
        in_fours = torch.minimum(_DRAWN_PER_RING * torch.arange(1, 4, device=count.device), count)
        ends = torch.where(count <= 3 * _DRAWN_PER_RING, in_fours, ends)
        self._starts = F.pad(ends[..., :-1], (1, 0))
        self._sizes = ends - self._starts

    def choose(self, q: Tensor, k: Tensor, keys: Tensor, stream: int) -> Chosen:
        """Draw by Floyd's algorithm: the range grows by one each time, and its newest item replaces a repeat."""
        drawn: list[Tensor] = []
        for number, chance in enumerate(uniform(keys, stream, *self._sizes.shape[1:], _DRAWN_PER_RING).unbind(-1)):
            newest = self._sizes - _DRAWN_PER_RING + number
            draw = torch.where(newest < 0, -1, (chance.double() * (newest + 1)).long())
            for earlier in drawn:
                draw = torch.where(draw == earlier, newest, draw)
            drawn.append(draw)
        within = torch.stack(drawn, dim=-1)
        ranks = torch.where(within < 0, 0, self._starts[..., None] + within).flatten(-2)
        return Chosen(self._nearest_first.gather(-1, ranks)[:, None], (within >= 0).flatten(-2)[:, None])


def _squared_distances(positions: Tensor, mask: Tensor) -> Tensor:
    """Return (bags, n, n) distances, with x and y each divided by its maximum. Padding is infinitely far."""
    slide, x, y = positions.unbind(-1)
    x, y = (axis / (axis * mask).amax(-1, keepdim=True).clamp(min=1e-9) for axis in (x + _SLIDE_PITCH * slide, y))
    x_to = torch.where(mask, x, torch.inf)
    return (x[:, :, None] - x_to[:, None]).square() + (y[:, :, None] - y[:, None]).square()


def _edges(ascending: Tensor, mask: Tensor, *, outermost: int) -> Tensor:
    """Return where each ring ends, as (bags, n, 3). The distance just below a percentile admits the same patches."""
    last = mask.sum(-1)[:, None, None] - 1
    ranks = torch.cat([last * percent // 100 for percent in (33, 66, outermost)], dim=-1)
    return ascending.gather(-1, ranks.expand(-1, ascending.shape[1], -1))


def largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return what an unsorted `topk` does, but faster, by searching only the groups with the largest maxima."""
    n = values.shape[-1]
    device = values.device
    groups = n // _GROUP
    if groups <= 4 * count:
        return values.topk(count, sorted=False)
    # Group g is every `groups`th element from g, so that the maxima are taken across whole vectors.
    maxima = values[..., : _GROUP * groups].unflatten(-1, (_GROUP, groups)).amax(-2)
    best = maxima.topk(count, sorted=False).indices
    grouped = (best[..., None] + groups * torch.arange(_GROUP, device=device)).flatten(-2)
    ungrouped = torch.arange(_GROUP * groups, n, device=device).expand(*best.shape[:-1], -1)
    candidates = torch.cat([grouped, ungrouped], dim=-1)
    top = values.gather(-1, candidates).topk(count, sorted=False)
    return top.values, candidates.gather(-1, top.indices)
