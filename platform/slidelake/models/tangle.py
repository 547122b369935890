"""TANGLE's slide encoder, which is both PathoHR's head and its baseline."""

from typing import Any, ClassVar, Literal

from pydantic import Field
from torch import Tensor, nn
from typing_extensions import override

from slidelake._util.settings import Settings
from slidelake.models.aggregator import Aggregator, Dropout, Pooled, in_parts, masked_softmax, normalised, weighted_sum
from slidelake.models.bag import Bag
from slidelake.models.noise import spawn

_PATCH_STREAM = 9


class TangleOptions(Settings):
    """The width of h, and which of the two ways of pooling gives z."""

    width: int = Field(1024, ge=4, le=4096)
    pooling: Literal["softmax", "sigmoid_mean"] = "softmax"


class Tangle(Aggregator):
    """The gated attention of TANGLE (Jaume et al., 2024).

    h = GELU(LN(W x)), applied twice;  sᵢ = w · (tanh(V hᵢ) ⊙ σ(U hᵢ));  z = Σ softmax(s)ᵢ hᵢ, or Σ σ(sᵢ) hᵢ / n.
    x is (bags, patches, dim), h is (bags, patches, width), s is (bags, patches) and z is (bags, width).
    """

    Options: ClassVar[type[Settings]] = TangleOptions
    defaults: ClassVar = {"schedule": "cosine", "clip": 1.0}
    values_per_patch = 8192

    def __init__(self, dim: int, options: Any) -> None:
        super().__init__()
        self.width = options.width
        self.pooling = options.pooling
        gate_width = options.width * 3 // 4
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(inputs, self.width), nn.LayerNorm(self.width), nn.GELU())
            for inputs in (dim, self.width)
        )
        self.dropouts = nn.ModuleList(Dropout(0.1) for _ in self.layers)
        self.content_dropout = Dropout(0.25)
        self.gate_dropout = Dropout(0.25)
        self.gates = nn.Linear(self.width, 2 * gate_width)
        self.score = nn.Linear(gate_width, 1)

    @override
    def forward(self, bag: Bag) -> Pooled:
        keys = spawn(bag.keys, _PATCH_STREAM, bag.mask.shape[1])
        results = in_parts(self._each_patch, keys.flatten(), bag.features.flatten(0, 1))
        tokens, scores = (result.unflatten(0, bag.mask.shape) for result in results)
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
