"""Running a layer over a large bag a part at a time, so that its intermediate values never all exist at once."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

PATCHES_AT_ONCE = {"cpu": 1 << 11, "cuda": 1 << 15}
_PARTS_KEPT = 8


def in_parts(function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor, patches_per_row: int = 1) -> list[Tensor]:
    """`function(*tensors)`, where it treats each row separately.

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
