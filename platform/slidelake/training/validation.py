"""Scoring a stack's fits on their validation patients after each epoch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from slidelake.tasks.task import Task
from slidelake.training.bags.pool import Pool
from slidelake.training.bags.sampling import Bagging
from slidelake.training.splits import Split
from slidelake.training.stack import Stack


def padded(groups: Sequence[np.ndarray], device: torch.device) -> tuple[np.ndarray, Tensor]:
    """Return the groups as rows of one length, and a mask of the entries that are real."""
    width = max(map(len, groups))
    real = np.arange(width) < np.array([len(group) for group in groups])[:, None]
    return np.stack([np.resize(group, width) for group in groups]), torch.from_numpy(real).to(device)


class Validator:
    """Gives each fit's validation loss.

    The epoch with the least loss flatters the patients who chose it. So it also keeps, for each half of them, the
    outputs of the epoch that the other half would choose. Configurations are compared on those.
    """

    def __init__(
        self,
        stack: Stack,
        pool: Pool,
        bagging: Bagging,
        task: Task,
        encoded: Tensor,
        splits: Sequence[Split],
        halves: Sequence[np.ndarray],
    ) -> None:
        self._stack = stack
        self._pool = pool
        self._bagging = bagging
        self._task = task
        self._counts = [len(split.validation) for split in splits]
        self._patients, real = padded([split.validation for split in splits], pool.device)
        self._encoded = encoded[torch.arange(len(splits))[:, None], torch.from_numpy(self._patients)]
        self._half = torch.from_numpy(padded(halves, pool.device)[0]).to(pool.device)
        # All the patients, then those who choose for half 0, then those who choose for half 1.
        choosers = torch.stack([real, real & (self._half == 1), real & (self._half == 0)])
        self._weights = choosers / choosers.sum(-1, keepdim=True).clamp(min=1)
        self._lowest = torch.full((2, len(splits)), torch.inf, device=pool.device)
        self._kept = torch.zeros(*self._patients.shape, task.width, device=pool.device)

    def __call__(self) -> Tensor:
        """Score the stack's present weights, and return each fit's validation loss."""
        outputs = self._stack.evaluate(self._pool, self._patients, self._bagging)[0]
        losses = self._task.batch_loss(
            outputs.expand(3, -1, -1, -1), self._encoded.expand(3, -1, -1, -1), self._weights
        )
        better = losses[1:] < self._lowest
        self._lowest = torch.where(better, losses[1:], self._lowest)
        self._kept = torch.where(better.T.gather(1, self._half)[..., None], outputs, self._kept)
        return losses[0]

    def impartial_outputs(self, fit: int) -> np.ndarray:
        """Return a fit's outputs for its validation patients, each from the epoch that the other half chose."""
        return self._kept[fit, : self._counts[fit]].double().cpu().numpy()
