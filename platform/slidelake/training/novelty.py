"""How unlike the training patients a slide is: the Mahalanobis distance of its mean vector, by probabilistic PCA."""

from collections.abc import Mapping

import torch
from torch import Tensor

from slidelake.training.bags.pool import floored

PREFIX = "novelty."
_COMPONENTS = 32
_LEAST_MARGIN = 1.5  # over the median distance: a few validation patients say little about the tail


def fit_novelty(training: Tensor, held_out: Tensor) -> dict[str, Tensor]:
    """Fit the distance on patients' mean vectors, with a limit that about 1 in 100 like `held_out` exceed."""
    centre = training.mean(0)
    variance = training.var(0, correction=0)
    scale = floored(variance).rsqrt()
    _, singular, basis = torch.linalg.svd((training - centre) * scale, full_matrices=False)
    count = max(1, min(_COMPONENTS, min(training.shape) // 4))
    variances = singular.square() / len(training) + 1e-6
    rest = variances[count:].sum() / max(1, training.shape[1] - count) + 1e-6
    state = {"centre": centre, "scale": scale, "basis": basis[:count].clone(), "variances": variances[:count].clone()}
    state |= {"rest": rest, "limit": torch.ones(())}
    state = {PREFIX + name: value.contiguous() for name, value in state.items()}
    distances = novelty(state, held_out)
    state[PREFIX + "limit"] = torch.maximum(distances.quantile(0.99), _LEAST_MARGIN * distances.median()) + 1e-6
    return state


def novelty(state: Mapping[str, Tensor], means: Tensor) -> Tensor:
    """Return the distance of each mean vector, as a multiple of the limit."""
    centre, scale, basis, variances, rest, limit = (
        state[PREFIX + name] for name in ("centre", "scale", "basis", "variances", "rest", "limit")
    )
    offsets = (means - centre) * scale
    along = offsets @ basis.T
    squares = (along.square() / variances).sum(-1) + (offsets - along @ basis).square().sum(-1) / rest
    return (squares / len(centre)).sqrt() / limit
