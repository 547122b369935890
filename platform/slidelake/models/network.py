"""A whole predictor: standardisation, the optional merging encoder, a MIL model and a linear head."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from slidelake.models.aggregator import Aggregator, Random
from slidelake.models.attmil import AttMIL
from slidelake.models.bag import Bag
from slidelake.models.linear import Mean
from slidelake.models.merging import Encoded, Merging, MergingEncoder
from slidelake.models.pathohr import PathoHR
from slidelake.models.sure import SuRe
from slidelake.models.tangle import Tangle

MODELS: dict[str, Any] = {"attmil": AttMIL, "sure": SuRe, "pathohr": PathoHR, "tangle": Tangle, "linear": Mean}
_FIRST_STREAM = 16  # those below are for sampling, the training loop, pretraining and patches' own keys


class Network(nn.Module):
    shift: Tensor
    scale: Tensor

    def __init__(
        self, model: str, options: Mapping[str, Any], merging: Merging | None, *, dim: int, outputs: int
    ) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(dim))
        self.register_buffer("scale", torch.ones(dim))
        self.encoder = MergingEncoder(dim, merging) if merging else None
        kind = Mean if merging and merging.readout == "cls" else MODELS[model]
        own = MODELS[model].Options(**options)
        self.aggregator: Aggregator = kind(merging.merge_width if merging else dim, own)
        self.head = nn.Linear(self.aggregator.width, outputs)
        for stream, layer in enumerate(it for it in self.modules() if isinstance(it, Random)):
            layer.stream = _FIRST_STREAM + stream

    def standardise(self, mean: Tensor, deviation: Tensor) -> None:
        self.shift, self.scale = -mean / deviation, 1 / deviation

    def forward(self, bag: Bag) -> tuple[Tensor, Tensor]:
        """The head's outputs, (bags, outputs), and the embedding that it read."""
        embedding = self.aggregator(self._encoded(bag).bag).embedding
        return self.head(embedding), embedding

    def attention(self, bag: Bag) -> Tensor:
        """Each patch's share of the embedding, (bags, patches), traced back through any merging."""
        encoded = self._encoded(bag)
        return encoded.trace(self.aggregator(encoded.bag).attention)

    def _encoded(self, bag: Bag) -> Encoded:
        if self.encoder:
            return self.encoder(bag, self._standardised)
        return Encoded(bag._replace(features=self._standardised(bag.features)), trace=lambda values: values)

    def _standardised(self, features: Tensor) -> Tensor:
        return torch.addcmul(self.shift, features.to(self.scale.dtype), self.scale)
