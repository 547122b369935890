"""PathoHR's six ways of merging a window's tokens into half as many (section 3.2 of its paper)."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from slidelake.models.aggregator import masked_softmax, weighted_sum

Similarity = Literal["pooled", "euclidean", "cosine", "attention", "semantic", "tome"]


class Merged(NamedTuple):
    """The tokens of some windows after merging."""

    tokens: Tensor  # (windows, n / 2, width)
    sizes: Tensor  # (windows, n / 2): how many patches each stands for; 0 for padding.
    weights: Tensor  # (windows, n / 2, n): the similarity-weighted share of each patch.


def pair_means(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of each two neighbours, and how many of the two are real."""
    sizes = mask.unflatten(1, (-1, 2)).sum(2).to(values.dtype)
    return (values * mask[..., None]).unflatten(1, (-1, 2)).sum(2) / sizes.clamp(min=1)[..., None], sizes


class SoftMerge(nn.Module):
    """Merges by attention: token = q + softmax(similarity(q, k)) v, where q comes from the mean of two neighbours."""

    def __init__(self, similarity: Similarity, width: int) -> None:
        super().__init__()
        self.similarity = similarity

        def projection() -> nn.Module:
            if similarity == "semantic":
                return nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, width))
            return nn.Linear(width, width)

        # One each for q, k and v, or one that they share.
        self.maps = nn.ModuleList(projection() for _ in range(3 if similarity in ("attention", "semantic") else 1))
        if similarity in ("euclidean", "cosine", "attention"):
            self.log_temperature = nn.Parameter(torch.tensor(math.log(10 if similarity == "cosine" else 1)))

    @override
    def forward(self, tokens: Tensor, mask: Tensor) -> Merged:
        if len(self.maps) == 1:  # it is linear, so the mean of two keys is their query
            k = v = self.maps[0](tokens)
            q, sizes = pair_means(k, mask)
        else:
            pooled, sizes = pair_means(tokens, mask)
            q = self.maps[0](pooled)
            k = self.maps[1](tokens)
            v = self.maps[2](tokens)
        weights = masked_softmax(self._logits(q, k), mask[:, None])
        return Merged(q + weights @ v, sizes, weights)

    def share_out(self, values: Tensor, merged: Merged, mask: Tensor) -> Tensor:
        """Share each merged token's value among the patches: half by similarity, and half to its own two."""
        own = (values / merged.sizes.clamp(min=1)).repeat_interleave(2, dim=1) * mask
        return (weighted_sum(values, merged.weights) + own) / 2

    def _logits(self, q: Tensor, k: Tensor) -> Tensor:
        temperature = self.log_temperature.exp() if hasattr(self, "log_temperature") else 1.0
        if self.similarity == "cosine":
            return temperature * F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT
        scale = temperature / math.sqrt(q.shape[-1])
        if self.similarity == "euclidean":
            squares = q.square().sum(-1)[..., None] + k.square().sum(-1)[:, None] - 2 * q @ k.mT
            return -scale * squares.clamp(min=1e-4).sqrt()  # the root has no gradient at 0
        return scale * q @ k.mT


class BipartiteMerge(nn.Module):
    """ToMe (Bolya et al., 2023): each odd token joins the even one most like it, and each group is averaged."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, width)

    @override
    def forward(self, tokens: Tensor, mask: Tensor) -> Merged:
        unit = F.normalize(tokens.detach(), dim=-1)
        target = torch.where(mask[:, None, 0::2], unit[:, 1::2] @ unit[:, 0::2].mT, -2.0).argmax(-1)
        slots = torch.arange(target.shape[1], device=target.device)
        group = torch.stack([slots.expand_as(target), target], dim=-1).flatten(1)
        in_group = ((group[:, None] == slots[:, None]) & mask[:, None]).to(tokens.dtype)
        sizes = in_group.sum(-1)
        weights = in_group / sizes.clamp(min=1)[..., None]
        return Merged(self.project(weights @ tokens), sizes, weights)

    def share_out(self, values: Tensor, merged: Merged, mask: Tensor) -> Tensor:
        """Share each merged token's value equally among the patches of its group."""
        return weighted_sum(values, merged.weights)
