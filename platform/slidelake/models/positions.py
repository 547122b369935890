"""Ordering patches by their positions, and embedding those positions."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from slidelake.models.aggregator import Random
from slidelake.models.bag import Bag
from slidelake.models.noise import uniform

GRID = 32
_Z_BITS = 12


def z_order(bag: Bag) -> Tensor:
    """Return indices, (bags, n), that run through each slide along a Morton curve, with the padding last."""
    bits = torch.arange(_Z_BITS, device=bag.mask.device)

    def spread(axis: Tensor) -> Tensor:
        """Return the coordinate's bits, with a zero between each two."""
        cell = (axis * (2**_Z_BITS - 1)).round().long()
        return (((cell[..., None] >> bits) & 1) << 2 * bits).sum(-1)

    slide, x, y = bag.positions.unbind(-1)
    code = slide.long() * 4**_Z_BITS + 2 * spread(y) + spread(x)
    return torch.where(bag.mask, code, 2**62).argsort(stable=True)


def flat_rows(order: Tensor) -> Tensor:
    """Turn indices within each bag, (bags, n), into rows of all the bags' patches laid end to end."""
    bags, n = order.shape
    return order + n * torch.arange(bags, device=order.device)[:, None]


def take(values: Tensor, rows: Tensor) -> Tensor:
    """Select from values of shape (bags, n, ...) by `flat_rows` of any shape."""
    return values.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)


class FuzzyPositions(Random):
    """A learned table, read bilinearly at each patch's place; in training, up to half a cell away from it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(GRID * GRID, width))

    def places(self, bag: Bag) -> Tensor:
        """Return each patch's x and y in cells of the table, as (bags, n, 2)."""
        places = bag.positions[..., 1:] * (GRID - 1)
        if self.training:
            places = (places + uniform(bag.keys, self.stream, *places.shape[1:]) - 0.5).clamp(0, GRID - 1)
        return places

    def forward(self, places: Tensor) -> Tensor:
        """Read the table at places of shape (..., 2), giving (..., width)."""
        corner = places.floor().clamp(max=GRID - 2)
        right, down = (places - corner).split(1, dim=-1)
        cell = (corner[..., 1] * GRID + corner[..., 0]).long()

        def along_row(left: Tensor) -> Tensor:
            return torch.lerp(F.embedding(left, self.table), F.embedding(left + 1, self.table), right)

        return torch.lerp(along_row(cell), along_row(cell + GRID), down)
