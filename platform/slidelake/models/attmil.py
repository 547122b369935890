"""Attention MIL, the default model."""

from typing import Any

from pydantic import Field
from torch import nn
from typing_extensions import override

from slidelake._util.settings import Settings
from slidelake.models.aggregator import Aggregator, Dropout, Pooled, masked_softmax, weighted_sum
from slidelake.models.bag import Bag


class AttMIL(Aggregator):
    """Attention MIL (Ilse et al., 2018), as CAMIL regression uses it (El Nahhas et al., 2024).

    hᵢ = ReLU(W xᵢ);  a = softmaxᵢ(w · tanh(V hᵢ));  z = Σ aᵢ hᵢ.
    x is (bags, patches, dim), h is (bags, patches, width), a is (bags, patches) and z is (bags, width).
    """

    class Options(Settings):
        """The width of h, and the share of h that is dropped in training."""

        width: int = Field(256, ge=2, le=4096)
        dropout: float = Field(0.0, ge=0, lt=1)

    def __init__(self, dim: int, options: Any) -> None:
        super().__init__()
        self.width = width = options.width
        self.encode = nn.Linear(dim, width)
        self.dropout = Dropout(options.dropout)
        self.hidden = nn.Linear(width, width // 2)
        self.score = nn.Linear(width // 2, 1, bias=False)

    @override
    def forward(self, bag: Bag) -> Pooled:
        tokens = self.dropout(self.encode(bag.features).relu(), bag.keys)
        attention = masked_softmax(self.score(self.hidden(tokens).tanh()).squeeze(-1), bag.mask)
        return Pooled(weighted_sum(attention, tokens), attention)
