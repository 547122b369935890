"""Training a configuration's fits, from their patients to their checkpoints and outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slidelake.bags.bag import Bag
from slidelake.bags.pool import Pool
from slidelake.errors import SlidelakeError
from slidelake.models.network import Network
from slidelake.settings import digest
from slidelake.tasks.base import Calibration, Task
from slidelake.training.configuration import Configuration
from slidelake.training.loop import Course, Peers, Phase, descend
from slidelake.training.novelty import fit_novelty
from slidelake.training.pretraining import pretraining_phase
from slidelake.training.splits import Split
from slidelake.training.stack import Stack


@dataclass(frozen=True)
class Trained:
    state: dict[str, Tensor]
    calibration: Calibration
    outputs: np.ndarray
    """For every patient of the pool. A validation patient's come from weights that were not fitted to them."""
    curves: dict[str, list[float]]


def train(
    splits: Sequence[Split],
    configuration: Configuration,
    task: Task,
    pool: Pool,
    targets: np.ndarray,
    *,
    peers: Peers = Peers(),  # noqa: B008 (frozen)
    advance: Callable[[], None] = lambda: None,
) -> list[Trained]:
    """One fit per split. `targets` has a row per patient of the pool; `advance` is called after each epoch."""
    task, bagging = configuration.adapt(task), configuration.bagging
    calibrations = [task.calibrate(targets[split.known]) for split in splits]
    encoded = [task.encode(targets, calibration) for calibration in calibrations]
    networks = [_start(split, configuration, task, pool, own) for split, own in zip(splits, encoded, strict=True)]
    stack = Stack(networks, pool.device)
    curves: dict[str, np.ndarray] = {}

    if configuration.pretraining:
        phase = pretraining_phase(stack, pool, *_padded([it.train for it in splits], pool), configuration.pretraining)
        courses = [Course(split.train, split.seed, _key(split, "pretraining")) for split in splits]
        history = descend(stack, pool, courses, phase, Peers(), advance)
        curves |= {"pretraining_loss": history[:, 0], "effective_rank": -history[:, 1]}
    if configuration.optimiser:
        phase = supervised_phase(stack, pool, splits, configuration, task, encoded)
        courses = [Course(np.concatenate([it.train, it.extra]), it.seed, _key(it, "training")) for it in splits]
        history = descend(stack, pool, courses, phase, peers, advance)
        if not np.isfinite(history[:, 1]).any(axis=0).all():
            raise SlidelakeError(f"{configuration.model} diverged in its first epoch. Lower learning_rate.")
        curves |= {"training_loss": history[:, 0], "validation_loss": history[:, 1]}

    if configuration.model == "linear":  # the pool knows each patient's mean already
        embeddings = torch.stack([torch.addcmul(it.shift, pool.means, it.scale) for it in networks])
    else:
        everyone = np.tile(np.arange(len(targets)), (len(splits), 1))
        all_outputs, embeddings = stack.evaluate(pool, everyone, bagging, draws=pool.sampler(bagging).draws)
    trained = []
    for fit, split in enumerate(splits):
        state = stack.state(fit)
        if configuration.optimiser:
            outputs = all_outputs[fit].double().cpu().numpy()
        else:
            outputs = _solve_head(state, embeddings[fit].cpu(), encoded[fit], split, task)
        if configuration.model == "linear":
            state |= fit_novelty(pool.means[split.train], pool.means[split.validation])
        calibration = task.finish(calibrations[fit], targets, outputs, train=split.train, validation=split.validation)
        trained.append(Trained(state, calibration, outputs, {name: it[:, fit].tolist() for name, it in curves.items()}))
    return trained


def supervised_phase(
    stack: Stack,
    pool: Pool,
    splits: Sequence[Split],
    configuration: Configuration,
    task: Task,
    encoded: Sequence[np.ndarray],
) -> Phase:
    targets = torch.from_numpy(np.stack(encoded)).float().to(pool.device)
    patients, real = _padded([split.validation for split in splits], pool)
    own = targets[torch.arange(len(splits))[:, None], torch.from_numpy(patients)]

    def loss(bag: Bag, target: Tensor, weights: Tensor) -> Tensor:
        return task.batch_loss(stack(bag)[0], target, weights)

    def judge() -> Tensor:
        outputs = stack.evaluate(pool, patients, configuration.bagging)[0]
        return task.batch_loss(outputs, own, real / real.sum(1, keepdim=True))

    assert configuration.optimiser
    return Phase(configuration.optimiser, configuration.bagging, loss, targets, judge, task.loss != "cox")


def _key(split: Split, purpose: str) -> int:
    return int(digest(split.seed, split.fold, purpose)[:8], 16) - 2**31


def _start(split: Split, configuration: Configuration, task: Task, pool: Pool, encoded: np.ndarray) -> Network:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(_key(split, "weights") + 2**31)
        network = configuration.network(pool.dim, task)
    if configuration.standardise:
        network.standardise(*pool.standardisation(split.train))
    network.head.bias.data = torch.from_numpy(task.constant(encoded[split.train])).float()
    return network


def _padded(groups: Sequence[np.ndarray], pool: Pool) -> tuple[np.ndarray, Tensor]:
    width = max(map(len, groups))
    real = np.arange(width) < np.array([len(group) for group in groups])[:, None]
    return np.stack([np.resize(group, width) for group in groups]), torch.from_numpy(real).to(pool.device)


def _solve_head(
    state: dict[str, Tensor], embeddings: Tensor, encoded: np.ndarray, split: Split, task: Task
) -> np.ndarray:
    from slidelake.training.linear import fit_head  # SciPy's optimisers take a moment to import

    weight, bias, held_out = fit_head(embeddings[split.known], encoded[split.known], split.groups[split.known], task)
    state |= {"head.weight": weight.float().contiguous(), "head.bias": bias.float()}
    outputs = (embeddings.double() @ weight.T + bias).numpy()
    outputs[split.validation] = held_out[len(split.train) :]
    return outputs
