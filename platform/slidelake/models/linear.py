"""The baseline that MIL must beat: a regularised linear head on the bag's mean."""

from typing import Any

from slidelake.models.aggregator import Aggregator, Pooled, weighted_sum
from slidelake.models.bag import Bag


class Mean(Aggregator):
    def __init__(self, dim: int, options: Any) -> None:
        super().__init__()
        self.width = dim

    def forward(self, bag: Bag) -> Pooled:
        shares = (bag.mask / bag.mask.sum(-1, keepdim=True)).to(bag.features.dtype)
        return Pooled(weighted_sum(shares, bag.features), shares)
