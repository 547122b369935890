"""The interface of a multiple-instance learning (MIL) model, and the layers that several models share."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from slidelake._util.settings import Settings
from slidelake.models.bag import Bag
from slidelake.models.noise import uniform

PATCHES_AT_ONCE = {"cpu": 1 << 11, "cuda": 1 << 15}
_PARTS_KEPT = 8
_MASKED_LOGIT = -1e30  # finite, so that a row that is all padding gives no NaN


class Pooled(NamedTuple):
    """What a MIL model returns for a batch of bags."""

    embedding: Tensor  # (bags, width)
    attention: Tensor  # (bags, patches): each patch's share of the embedding.


class Aggregator(nn.Module):
    """A MIL model, which pools each bag into one vector and ignores padding. Built as `Model(dim, options)`."""

    Options: ClassVar[type[Settings]] = Settings
    defaults: ClassVar[dict[str, Any]] = {}
    """The training settings of the model's paper, where they differ from attMIL's."""
    needs_positions: ClassVar[bool] = False
    max_patches: ClassVar[int] = 1_000_000
    values_per_patch: ClassVar[int] = 512
    """Roughly how many values the model computes for one patch. Fits are stacked and ordered by this."""
    width: int
    is_random = False
    """Whether its outputs depend on the bag's key even outside training."""

    def forward(self, bag: Bag) -> Pooled:
        """Pool features of shape (bags, patches, dim) into embeddings of shape (bags, width)."""
        raise NotImplementedError


class Random(nn.Module):
    """A layer that draws from its bags' keys. The network gives each such layer its own stream."""

    stream = 0


class Dropout(Random):
    """Dropout that draws from the bags' keys, so that a fit does not depend on the others in its stack."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, values: Tensor, keys: Tensor) -> Tensor:
        """Zero a random share of `values` in training. `keys` has one key for each row of their first axis."""
        if not self.training or not self.rate:
            return values
        return values * ((uniform(keys, self.stream, *values.shape[1:]) > self.rate) / (1 - self.rate))


def masked_softmax(logits: Tensor, mask: Tensor) -> Tensor:
    """Take the softmax over the last axis, giving no weight where `mask` is false."""
    return torch.where(mask, logits, _MASKED_LOGIT).softmax(-1)


def normalised(weights: Tensor) -> Tensor:
    """Scale the weights to sum to 1 over the last axis."""
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)


def weighted_sum(weights: Tensor, tokens: Tensor) -> Tensor:
    """Sum tokens of shape (..., n, width) with weights of shape (..., n), giving (..., width)."""
    return (weights.unsqueeze(-2) @ tokens).squeeze(-2)


def in_parts(function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor, patches_per_row: int = 1) -> list[Tensor]:
    """Compute `function(*tensors)`, which treats each row separately, a part of a large bag at a time.

    Beyond a few parts, training keeps only their results, and computes each part again for its gradient.
    """
    rows = max(1, PATCHES_AT_ONCE[tensors[0].device.type] // patches_per_row)
    parts = list(zip(*(tensor.split(rows) for tensor in tensors), strict=True))
    if len(parts) == 1:
        return list(function(*tensors))
    stacked = torch.func.debug_unwrap(tensors[0]) is not tensors[0]  # vmap cannot be entered again from backward
    if len(parts) > _PARTS_KEPT and torch.is_grad_enabled() and not stacked:
        results = [checkpoint(function, *part, use_reentrant=False, preserve_rng_state=False) for part in parts]
    else:
        results = [function(*part) for part in parts]
    return [torch.cat(result) for result in zip(*results, strict=True)]
