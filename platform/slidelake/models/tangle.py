"""The slide encoder of TANGLE (Jaume et al., 2024): PathoHR's head, and its baseline."""

from typing import Any, ClassVar, Literal

from pydantic import Field
from torch import Tensor, nn

from slidelake._util.settings import Settings
from slidelake.models.aggregator import Aggregator, Dropout, Pooled, in_parts, masked_softmax, normalised, weighted_sum
from slidelake.models.bag import Bag
from slidelake.models.noise import spawn

_PATCH_STREAM = 9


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
        self.dropouts = nn.ModuleList(Dropout(0.1) for _ in self.layers)
        self.content_dropout, self.gate_dropout = Dropout(0.25), Dropout(0.25)
        self.gates, self.score = nn.Linear(self.width, 2 * gate), nn.Linear(gate, 1)

    def forward(self, bag: Bag) -> Pooled:
        keys = spawn(bag.keys, _PATCH_STREAM, bag.mask.shape[1])
        each = in_parts(self._each_patch, keys.flatten(), bag.features.flatten(0, 1))
        tokens, scores = (it.unflatten(0, bag.mask.shape) for it in each)
        if self.pooling == "softmax":
            weights = masked_softmax(scores, bag.mask)
        else:
            weights = scores.sigmoid() * bag.mask / bag.mask.sum(-1, keepdim=True)
        return Pooled(weighted_sum(weights, tokens), normalised(weights))

    def _each_patch(self, keys: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        for layer, dropout in zip(self.layers, self.dropouts, strict=True):
            tokens = dropout(layer(tokens), keys)
        content, gate = self.gates(tokens).chunk(2, dim=-1)
        gated = self.content_dropout(content.tanh(), keys) * self.gate_dropout(gate.sigmoid(), keys)
        return tokens, self.score(gated).squeeze(-1)
