"""The baseline that MIL must beat: a regularised linear head on the bag's mean."""

from typing import Any

from slidelake.bags.bag import Bag
from slidelake.models.base import Aggregator, Pooled, weighted_sum


class Mean(Aggregator):
    def __init__(self, dim: int, options: Any) -> None:
        super().__init__()
        self.width = dim

    def forward(self, bag: Bag) -> Pooled:
        shares = (bag.mask / bag.mask.sum(-1, keepdim=True)).to(bag.features.dtype)
        return Pooled(weighted_sum(shares, bag.features), shares)
