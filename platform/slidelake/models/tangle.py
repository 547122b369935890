"""The slide encoder of TANGLE (Jaume et al., 2024): PathoHR's head, and its baseline."""

from typing import Any, ClassVar, Literal

from pydantic import Field
from torch import nn

from slidelake.bags.bag import Bag
from slidelake.models.base import Aggregator, Dropout, Pooled, masked_softmax, weighted_sum
from slidelake.settings import Settings


class TangleOptions(Settings):
    width: int = Field(1024, ge=4, le=4096)
    pooling: Literal["softmax", "sigmoid_mean"] = "softmax"


class Tangle(Aggregator):
    """h = twice GELU(LN(W x));  sᵢ = w · (tanh(V hᵢ) ⊙ σ(U hᵢ));  z = Σ softmax(s)ᵢ hᵢ, or the mean of σ(sᵢ) hᵢ."""

    Options: ClassVar[type[Settings]] = TangleOptions
    defaults: ClassVar = {"schedule": "cosine", "clip": 1.0}
    values_per_patch = 8192

    def __init__(self, dim: int, options: Any) -> None:
        super().__init__()
        self.width, self.pooling, gate = options.width, options.pooling, options.width * 3 // 4
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(inputs, self.width), nn.LayerNorm(self.width), nn.GELU())
            for inputs in (dim, self.width)
        )
        self.dropouts = nn.ModuleList(map(Dropout, (0.1, 0.1, 0.25, 0.25)))
        self.gates, self.score = nn.Linear(self.width, 2 * gate), nn.Linear(gate, 1)

    def forward(self, bag: Bag) -> Pooled:
        tokens = bag.features
        for layer, dropout in zip(self.layers, self.dropouts, strict=False):
            tokens = dropout(layer(tokens), bag.keys)
        content, gate = self.gates(tokens).chunk(2, dim=-1)
        gated = self.dropouts[2](content.tanh(), bag.keys) * self.dropouts[3](gate.sigmoid(), bag.keys)
        scores = self.score(gated).squeeze(-1)
        if self.pooling == "softmax":
            weights = masked_softmax(scores, bag.mask)
        else:
            weights = scores.sigmoid() * bag.mask / bag.mask.sum(-1, keepdim=True)
        return Pooled(weighted_sum(weights, tokens), weights / weights.sum(-1, keepdim=True).clamp(min=1e-30))
