"""The SuRe Transformer, in which each patch attends to a few others: the further away, the fewer."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from slidelake._util.settings import Settings
from slidelake.models.aggregator import Aggregator, Pooled, Random, masked_softmax, normalised
from slidelake.models.bag import Bag
from slidelake.models.positions import flat_rows, take, z_order
from slidelake.models.rings import Chosen, RandomRings, TopRings

_HEAD_WIDTH = 64


class SuRe(Aggregator):
    """The SuRe Transformer (Luan et al., 2025): a learned CLS token and pre-LN blocks of radial-decay attention.

    t = [CLS, ReLU(W x)];  in each block, t ← t + Attention(LN t) and t ← t + MLP(LN t);  z = LN(LN(t₀)).
    x is (bags, patches, dim), t is (bags, 1 + patches, 64 × heads) and z is (bags, 64 × heads).
    """

    class Options(Settings):
        """The number of heads and of blocks, and how each patch's neighbours are chosen; see `rings`."""

        heads: int = Field(6, ge=1, le=32)
        depth: int = Field(6, ge=1, le=48)
        neighbours: Literal["top_k", "random"] = "top_k"

    defaults: ClassVar = {"bag_size": 1200, "schedule": "halving", "clip": 1.0}
    needs_positions = True
    max_patches = 8192  # it compares every pair
    values_per_patch = 65_536

    def __init__(self, dim: int, options: Any) -> None:
        super().__init__()
        self.width = options.heads * _HEAD_WIDTH
        self.is_random = options.neighbours == "random"
        self.rings = RandomRings if self.is_random else TopRings
        self.encode = nn.Linear(dim, self.width)
        self.cls = nn.Parameter(torch.randn(self.width))
        self.blocks = nn.ModuleList(_RadialBlock(options.heads) for _ in range(options.depth))
        self.norm = nn.Sequential(nn.LayerNorm(self.width), nn.LayerNorm(self.width))

    @override
    def forward(self, bag: Bag) -> Pooled:
        order = z_order(bag)  # so that ties and random draws do not depend on the stored order
        rows = flat_rows(order)
        rings = self.rings(take(bag.positions, rows), bag.mask)
        patches = take(self.encode(bag.features).relu(), rows)
        tokens = torch.cat([self.cls.expand(len(patches), 1, -1), patches], dim=1)
        for block in self.blocks:  # only CLS is read, so the last block spares the patches
            tokens, attention = block(tokens, bag, None if block is self.blocks[-1] else rings)
        return Pooled(self.norm(tokens[:, 0]), normalised(attention).gather(1, order.argsort()))


class _RadialBlock(Random):
    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads
        width = heads * _HEAD_WIDTH
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, tokens: Tensor, bag: Bag, rings: TopRings | RandomRings | None) -> tuple[Tensor, Tensor]:
        """Return the new tokens, and the attention of CLS to the patches. CLS is token 0, and sees every token."""
        projected = self.qkv(self.norm(tokens)).unflatten(-1, (3, self.heads, -1))
        q, k, v = (part.transpose(1, 2).contiguous() for part in projected.unbind(2))  # (bags, heads, tokens, 64)
        cls_query, queries = (q * _HEAD_WIDTH**-0.5).split([1, q.shape[2] - 1], dim=2)
        attention = masked_softmax(cls_query @ k.mT, F.pad(bag.mask, (1, 0), value=True)[:, None, None])
        mixed = attention @ v
        if rings is not None:
            chosen = rings.choose(queries.detach(), k[:, :, 1:].detach(), bag.keys, self.stream)
            mixed = torch.cat([mixed, _attend(queries, k, v, chosen)], dim=2)
        tokens = tokens[:, : mixed.shape[2]] + self.out(mixed.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens), attention[:, :, 0, 1:].mean(1)


def _attend(queries: Tensor, k: Tensor, v: Tensor, chosen: Chosen) -> Tensor:
    """Compute each patch's attention over CLS and its chosen patches."""
    bags, heads, tokens, _ = k.shape
    first_patches = 1 + tokens * torch.arange(bags * heads, device=k.device).view(bags, heads, 1)
    # One choice at a time: all at once would be a tensor too large for the cache.
    rows = [patches + first_patches for patches in chosen.patches.unbind(-1)]
    keys = [k[:, :, :1], *(take(k.flatten(0, 1), row) for row in rows)]
    values = [v[:, :, :1], *(take(v.flatten(0, 1), row) for row in rows)]
    logits = torch.stack([(queries * key).sum(-1) for key in keys], dim=-1)
    weights = masked_softmax(logits, F.pad(chosen.real, (1, 0), value=True)).split(1, dim=-1)
    mixed = weights[0] * values[0]
    for weight, value in zip(weights[1:], values[1:], strict=True):
        mixed = torch.addcmul(mixed, weight, value)
    return mixed
