"""The training loop. It runs a stack of fits at once, and each gets the result that it would get alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from slidelake._util.devices import tf32
from slidelake.models.bag import Bag
from slidelake.models.noise import spawn
from slidelake.training.bags.pool import Pool
from slidelake.training.bags.sampling import Bagging
from slidelake.training.configuration import Optimiser
from slidelake.training.graphs import MOST_PATCHES, GraphedStep, recordable
from slidelake.training.stack import Stack

_PIECE_VALUES = {"cpu": 1 << 21, "cuda": 1 << 28}


@dataclass(frozen=True)
class FitPlan:
    """What one fit trains on."""

    patients: np.ndarray  # Their numbers in the pool. Upsampled patients repeat.
    seed: int
    key: int  # The int32 that its sampling and dropout derive from.


@dataclass(frozen=True)
class Peers:
    """The processes that share each batch of a data-parallel fit."""

    rank: int = 0
    count: int = 1

    def add_up(self, tensor: Tensor) -> None:
        """Sum a tensor over all the processes, in place."""
        if self.count > 1:
            try:
                torch.distributed.all_reduce(tensor)
            except RuntimeError as error:  # Gloo's account of a lost peer looks like any fault of a model
                raise torch.distributed.DistError(str(error)) from error


@dataclass(frozen=True)
class Phase:
    """What a stack is trained for in one run of the loop: pretraining, or the task itself."""

    optimiser: Optimiser
    bagging: Bagging
    loss: Callable[[Bag, Tensor, Tensor], Tensor]
    """From bags, their targets and their weights, each (fits, batch, ...), to each fit's loss."""
    targets: Tensor  # (fits, the pool's patients, columns)
    validate: Callable[[], Tensor]  # Scores each fit after an epoch. The checkpoint that scores lowest is kept.
    separable: bool = False  # Whether a batch's loss is the sum of its bags' own.


def train_epochs(
    stack: Stack, pool: Pool, plans: Sequence[FitPlan], phase: Phase, peers: Peers, advance: Callable[[], None]
) -> np.ndarray:
    """Train, leave each fit at its best checkpoint, and return (epochs, 2, fits): training losses and scores."""
    with tf32(allowed=True), recordable(pool.device):
        return _train_epochs(stack, pool, plans, phase, peers, advance)


def _train_epochs(
    stack: Stack, pool: Pool, plans: Sequence[FitPlan], phase: Phase, peers: Peers, advance: Callable[[], None]
) -> np.ndarray:
    settings = phase.optimiser
    device = pool.device
    steps = [math.ceil(len(plan.patients) / settings.batch_size) for plan in plans]
    optimiser = _AdamW(stack, settings, steps)
    fits = torch.arange(len(stack), device=device)[:, None]
    best = stack.weights.clone()
    lowest = torch.full((len(stack),), torch.inf, device=device)
    lengths = pool.sampler(phase.bagging).lengths
    history = []
    pieces = _count_pieces(phase, pool, plans, peers)
    gradient = _Gradient(stack, phase, optimiser.gradients if pieces == 1 else torch.empty_like(stack.weights))
    for epoch in range(settings.epochs):
        batches = _epoch_batches(plans, lengths, epoch, settings.batch_size)
        patients, weights, keys = (_own_pieces(part, pieces, peers) for part in batches)
        targets = phase.targets[fits, torch.from_numpy(patients).to(device)]
        shares = torch.from_numpy(weights)
        bags = pool.bags(patients, torch.from_numpy(keys), phase.bagging, few_shapes=device.type == "cuda")
        total = torch.zeros(len(stack), device=device)
        with stack.training():
            for number, (bag, target, share) in enumerate(zip(bags, targets, shares.to(device), strict=True)):
                step, piece = divmod(number, pieces)
                gradient.compute(bag, target, share)
                total += gradient.losses
                if piece > 0:
                    optimiser.gradients += gradient.values
                elif pieces > 1:
                    optimiser.gradients.copy_(gradient.values)
                if piece == pieces - 1:
                    peers.add_up(optimiser.gradients)
                    optimiser.step(epoch, step)
        peers.add_up(total)
        score = phase.validate()
        better = score < lowest
        best = torch.where(better[:, None], stack.weights, best)
        lowest = torch.where(better, score, lowest)
        history.append(torch.stack([total / torch.tensor(steps, device=device), score]))
        advance()
    stack.weights.copy_(best)
    return torch.stack(history).cpu().numpy()


class _Gradient:
    """Computes a batch's `losses` and their gradient's `values`, always into the same memory."""

    def __init__(self, stack: Stack, phase: Phase, values: Tensor) -> None:
        losses = values.new_zeros(len(stack))

        # It must not refer to `self`. In a cycle, the graphs would be collected at any time, even during the next
        # fit, and destroying a graph frees the cuBLAS workspace that the next fit's graphs use.
        def plain(targets: Tensor, weights: Tensor, *bag: Tensor) -> None:
            batch_losses = phase.loss(Bag(*bag), targets, weights)
            stack.gradients(batch_losses.sum(), out=values)
            losses.copy_(batch_losses.detach())

        self.values = values
        self.losses = losses
        self._plain = plain
        self._graphed = GraphedStep(plain, [values, losses]) if values.is_cuda else None

    def compute(self, bag: Bag, targets: Tensor, weights: Tensor) -> None:
        step = self._graphed if self._graphed and bag.mask.numel() <= MOST_PATCHES else self._plain
        step(targets, weights, *bag)


def _count_pieces(phase: Phase, pool: Pool, plans: Sequence[FitPlan], peers: Peers) -> int:
    """Count the pieces that a batch is cut into, so that each stays in a CPU's cache or within a GPU's memory."""
    if not phase.separable:
        return 1
    bags = math.ceil(phase.optimiser.batch_size / peers.count)
    values = len(plans) * pool.sampler(phase.bagging).lengths.mean() * max(pool.dim, 256)
    return math.ceil(bags / max(1, _PIECE_VALUES[pool.device.type] // values))


def _epoch_batches(plans: Sequence[FitPlan], lengths: np.ndarray, epoch: int, batch_size: int) -> list[np.ndarray]:
    """Return an epoch's patients, their weights in the loss, and their keys, each (steps, fits, batch)."""
    slots = math.ceil(max(len(plan.patients) for plan in plans) / batch_size) * batch_size
    patients = np.full((len(plans), slots), lengths.argmin())
    real = np.zeros((len(plans), slots), np.float32)
    for row, plan in enumerate(plans):
        by_size = plan.patients[np.argsort(lengths[plan.patients], kind="stable")]
        patients[row, : len(by_size)] = by_size[_shuffled(len(by_size), plan.seed, epoch)]
        real[row, : len(by_size)] = 1
    roots = torch.tensor([plan.key for plan in plans], dtype=torch.int32)
    keys = spawn(spawn(roots, 5, epoch + 1)[:, epoch], 6, slots).numpy()
    bags, shares, seeds = (part.reshape(len(plans), -1, batch_size).swapaxes(0, 1) for part in (patients, real, keys))
    return [bags, shares / np.maximum(shares.sum(axis=-1, keepdims=True), 1), seeds]


def _own_pieces(batches: np.ndarray, pieces: int, peers: Peers) -> np.ndarray:
    """Take this process's share of (steps, fits, batch), as (steps × pieces, fits, bags). Padding has no weight."""
    steps, fits, batch = batches.shape
    padded = np.pad(batches, [(0, 0), (0, 0), (0, -batch % (pieces * peers.count))])
    own = padded.reshape(steps, fits, peers.count, pieces, -1)[:, :, peers.rank]
    return np.ascontiguousarray(own.swapaxes(1, 2)).reshape(steps * pieces, fits, -1)


def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    """Draw a uniform permutation that barely changes with `count` (the inside-out Fisher–Yates shuffle).

    So the folds of one seed meet bags of like size at each step, and a stack of them needs little padding.
    """
    places = (np.random.default_rng([seed, epoch]).random(count) * np.arange(1, count + 1)).astype(int)
    order = list(range(count))
    for item, place in enumerate(places.tolist()):
        order[item] = order[place]
        order[place] = item
    return np.array(order)


class _AdamW:
    """AdamW for a stack. Fits with as many steps to an epoch share a schedule, and so one fused update."""

    def __init__(self, stack: Stack, settings: Optimiser, steps: Sequence[int]) -> None:
        self._settings = settings
        self.gradients = torch.zeros_like(stack.weights)
        state = {"params": stack.weights, "grads": self.gradients}
        state |= {moment: torch.zeros_like(stack.weights) for moment in ("exp_avgs", "exp_avg_sqs")}
        self._groups: dict[int, dict[str, Any]] = {}
        for count in set(steps):
            fits = [fit for fit, fit_steps in enumerate(steps) if fit_steps == count]
            group = {name: [rows[fit] for fit in fits] for name, rows in state.items()}
            taken = [torch.zeros((), device=stack.weights.device) for _ in fits]
            self._groups[count] = group | {"state_steps": taken, "max_exp_avg_sqs": []}

    def step(self, epoch: int, step: int) -> None:
        settings = self._settings
        if settings.clip:
            self.gradients *= (settings.clip / (self.gradients.norm(dim=1, keepdim=True) + 1e-6)).clamp(max=1)
        beta2, eps = (0.99, 1e-5) if settings.schedule == "one_cycle" else (0.999, 1e-8)
        for count, state in self._groups.items():
            if step < count:
                share, beta1 = schedule(settings, epoch + step / count, 1 / count)
                rates: Any = {"lr": share * settings.learning_rate, "beta1": beta1, "beta2": beta2, "eps": eps}
                adamw(**state, **rates, weight_decay=settings.weight_decay, fused=True, amsgrad=False, maximize=False)


def schedule(settings: Optimiser, epochs: float, step: float) -> tuple[float, float]:
    """Return the share of the peak learning rate, and Adam's β₁, after `epochs`. `step` is one step, in epochs."""

    def ease(start: float, end: float, progress: float) -> float:
        return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2

    done = epochs / settings.epochs
    if settings.schedule == "halving":
        return 0.5 ** int(5 * done + 1e-9), 0.9
    if settings.schedule == "cosine":
        warm = min(5, settings.epochs / 5)
        if epochs < warm:
            return min(1, (epochs + step) / warm), 0.9
        return ease(1, 1e-4, (epochs - warm) / (settings.epochs - warm)), 0.9
    if done < 0.25:
        return ease(1 / 25, 1, done / 0.25), ease(0.95, 0.85, done / 0.25)
    return ease(1, 1e-5, (done - 0.25) / 0.75), ease(0.85, 0.95, (done - 0.25) / 0.75)
