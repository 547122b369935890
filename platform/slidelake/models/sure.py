"""The SuRe Transformer (Luan et al., 2025): each patch attends to a few others, fewer the further they are."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from slidelake.bags.bag import Bag
from slidelake.bags.noise import uniform
from slidelake.models.base import Aggregator, Pooled, Random, masked_softmax
from slidelake.settings import Settings

_HEAD_WIDTH = 64
_KEYS_PER_RING = {"top_k": (4, 2, 1), "random": (4, 4, 4)}
_OUTER_QUANTILE = {"top_k": 100, "random": 99}
_DENSE_BELOW = 13  # the random variant attends to everything in bags of up to 12
_CHUNK_LOGITS = {"cpu": 1 << 19, "cuda": 1 << 24}


class SuRe(Aggregator):
    """A learned CLS token and pre-LN blocks of radial-decay attention; z = LN(CLS)."""

    class Options(Settings):
        heads: int = Field(6, ge=1, le=32)
        depth: int = Field(6, ge=1, le=48)
        neighbours: Literal["top_k", "random"] = "top_k"

    defaults: ClassVar = {"bag_size": 1200, "schedule": "halving", "clip": 1.0}
    needs_positions = True
    max_patches = 8192  # it compares every pair
    values_per_patch = 65_536

    def __init__(self, dim: int, options: Any) -> None:
        super().__init__()
        self.width, self.neighbours = options.heads * _HEAD_WIDTH, options.neighbours
        self.encode, self.cls = nn.Linear(dim, self.width), nn.Parameter(torch.randn(self.width))
        self.blocks = nn.ModuleList(RadialBlock(options.heads, options.neighbours) for _ in range(options.depth))
        self.norm = nn.Sequential(nn.LayerNorm(self.width), nn.LayerNorm(self.width))

    def forward(self, bag: Bag) -> Pooled:
        rings = find_rings(bag, self.neighbours)
        tokens = torch.cat([self.cls.expand(len(bag.mask), 1, -1), self.encode(bag.features).relu()], dim=1)
        for block in self.blocks:  # only CLS is read, so the last block spares the patches
            tokens, attention = block(tokens, bag, None if block is self.blocks[-1] else rings)
        return Pooled(self.norm(tokens[:, 0]), attention / attention.sum(-1, keepdim=True).clamp(min=1e-30))


def find_rings(bag: Bag, neighbours: str) -> Tensor:
    """(bags, n, n): 0, 1 or 2 for the near, middle and far third of each patch's distances; 3 for none."""
    slide, x, y = bag.positions.unbind(-1)
    across, down = (
        axis / (axis * bag.mask).amax(-1, keepdim=True).clamp(min=1e-9)
        for axis in (x + 1.1 * slide, y)  # a patient's slides lie side by side
    )
    distances = (across[:, :, None] - across[:, None]).square() + (down[:, :, None] - down[:, None]).square()
    distances = torch.where(bag.mask[:, None], distances, torch.inf)
    count = bag.mask.sum(-1)[:, None, None]
    # An interpolated quantile admits the same patches as the distance just below it.
    ranks = torch.cat([(count - 1) * share // 100 for share in (33, 66, _OUTER_QUANTILE[neighbours])], dim=-1)
    edges = distances.sort().values.gather(-1, ranks.expand(-1, distances.shape[1], -1))
    rings = sum((distances > edge[..., None]).to(torch.uint8) for edge in edges.unbind(-1))
    if neighbours == "random":
        index = torch.arange(distances.shape[1], device=count.device)
        rings = torch.where((count < _DENSE_BELOW) & bag.mask[:, None], (index // 4).to(torch.uint8), rings)
    return torch.as_tensor(rings)


class RadialBlock(Random):
    def __init__(self, heads: int, neighbours: str) -> None:
        super().__init__()
        self.heads, self.neighbours, width = heads, neighbours, heads * _HEAD_WIDTH
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, tokens: Tensor, bag: Bag, rings: Tensor | None) -> tuple[Tensor, Tensor]:
        """CLS is token 0; it sees, and is seen by, everything. Also returns its attention to the patches."""
        q, k, v = self.qkv(self.norm(tokens)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q = q * _HEAD_WIDTH**-0.5
        visible = torch.cat([bag.mask[:, :1], bag.mask], dim=1)[:, None, None]
        attention = masked_softmax(q[:, :, :1] @ k.mT, visible)
        mixed = attention @ v
        if rings is not None:
            chosen, real = self._choose(q[:, :, 1:].detach(), k[:, :, 1:].detach(), rings, bag.keys)
            keys, values = _take(k, chosen), _take(v, chosen)
            weights = masked_softmax((keys * q[:, :, 1:, None]).sum(-1), real)
            mixed = torch.cat([mixed, (weights[..., None] * values).sum(-2)], dim=2)
        tokens = tokens[:, : mixed.shape[2]] + self.out(mixed.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens), attention[:, :, 0, 1:].mean(1)

    def _choose(self, q: Tensor, k: Tensor, rings: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens that each patch attends to, (bags, heads, n, chosen), and which of them exist.

        Only this choice looks at all pairs. It needs no gradient, and works on a few rows at a time.
        """
        n, parts = q.shape[2], []
        drawn = uniform(keys, self.stream, n, n)[:, None] if self.neighbours == "random" else None
        rows = max(1, _CHUNK_LOGITS[q.device.type] // (len(q) * self.heads * n))
        for start in range(0, n, rows):
            chunk = slice(start, start + rows)
            logits = q[:, :, chunk] @ k.mT if drawn is None else drawn[:, :, chunk]
            best = [
                _largest(logits + torch.where(rings[:, None, chunk] == ring, 0.0, -torch.inf), min(count, n))
                for ring, count in enumerate(_KEYS_PER_RING[self.neighbours])
            ]
            parts.append([torch.cat(side, dim=-1) for side in zip(*best, strict=True)])
        scores, chosen = (torch.cat(side, dim=2).expand(-1, self.heads, -1, -1) for side in zip(*parts, strict=True))
        return nn.functional.pad(chosen + 1, (1, 0)), nn.functional.pad(scores, (1, 0)) > -torch.inf


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`. It is slow per element, so it looks only at the groups of 16 whose maxima are largest."""
    groups = values.shape[-1] // 16
    if groups <= 4 * count:
        return values.topk(count, sorted=False)
    best = values[..., : 16 * groups].unflatten(-1, (16, groups)).amax(-2).topk(count, sorted=False).indices
    rest = torch.arange(16 * groups, values.shape[-1], device=values.device).expand(*best.shape[:-1], -1)
    members = (best[..., None] + groups * torch.arange(16, device=values.device)).flatten(-2)
    candidates = torch.cat([members, rest], dim=-1)
    top = values.gather(-1, candidates).topk(count, sorted=False)
    return top.values, candidates.gather(-1, top.indices)


def _take(tokens: Tensor, chosen: Tensor) -> Tensor:
    """(bags, heads, n, width) at (bags, heads, n, chosen), as whole rows."""
    bags, heads, n, width = tokens.shape
    starts = n * torch.arange(bags * heads, device=chosen.device).view(bags, heads, 1, 1)
    return tokens.reshape(-1, width).index_select(0, (chosen + starts).flatten()).view(*chosen.shape, width)
