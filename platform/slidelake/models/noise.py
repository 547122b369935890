"""Random numbers as a hash of a key and an index.

Unlike a generator's, they do not depend on the device, the padding or which other fits share the batch.
"""

import torch
from torch import Tensor


def mix(values: Tensor) -> Tensor:
    """Scramble int32 values by Wellons's `lowbias32` permutation."""
    values = _fold(values, 16).mul_(0x7FEB352D)
    values = _fold(values, 15).mul_(0x846CA68B - 2**32)
    return _fold(values, 16)


def _fold(values: Tensor, bits: int) -> Tensor:
    """Compute x ^ (x >> bits), as if x were unsigned."""
    shifted = values >> bits
    shifted &= (1 << 32 - bits) - 1
    shifted ^= values
    return shifted


def spawn(keys: Tensor, stream: int, count: int) -> Tensor:
    """Derive `count` keys from each key, on a new last axis. Each use of randomness has its own `stream` < 1021."""
    index = torch.arange(count, dtype=torch.int32, device=keys.device)
    return mix(keys[..., None] + mix(index * 1021 + (stream + 1)))


def uniform(keys: Tensor, stream: int, *shape: int) -> Tensor:
    """Draw numbers strictly between 0 and 1, of shape (*keys.shape, *shape)."""
    for count in shape:
        keys = spawn(keys, stream, count)
    return ((keys & 0x7FFFFF) + 0.5) / 2**23
