"""A linear head with an L2 penalty, whose strength is cross-validated among the training patients."""

import numpy as np
import torch
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from torch import Tensor

from slidelake.bags.pool import floored
from slidelake.tasks.base import Task

_STRENGTHS = np.logspace(3, -3, 13)
_INNER_FOLDS = 5


@threadpool_limits.wrap(1, "blas")  # or SciPy's idle threads and PyTorch's spin against each other
def fit_head(
    features: Tensor, encoded: np.ndarray, groups: np.ndarray, task: Task
) -> tuple[Tensor, Tensor, np.ndarray]:
    """The head's weight and bias, and each patient's outputs from a head that was fitted without them."""
    features, targets = features.cpu().double(), torch.from_numpy(encoded).double()
    mean, spread = features.mean(0), features.std(0, correction=0)
    scale = 1 / floored(spread.square()).sqrt()
    # The penalty is blind to rotation, so there need be no more columns than patients.
    left, singular, basis = torch.linalg.svd((features - mean) * scale, full_matrices=False)
    inputs = torch.cat([left * singular, torch.ones(len(left), 1)], dim=1)

    distinct, group = np.unique(groups, return_inverse=True)
    folds = np.random.default_rng(0).permutation(len(distinct))[group] % _INNER_FOLDS
    held_out = torch.zeros(len(_STRENGTHS), len(inputs), task.width, dtype=torch.float64)
    losses = torch.zeros(len(_STRENGTHS), dtype=torch.float64)
    for fold in np.unique(folds):
        out = folds == fold
        held_out[:, out] = inputs[out] @ _path(inputs[~out], targets[~out], _STRENGTHS, task)
        losses += task.batch_loss(
            held_out[:, out],
            targets[out].expand(len(_STRENGTHS), -1, -1),
            torch.ones(1).expand(len(_STRENGTHS), out.sum()),
        )
    best = int(losses.argmin())
    solution = _path(inputs, targets, _STRENGTHS[best : best + 1], task)[0]
    weight = solution[:-1].T @ basis * scale
    return weight, solution[-1] - weight @ mean, held_out[best].numpy()


def _path(inputs: Tensor, targets: Tensor, strengths: np.ndarray, task: Task) -> Tensor:
    """(strengths, columns, width). The last column of `inputs` is the intercept's, and is not penalised."""
    penalised = torch.ones(inputs.shape[1], 1, dtype=torch.float64)
    penalised[-1] = 0
    if task.loss == "unbounded_mse":  # ridge
        gram, moment = inputs.T @ inputs / len(inputs), inputs.T @ targets[:, :1] / len(inputs)
        return torch.stack([torch.linalg.solve(gram + it * penalised[:, 0].diag(), moment) for it in strengths])
    shares, solutions = torch.full((len(inputs),), 1 / len(inputs)), []
    solution = torch.zeros(inputs.shape[1], task.width, dtype=torch.float64)
    for strength in strengths:
        # The columns are nearly orthogonal, so in these units the problem is nearly round.
        unit = (inputs.square().mean(0)[:, None] / 4 + 2 * strength * penalised).rsqrt()

        def objective(values: np.ndarray, strength: float = strength, unit: Tensor = unit) -> tuple[float, np.ndarray]:
            point = torch.from_numpy(values).requires_grad_()
            weights = point.view(-1, task.width) * unit
            loss = task.batch_loss(inputs @ weights, targets, shares) + strength * (penalised * weights).square().sum()
            return loss.item(), torch.autograd.grad(loss, point)[0].numpy()

        start = (solution / unit).flatten().numpy()
        found = minimize(objective, start, jac=True, method="L-BFGS-B", options={"maxiter": 100, "ftol": 1e-8})
        solutions.append(solution := torch.from_numpy(found.x).view(-1, task.width) * unit)
    return torch.stack(solutions)
