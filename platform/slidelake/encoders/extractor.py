"""An extractor: the name of one exact way of turning slides into vectors."""

from typing import Any, Literal

from slidelake._util.settings import Settings
from slidelake.encoders.record import Encoder
from slidelake.slides.recipe import Recipe

Precision = Literal["default", "fp8"]


class Extractor(Settings):
    """An encoder, its weights and a recipe, under a name. `dim` is the length of its vectors."""

    name: str
    encoder: Encoder
    weights_digest: str
    dim: int
    recipe: Recipe
    precision: Precision = "default"
    """16- and 32-bit arithmetic are both `default`: their vectors are interchangeable."""

    @property
    def method(self) -> dict[str, Any]:
        """Everything that decides the vectors. They may share a name only where all of this agrees."""
        return {
            **self.encoder.computation,
            "weights_digest": self.weights_digest,
            **self.recipe.model_dump(exclude=None if self.recipe.icc else {"icc"}),  # older records have no such key
            "precision": self.precision,
        }
