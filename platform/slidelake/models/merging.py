"""PathoHR's encoder, after ViTAR (Fan et al., 2024): it halves a bag, and can stand in front of any model.

Patches are put in Z-order and cut into windows, which are merged and encoded separately: the cost is linear.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from slidelake.bags.bag import Bag
from slidelake.bags.noise import uniform
from slidelake.models.base import Random
from slidelake.models.similarity import BipartiteMerge, Similarity, SoftMerge, pair_means
from slidelake.settings import Settings

_HEADS, _GRID, _Z_BITS = 8, 32, 12
_WINDOWS_AT_ONCE = {"cpu": 8, "cuda": 256}


class Merging(Settings):
    similarity: Similarity = "cosine"
    merge_width: int = Field(256, ge=8, le=4096, multiple_of=_HEADS)
    window: int = Field(512, ge=2, le=4096, multiple_of=2)
    blocks: int = Field(2, ge=0, le=48)
    """Algorithm 1's N."""
    iterations: int = Field(1, ge=1, le=16)
    """Its J."""
    residual: bool = True
    positions: bool = True
    """Without them, patches are merged in their stored order."""
    readout: Literal["model", "cls"] = "model"
    """`cls` reads Algorithm 1's CLS token, one per window, in place of the model."""


class Encoded(NamedTuple):
    bag: Bag
    trace: Callable[[Tensor], Tensor]
    """Shares out a value per token of `bag` among the patches that it came from."""


class MergingEncoder(nn.Module):
    def __init__(self, dim: int, settings: Merging) -> None:
        super().__init__()
        self.settings, width = settings, settings.merge_width
        self.project = nn.Linear(dim, width)
        self.position = FuzzyPositions(width) if settings.positions else None
        tome = settings.similarity == "tome"
        self.merge = BipartiteMerge(width) if tome else SoftMerge(settings.similarity, width)
        self.after_merge = Block(width, residual=True)
        self.cls = nn.Parameter(0.02 * torch.randn(width)) if settings.readout == "cls" else None
        self.mix_norm, self.mix_attention, self.mix_linear = (
            nn.LayerNorm(width),
            MultiQuery(width),
            nn.Linear(width, width),
        )
        self.blocks = nn.ModuleList(Block(width, residual=settings.residual) for _ in range(settings.blocks))
        self.norm = nn.LayerNorm(width)

    def forward(self, bag: Bag) -> Encoded:
        (bags, n), tokens = bag.mask.shape, self.project(bag.features)
        order = torch.arange(n, device=tokens.device).expand(bags, -1)
        if self.position:
            order = z_order(bag)
            tokens = tokens + self.position(bag)
        window = min(self.settings.window, n + n % 2)

        def windows(values: Tensor) -> Tensor:
            ordered = values.gather(1, order[..., None].expand_as(values))
            return F.pad(ordered, (0, 0, 0, -n % window)).reshape(-1, window, values.shape[-1])

        mask, step = windows(bag.mask[..., None])[..., 0], _WINDOWS_AT_ONCE[tokens.device.type]
        inputs = list(zip(windows(tokens).split(step), mask.split(step), strict=True))
        encoded, sizes = (torch.cat(side) for side in zip(*(self._encode(*part) for part in inputs), strict=True))
        positions = pair_means(windows(bag.positions), mask)[0]
        if self.cls is not None:
            encoded, sizes, positions = encoded[:, :1], sizes.sum(1, keepdim=True), positions[:, :1]

        def trace(values: Tensor) -> Tensor:
            shares = [
                self._trace(*part, own)
                for part, own in zip(inputs, values.reshape(len(mask), -1).split(step), strict=True)
            ]
            return torch.cat(shares).reshape(bags, -1).gather(1, order.argsort())

        parts = (part.reshape(bags, -1, *part.shape[2:]) for part in (encoded, sizes > 0, positions))
        return Encoded(Bag(*parts, keys=bag.keys), trace)  # type: ignore[misc]

    def _encode(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        tokens, sizes, _ = self.merge(tokens, mask)
        # A token counts in attention as often as the patches that it stands for.
        bias = torch.where(sizes > 0, sizes.clamp(min=1).log(), -1e30)
        tokens = self.after_merge(tokens, bias)
        if self.cls is not None:
            tokens, bias = torch.cat([self.cls.expand(len(tokens), 1, -1), tokens], dim=1), F.pad(bias, (1, 0))
        for _ in range(self.settings.iterations):
            normed = self.mix_norm(tokens)
            tokens = tokens + self.mix_attention(normed, bias) + self.mix_linear(normed)
            for block in self.blocks:
                tokens = block(tokens, bias)
        return self.norm(tokens), sizes

    def _trace(self, tokens: Tensor, mask: Tensor, values: Tensor) -> Tensor:
        if self.cls is not None:
            return values * mask / mask.sum(1, keepdim=True).clamp(min=1)
        _, sizes, weights = self.merge(tokens, mask)
        weighted = (values[:, None] @ weights)[:, 0]
        if isinstance(self.merge, BipartiteMerge):
            return weighted
        return (weighted + (values / sizes.clamp(min=1)).repeat_interleave(2, dim=1) * mask) / 2


def z_order(bag: Bag) -> Tensor:
    """Indices that run through each slide along a Morton curve, with the padding last."""
    slide, x, y = bag.positions.unbind(-1)
    bits = torch.arange(_Z_BITS, device=x.device)
    across, down = ((((axis * (2**_Z_BITS - 1)).round().long()[..., None] >> bits) & 1) for axis in (x, y))
    code = ((across + 2 * down) * 4**bits).sum(-1) + slide.long() * 4**_Z_BITS
    return torch.where(bag.mask, code, 2**62).argsort(stable=True)


class FuzzyPositions(Random):
    """A learned table, read bilinearly at each patch's place; in training, up to half a cell away from it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(_GRID * _GRID, width))

    def forward(self, bag: Bag) -> Tensor:
        place = bag.positions[..., 1:] * (_GRID - 1)
        if self.training:
            place = (place + uniform(bag.keys, self.stream, *place.shape[1:]) - 0.5).clamp(0, _GRID - 1)
        low = place.floor().clamp(max=_GRID - 2)
        (right, down), first = (place - low)[..., None].unbind(-2), (low[..., 1] * _GRID + low[..., 0]).long()
        upper, lower = (
            torch.lerp(F.embedding(row, self.table), F.embedding(row + 1, self.table), right)
            for row in (first, first + _GRID)
        )
        return torch.lerp(upper, lower, down)


class MultiQuery(nn.Module):
    """Attention in which all the query heads share one key and one value (Shazeer, 2019)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width // _HEADS)
        self.out = nn.Linear(width, width)

    def forward(self, tokens: Tensor, bias: Tensor) -> Tensor:
        k, v = self.key_value(tokens).chunk(2, dim=-1)
        q = self.query(tokens).reshape(len(tokens), -1, k.shape[-1])  # the heads, as more queries
        mixed = F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], bias[:, None, None])
        return self.out(mixed.reshape(tokens.shape))


class Block(nn.Module):
    def __init__(self, width: int, *, residual: bool) -> None:
        super().__init__()
        self.residual, self.norm, self.attention = residual, nn.LayerNorm(width), MultiQuery(width)
        self.ffn = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor, bias: Tensor) -> Tensor:
        attended = self.attention(self.norm(tokens), bias)
        tokens = tokens + attended if self.residual else attended
        return tokens + self.ffn(tokens) if self.residual else self.ffn(tokens)
