"""PathoHR's encoder, after ViTAR (Fan et al., 2024): it halves a bag, and can stand in front of any model.

Patches are put in Z-order and cut into windows, which are merged and encoded separately: the cost is linear.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from slidelake._util.settings import Settings
from slidelake.models.aggregator import in_parts, weighted_sum
from slidelake.models.bag import Bag
from slidelake.models.multi_query import HEADS, Block, Mix
from slidelake.models.positions import FuzzyPositions, flat_rows, take, z_order
from slidelake.models.similarity import BipartiteMerge, Merged, Similarity, SoftMerge, pair_means

# Enough to give padding no attention. In a window of nothing else, a huge one could overflow a fused kernel's gradient.
_PADDING_BIAS = -1e4


class Merging(Settings):
    """The settings of the merging encoder."""

    similarity: Similarity = "cosine"
    merge_width: int = Field(256, ge=8, le=4096, multiple_of=HEADS)
    window: int = Field(512, ge=2, le=4096, multiple_of=2)
    blocks: int = Field(2, ge=0, le=48)
    """The number of transformer blocks: N in the paper's Algorithm 1."""
    iterations: int = Field(1, ge=1, le=16)
    """How often the blocks are applied: J in Algorithm 1."""
    residual: bool = True
    positions: bool = True
    """Without them, patches are merged in their stored order."""
    readout: Literal["model", "cls"] = "model"
    """`cls` reads Algorithm 1's CLS token, one per window, in place of the model."""


class Encoded(NamedTuple):
    """A bag after merging, and the way back to its patches."""

    bag: Bag
    trace: Callable[[Tensor], Tensor]
    """Shares out a value per token of `bag` among the patches that it came from."""


class MergingEncoder(nn.Module):
    """Algorithm 1 of PathoHR (Luo et al., 2025), applied to each window of patches.

    t = Block(Merge(W x + position));  J times, t ← Blocks(Mix(t));  the result is LN(t).
    x is (bags, patches, dim), and t is (bags, patches / 2, merge_width).
    """

    def __init__(self, dim: int, settings: Merging) -> None:
        super().__init__()
        self.settings = settings
        width = settings.merge_width
        self.project = nn.Linear(dim, width)
        self.position = FuzzyPositions(width) if settings.positions else None
        self.merge = BipartiteMerge(width) if settings.similarity == "tome" else SoftMerge(settings.similarity, width)
        self.after_merge = Block(width, residual=True)
        self.cls = nn.Parameter(0.02 * torch.randn(width)) if settings.readout == "cls" else None
        self.mix = Mix(width)
        self.blocks = nn.ModuleList(Block(width, residual=settings.residual) for _ in range(settings.blocks))
        self.norm = nn.LayerNorm(width)

    def forward(self, bag: Bag, standardise: Callable[[Tensor], Tensor]) -> Encoded:
        """Merge a bag. It is standardised here, a few windows at a time, so that it is never whole in float32."""
        bags, n = bag.mask.shape
        order = z_order(bag) if self.position else torch.arange(n, device=bag.mask.device).expand(bags, n)
        window = min(self.settings.window, n + n % 2)
        # (all the bags' windows, window): which patch lies where, and which are real.
        rows, mask = (F.pad(part, (0, -n % window)).reshape(-1, window) for part in (flat_rows(order), bag.mask))
        places = self.position.places(bag) if self.position else bag.positions
        layers: list[Any] = [self.mix, *self.blocks] * self.settings.iterations

        def merge(mask: Tensor, rows: Tensor) -> Merged:
            tokens = self.project(standardise(take(bag.features, rows)))
            return self.merge(tokens + self.position(take(places, rows)) if self.position else tokens, mask)

        def encode(mask: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            merged = merge(mask, rows)
            tokens, _ = self._transform(merged, layers)
            if self.cls is None:
                return self.norm(tokens), merged.sizes
            return self.norm(tokens[:, :1]), merged.sizes.sum(1, keepdim=True)

        def share_out(mask: Tensor, rows: Tensor, values: Tensor) -> tuple[Tensor]:
            merged = merge(mask, rows)
            if self.cls is not None:  # its value goes to the tokens that it last attended to
                tokens, bias = self._transform(merged, layers[:-1])
                values = values * layers[-1].attention.of_first_token(layers[-1].norm(tokens), bias)
            return (self.merge.share_out(values, merged, mask),)

        def by_bag(values: Tensor) -> Tensor:
            return values.reshape(bags, -1, *values.shape[2:])

        tokens, sizes = map(by_bag, in_parts(encode, mask, rows, patches_per_row=window))
        shares = sizes / sizes.sum(1, keepdim=True)
        if self.cls is None:
            encoded = Bag(tokens, sizes > 0, by_bag(pair_means(take(bag.positions, rows), mask)[0]), bag.keys)
        else:  # one token, in which a part-filled window counts for less
            encoded = Bag(weighted_sum(shares, tokens)[:, None], bag.mask[:, :1], bag.positions[:, :1], bag.keys)

        def trace(values: Tensor) -> Tensor:
            values = values if self.cls is None else values * shares
            (shared,) = in_parts(share_out, mask, rows, values.reshape(len(mask), -1), patches_per_row=window)
            return by_bag(shared).gather(1, order.argsort())

        return Encoded(encoded, trace)

    def _transform(self, merged: Merged, layers: Sequence[nn.Module]) -> tuple[Tensor, Tensor]:
        """Return the tokens after `layers`, led by CLS if there is one, and their attention bias."""
        # A token counts in attention as often as the patches that it stands for.
        bias = torch.where(merged.sizes > 0, merged.sizes.clamp(min=1).log(), _PADDING_BIAS)
        tokens = self.after_merge(merged.tokens, bias)
        if self.cls is not None:
            tokens = torch.cat([self.cls.expand(len(tokens), 1, -1), tokens], dim=1)
            bias = F.pad(bias, (1, 0))
        for layer in layers:
            tokens = layer(tokens, bias)
        return tokens, bias
