"""A linear head with an L2 penalty, whose strength is cross-validated among the training patients."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from torch import Tensor

from slidelake.tasks.task import Task
from slidelake.training.bags.pool import floored

_STRENGTHS = np.logspace(3, -3, 13)
_INNER_FOLDS = 5


@threadpool_limits.wrap(1, "blas")  # or SciPy's idle threads and PyTorch's spin against each other
def fit_head(
    features: Tensor, encoded: np.ndarray, groups: np.ndarray, task: Task, held_out: Sequence[np.ndarray]
) -> tuple[Tensor, Tensor, list[np.ndarray]]:
    """Fit the head. Return its weight and bias, and the outputs for each set of patients in `held_out`.

    Those come from a head that was fitted without the set's groups, at the strength that suits the other patients.
    """
    features = features.cpu().double()
    targets = torch.from_numpy(encoded).double()
    mean = features.mean(0)
    spread = features.std(0, correction=0)
    scale = 1 / floored(spread.square()).sqrt()
    # The penalty is blind to rotation, so there need be no more columns than patients.
    left, singular, basis = torch.linalg.svd((features - mean) * scale, full_matrices=False)
    inputs = torch.cat([left * singular, torch.ones(len(left), 1)], dim=1)

    distinct, group = np.unique(groups, return_inverse=True)
    folds = np.random.default_rng(0).permutation(len(distinct))[group] % _INNER_FOLDS
    inner_folds = [folds == fold for fold in np.unique(folds)]
    inner_outputs = [
        inputs[out] @ _regularisation_path(inputs[~out], targets[~out], _STRENGTHS, task) for out in inner_folds
    ]

    def solve(patients: np.ndarray) -> Tensor:
        losses = torch.zeros(len(_STRENGTHS), dtype=torch.float64)
        for out, outputs in zip(inner_folds, inner_outputs, strict=True):
            counted = torch.from_numpy(1.0 * patients[out]).expand(len(_STRENGTHS), -1)
            losses += task.batch_loss(outputs, targets[out].expand(len(_STRENGTHS), -1, -1), counted)
        return _regularisation_path(inputs[patients], targets[patients], _STRENGTHS[[int(losses.argmin())]], task)[0]

    solution = solve(np.ones(len(inputs), bool))
    weight = solution[:-1].T @ basis * scale
    outputs = [(inputs[rows] @ solve(~np.isin(groups, groups[rows]))).numpy() for rows in held_out]
    return weight, solution[-1] - weight @ mean, outputs


def _regularisation_path(inputs: Tensor, targets: Tensor, strengths: np.ndarray, task: Task) -> Tensor:
    """Solve at each strength, giving (strengths, columns, width). The last column, the intercept, has no penalty."""
    penalised = torch.ones(inputs.shape[1], 1, dtype=torch.float64)
    penalised[-1] = 0
    if task.loss == "unbounded_mse":  # ridge
        gram = inputs.T @ inputs / len(inputs)
        moment = inputs.T @ targets[:, :1] / len(inputs)
        penalty = penalised[:, 0].diag()
        return torch.stack([torch.linalg.solve(gram + strength * penalty, moment) for strength in strengths])
    shares = torch.full((len(inputs),), 1 / len(inputs))
    solutions = []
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
        result = minimize(objective, start, jac=True, method="L-BFGS-B", options={"maxiter": 100, "ftol": 1e-8})
        solutions.append(solution := torch.from_numpy(result.x).view(-1, task.width) * unit)
    return torch.stack(solutions)
