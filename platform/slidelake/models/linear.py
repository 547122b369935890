"""The baseline that MIL must beat: a regularised linear head on the bag's mean."""

from typing import Any

from typing_extensions import override

from slidelake.models.aggregator import Aggregator, Pooled, weighted_sum
from slidelake.models.bag import Bag


class Mean(Aggregator):
    """Mean pooling, z = Σ xᵢ / n, from (bags, patches, dim) to (bags, dim). It has no weights, and no paper."""

    def __init__(self, dim: int, options: Any) -> None:
        super().__init__()
        self.width = dim

    @override
    def forward(self, bag: Bag) -> Pooled:
        shares = (bag.mask / bag.mask.sum(-1, keepdim=True)).to(bag.features.dtype)
        return Pooled(weighted_sum(shares, bag.features), shares)
