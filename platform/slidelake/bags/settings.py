"""How a patient's patches become a bag."""

from typing import Annotated, Literal

from pydantic import Field

from slidelake.settings import Settings


class Bagging(Settings):
    bag_size: Annotated[int, Field(ge=1, le=1_000_000)] | Literal["all"] = "all"
    sampling: Literal["cluster_weighted", "clustered_random", "random"] = "cluster_weighted"
    clusters: int = Field(50, ge=1, le=1000)
    evaluation_bags: int = Field(5, ge=1, le=100)
    """A prediction is the mean over this many seeded bags."""

    @property
    def k(self) -> int | None:
        """The clustering that this needs, if any."""
        return None if self.bag_size == "all" or self.sampling == "random" else self.clusters

    def relevant(self) -> set[str]:
        if self.bag_size == "all":
            return {"bag_size"}
        return set(Bagging.model_fields) - (set() if self.k else {"clusters"})
