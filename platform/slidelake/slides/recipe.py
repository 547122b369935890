"""How a slide becomes patches."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from slidelake._util.settings import Settings
from slidelake.errors import unknown


class Tiling(Settings):
    """Which pixels are read. Extractors that agree on this share one pass over a slide."""

    mpp: float = Field(0.5, ge=0.05, le=20)
    patch_px: int = Field(256, ge=16, le=2048)
    overlap: float = Field(0.0, ge=0, le=0.9)
    tissue: Literal["stained", "otsu", "none"] = "stained"
    min_tissue: float = Field(0.25, gt=0, le=1)
    min_region_mm2: float = Field(0.01, ge=0)
    max_hole_mm2: float = Field(0.02, ge=0)
    min_edges: float = Field(0.0, ge=0, le=1)
    icc: bool = False


class Recipe(Tiling):
    """How patches are chosen and read, and how their colours are normalised."""

    brightness: bool = False
    stain: Literal["none", "macenko", "macenko-slide"] = "none"

    @property
    def tiling(self) -> Tiling:
        """The part of the recipe that decides which pixels are read."""
        return Tiling(**self.model_dump(include=set(Tiling.model_fields)))


PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "hrd-paper": {
        "mpp": 256 / 224,
        "patch_px": 224,
        "tissue": "none",
        "min_edges": 0.02,
        "brightness": True,
        "stain": "macenko",
    },
    "pathohr": {"mpp": 0.5, "patch_px": 256, "tissue": "otsu", "min_region_mm2": 0.26, "max_hole_mm2": 0.066},
}

RecipeChoice = str | Mapping[str, Any]


def choose_recipe(choice: RecipeChoice | None, defaults: Mapping[str, Any]) -> Recipe:
    """Make a recipe from text such as `hrd-paper,overlap=0.5`, or from a mapping with an optional `preset`."""
    if isinstance(choice, str):
        pairs = (part.rpartition("=") for part in choice.split(",") if part.strip())
        choice = {key.strip() or "preset": value.strip() for key, _, value in pairs}
    changes = dict(choice or {})
    preset = str(changes.pop("preset", "default"))
    if preset not in PRESETS:
        raise unknown("recipe", preset, PRESETS)
    return Recipe.parse({**defaults, **PRESETS[preset], **changes}, source="The recipe")
