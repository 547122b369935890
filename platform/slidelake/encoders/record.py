"""An encoder, described as data."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat

from slidelake._util.settings import Settings

Pixels = Annotated[int, Field(ge=16, le=2048)]


class Computation(Settings):
    """Everything but the weights that decides which vector a patch gets."""

    architecture: str
    """A timm model name."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Arguments for timm; `swiglu: true` stands for a packed SwiGLU MLP."""
    layout: Literal["timm", "transformers", "conch", "conch-v1.5", "ctranspath"] = "timm"
    """How the checkpoint names its tensors."""
    pooling: Literal["model", "cls+mean"] = "model"
    input_px: Pixels = 224
    crop: float = Field(1.0, gt=0, le=1)
    """The central share of a patch's side that the network sees."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)


class Encoder(Computation):
    """An encoder's record: how its network is built, where its weights are, and which patches it expects."""

    name: str
    hub: str | None = None
    """A Hugging Face repository, which holds `file`."""
    file: str = "model.safetensors"
    weights: Path | None = None
    """A local checkpoint, used in place of the hub's."""
    download: str | None = None
    """Where to get weights that are not on the hub."""
    gated: bool = False
    licence: str | None = None
    million_parameters: float | None = None
    dim: int | None = None
    mpp: float = 0.5
    patch_px: int = 256
    input_sizes: tuple[Pixels, ...] = ()
    """For a network that is run at several sizes: such a patch is fed as it is, and any other at the first size."""
    pretrained_on: tuple[str, ...] = ()
    """Public slide collections that its pretraining reportedly included."""

    def for_patches(self, patch_px: int) -> Self:
        """Return this encoder with the `input_px` at which it takes patches of this size."""
        if not self.input_sizes:
            return self
        return self.model_copy(update={"input_px": patch_px if patch_px in self.input_sizes else self.input_sizes[0]})

    @property
    def computation(self) -> dict[str, Any]:
        """The fields of `Computation`, as JSON values."""
        return self.model_dump(mode="json", include=set(Computation.model_fields))
