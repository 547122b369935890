"""The models that a study can name, and the network that is built around each."""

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
    """A whole predictor: standardisation, the optional merging encoder, a MIL model and a linear head."""

    shift: Tensor
    scale: Tensor

    def __init__(
        self, model: str, options: Mapping[str, Any], merging: Merging | None, *, dim: int, outputs: int
    ) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(dim))
        self.register_buffer("scale", torch.ones(dim))
        self.encoder = MergingEncoder(dim, merging) if merging else None
        model_class = Mean if merging and merging.readout == "cls" else MODELS[model]
        width = merging.merge_width if merging else dim
        self.aggregator: Aggregator = model_class(width, MODELS[model].Options(**options))
        self.head = nn.Linear(self.aggregator.width, outputs)
        for stream, layer in enumerate(module for module in self.modules() if isinstance(module, Random)):
            layer.stream = _FIRST_STREAM + stream

    def standardise(self, mean: Tensor, deviation: Tensor) -> None:
        """Set the mean and standard deviation, each (dim,), by which features are standardised."""
        self.shift = -mean / deviation
        self.scale = 1 / deviation

    def forward(self, bag: Bag) -> tuple[Tensor, Tensor]:
        """Return the head's outputs, (bags, outputs), and the embedding that it read, (bags, width)."""
        embedding = self.aggregator(self._encoded(bag).bag).embedding
        return self.head(embedding), embedding

    def attention(self, bag: Bag) -> Tensor:
        """Return each patch's share of the embedding, (bags, patches), traced back through any merging."""
        encoded = self._encoded(bag)
        return encoded.trace(self.aggregator(encoded.bag).attention)

    def _encoded(self, bag: Bag) -> Encoded:
        if self.encoder:
            return self.encoder(bag, self._standardised)
        return Encoded(bag._replace(features=self._standardised(bag.features)), trace=lambda values: values)

    def _standardised(self, features: Tensor) -> Tensor:
        return torch.addcmul(self.shift, features.to(self.scale.dtype), self.scale)
