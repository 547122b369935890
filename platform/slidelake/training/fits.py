"""Training a configuration's fits, from their patients to their checkpoints and outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slidelake._util.settings import digest
from slidelake.errors import SlidelakeError
from slidelake.models.bag import Bag
from slidelake.models.network import Network
from slidelake.tasks.task import Calibration, Task
from slidelake.training import novelty
from slidelake.training.bags.pool import Pool
from slidelake.training.configuration import Configuration
from slidelake.training.loop import FitPlan, Peers, Phase, train_epochs
from slidelake.training.pretraining import pretraining_phase
from slidelake.training.splits import Split
from slidelake.training.stack import Stack
from slidelake.training.validation import Validator, padded

TRAINING_VERSION = 1
"""Part of every fit's key. Raise it with any change that gives the same study other weights or outputs."""


@dataclass(frozen=True)
class Trained:
    """One trained fit: its checkpoint, its outputs, and its curves by epoch."""

    state: dict[str, Tensor]
    calibration: Calibration
    outputs: np.ndarray
    """Every patient's outputs. A validation patient's come from weights that were not fitted to them."""
    impartial: np.ndarray
    """The outputs for the validation patients, from a checkpoint or penalty that the other half chose."""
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
    """Train one fit per split. `targets` has a row per patient of the pool; `advance` is called after each epoch."""
    task = configuration.adapt(task)
    calibrations = [task.calibrate(targets[split.known]) for split in splits]
    encoded = [task.encode(targets, calibration) for calibration in calibrations]
    networks = [_new_network(split, configuration, task, pool, encoded[fit]) for fit, split in enumerate(splits)]
    stack = Stack(networks, pool.device)
    curves: dict[str, np.ndarray] = {}

    if configuration.pretraining:
        patients, real = padded([split.train for split in splits], pool.device)
        phase = pretraining_phase(stack, pool, patients, real, configuration.pretraining)
        plans = [FitPlan(split.train, split.seed, _key(split, "pretraining")) for split in splits]
        history = train_epochs(stack, pool, plans, phase, Peers(), advance)
        curves |= {"pretraining_loss": history[:, 0], "effective_rank": -history[:, 1]}
    if configuration.optimiser:
        phase, validator = supervised_phase(stack, pool, splits, configuration, task, targets, encoded)
        plans = [FitPlan(np.append(split.train, split.extra), split.seed, _key(split, "training")) for split in splits]
        history = train_epochs(stack, pool, plans, phase, peers, advance)
        if not np.isfinite(history[:, 1]).any(axis=0).all():
            raise SlidelakeError(f"{configuration.model} diverged in its first epoch. Lower learning_rate.")
        curves |= {"training_loss": history[:, 0], "validation_loss": history[:, 1]}

    if configuration.is_baseline:  # the pool knows each patient's mean already
        embeddings = torch.stack([torch.addcmul(network.shift, pool.means, network.scale) for network in networks])
    else:
        all_outputs, embeddings = stack.predict(pool, configuration.bagging)
    trained = []
    for fit, split in enumerate(splits):
        state = stack.state(fit)
        if configuration.optimiser:
            outputs = all_outputs[fit].double().cpu().numpy()
            impartial = validator.impartial_outputs(fit)
        else:
            outputs = _solve_head(state, embeddings[fit].cpu(), targets, encoded[fit], split, task)
            impartial = outputs[split.validation]
        if configuration.is_baseline:
            state |= novelty.fit_novelty(pool.means[split.train], pool.means[split.validation])
        fit_curves = {name: values[:, fit].tolist() for name, values in curves.items()}
        trained.append(Trained(state, calibrations[fit], outputs, impartial, fit_curves))
    return trained


def apply(states: Sequence[Mapping[str, Tensor]], configuration: Configuration, task: Task, pool: Pool) -> np.ndarray:
    """Return the outputs of trained fits for other patients, as (fits, patients, width)."""
    networks = [configuration.network(pool.dim, task) for _ in states]
    for network, state in zip(networks, states, strict=True):
        network.load_state_dict({name: state[name] for name in state if not name.startswith(novelty.PREFIX)})
    outputs, _ = Stack(networks, pool.device).predict(pool, configuration.bagging)
    return outputs.double().cpu().numpy()


def supervised_phase(
    stack: Stack,
    pool: Pool,
    splits: Sequence[Split],
    configuration: Configuration,
    task: Task,
    targets: np.ndarray,
    encoded: Sequence[np.ndarray],
) -> tuple[Phase, Validator]:
    """Set up training on the task's loss. `encoded` holds the targets as each fit encodes them."""
    on_device = torch.from_numpy(np.stack(encoded)).float().to(pool.device)
    halves = [split.validation_halves(targets) for split in splits]
    validator = Validator(stack, pool, configuration.bagging, task, on_device, splits, halves)

    def loss(bag: Bag, target: Tensor, weights: Tensor) -> Tensor:
        return task.batch_loss(stack(bag)[0], target, weights)

    assert configuration.optimiser
    separable = task.loss != "cox"
    return Phase(configuration.optimiser, configuration.bagging, loss, on_device, validator, separable), validator


def _key(split: Split, purpose: str) -> int:
    return int(digest(split.seed, split.fold, purpose)[:8], 16) - 2**31


def _new_network(split: Split, configuration: Configuration, task: Task, pool: Pool, encoded: np.ndarray) -> Network:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(_key(split, "weights") + 2**31)
        network = configuration.network(pool.dim, task)
    if configuration.standardise:
        network.standardise(*pool.standardisation(split.train))
    network.head.bias.data = torch.from_numpy(task.constant(encoded[split.train])).float()
    return network


def _solve_head(
    state: dict[str, Tensor], embeddings: Tensor, targets: np.ndarray, encoded: np.ndarray, split: Split, task: Task
) -> np.ndarray:
    from slidelake.training.linear_head import fit_head

    known = split.known
    halves = [len(split.train) + np.flatnonzero(split.validation_halves(targets) == half) for half in (0, 1)]
    weight, bias, held_out = fit_head(embeddings[known], encoded[known], split.groups[known], task, halves)
    state |= {"head.weight": weight.float().contiguous(), "head.bias": bias.float()}
    outputs = (embeddings.double() @ weight.T + bias).numpy()
    outputs[known[np.concatenate(halves)]] = np.concatenate(held_out)
    return outputs
