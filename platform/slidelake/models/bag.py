"""The input of every model: a patient's patches, and a batch of bags drawn from them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor


class Bag(NamedTuple):
    """A padded batch of bags. Real patches come first, and every bag has at least one."""

    features: Tensor  # (bags, patches, dim)
    mask: Tensor  # (bags, patches), true for real patches.
    positions: Tensor
    """(bags, patches, 3): the slide's number within the patient, then x and y from 0 to 1 across its tissue."""
    keys: Tensor  # (bags,) int32: the source of each bag's randomness; see `noise`.


class Patches(NamedTuple):
    """All the patches of one patient, slide after slide."""

    vectors: np.ndarray  # (patches, dim)
    positions: np.ndarray | None = None  # As in `Bag`; None if any slide's coordinates are unknown.


def join_slides(slides: Sequence[tuple[np.ndarray, np.ndarray | None]]) -> Patches:
    """Join a patient's slides, each given as its vectors and its patches' corners in any unit."""
    vectors = np.concatenate([vectors for vectors, _ in slides])
    located = [_positions(corners, number) for number, (_, corners) in enumerate(slides) if corners is not None]
    return Patches(vectors, np.concatenate(located) if len(located) == len(slides) else None)


def _positions(corners: np.ndarray, number: int) -> np.ndarray:
    shifted = corners.astype(np.float64) - corners.min(axis=0)
    scaled = shifted / np.maximum(shifted.max(axis=0), 1e-9)
    return np.column_stack([np.full(len(corners), number), scaled]).astype(np.float32)
