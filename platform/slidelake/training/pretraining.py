"""Intra (Jaume et al., 2024): two views of one patient's bag should give the same embedding."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from slidelake.models.bag import Bag
from slidelake.models.noise import spawn, uniform
from slidelake.training.bags.pool import Pool
from slidelake.training.bags.sampling import Bagging
from slidelake.training.configuration import Optimiser, Pretraining
from slidelake.training.loop import Phase
from slidelake.training.stack import Stack

_TEMPERATURE = 0.01


def pretraining_phase(stack: Stack, pool: Pool, patients: np.ndarray, real: Tensor, settings: Pretraining) -> Phase:
    """Set up pretraining. `patients` are each fit's training patients, padded, and `real` marks the real ones."""
    bagging = Bagging(bag_size=settings.pretraining_bag_size, sampling="random")

    def loss(bag: Bag, _: Tensor, weights: Tensor) -> Tensor:
        if settings.objective == "masked":
            return ((stack(half(bag, 0))[1] - stack(bag)[1]).square().mean(-1) * weights).sum(-1)
        return info_nce(stack(half(bag, 0))[1], stack(half(bag, 1))[1], weights)

    def validate() -> Tensor:
        return -effective_rank(stack.evaluate(pool, patients, bagging)[1] * real[..., None])

    optimiser = Optimiser(
        epochs=settings.pretraining_epochs, batch_size=settings.pretraining_batch_size, schedule="cosine", clip=1.0
    )
    return Phase(optimiser, bagging, loss, torch.zeros(len(stack), len(pool.lengths), 0, device=pool.device), validate)


def info_nce(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
    """Compute the InfoNCE loss, by which each view must pick out its pair. Views are (fits, batch, width)."""
    logits = F.normalize(first, dim=-1) @ F.normalize(second, dim=-1).mT / _TEMPERATURE
    real = weights[:, None] > 0
    forth, back = (torch.where(real, side, -1e9).log_softmax(-1).diagonal(0, 1, 2) for side in (logits, logits.mT))
    return -((forth + back) * weights).sum(-1) / 2


def half(bag: Bag, view: int) -> Bag:
    """Draw a random half of each bag's patches, in their order. The bags are (fits, batch, ...)."""
    keys = spawn(bag.keys, 7, 2)[..., view]
    count = (bag.mask.sum(-1, keepdim=True) + 1) // 2
    width = (bag.mask.shape[-1] + 1) // 2
    ranks = torch.where(bag.mask, uniform(keys, 8, bag.mask.shape[-1]), 2).argsort(stable=True).argsort()
    chosen = (ranks >= count).int().argsort(stable=True)[..., :width, None]
    features, positions = (part.take_along_dim(chosen, dim=2) for part in (bag.features, bag.positions))
    return Bag(features, torch.arange(width, device=keys.device) < count, positions, keys)


def effective_rank(embeddings: Tensor) -> Tensor:
    """Return the exponential of the entropy of the singular values, which falls as embeddings collapse."""
    values = torch.linalg.svdvals(embeddings.nan_to_num())
    return torch.special.entr(values / values.sum(-1, keepdim=True)).sum(-1).exp()
