"""What a user asks to be embedded with, resolved against what the lake already holds."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from slidelake._util.settings import Settings
from slidelake.data.store.extractor_record import ExtractorRecord
from slidelake.data.store.store import Store, StoredExtractor, require_same
from slidelake.encoders.catalogue import ENCODERS, find_encoder
from slidelake.encoders.extractor import Extractor, Precision
from slidelake.encoders.record import Encoder
from slidelake.errors import InputError
from slidelake.slides import files
from slidelake.slides.recipe import Recipe, choose_recipe

if TYPE_CHECKING:
    from slidelake.encoders.weights import Weights


class Request(Settings):
    """An extractor as a user asks for it, on the command line or in a study file."""

    encoder: str
    """An encoder, or an extractor of the lake, whose settings are then the defaults."""
    name: str | None = None
    recipe: str | dict[str, Any] | None = None
    weights: Path | None = None
    precision: Precision | None = None


@dataclass(frozen=True)
class ExtractorPlan:
    """An extractor whose settings are decided, but whose weights are not loaded: that takes seconds."""

    name: str
    encoder: Encoder
    recipe: Recipe
    precision: Precision
    stored: StoredExtractor | None
    weights_may_differ: bool
    weights_digest: str | None = None
    """The only weights that will do, where a model says so."""

    def load(self) -> tuple[Extractor, Weights]:
        """Load the weights, and refuse them unless they are those of the model and of the stored vectors."""
        from slidelake.encoders.weights import load_weights

        weights = load_weights(self.encoder)
        extractor = self.with_weights(weights.digest, weights.dim)
        if self.weights_digest not in (None, weights.digest):
            source = self.encoder.weights or self.encoder.hub or self.encoder.name
            raise InputError(f"{source} holds other weights than the model was trained on. Give those with --weights.")
        if self.stored:
            require_same(self.stored, as_stored(extractor))
        return extractor, weights

    def with_weights(self, digest: str, dim: int) -> Extractor:
        """Return the extractor that these settings make with the weights of that digest."""
        settings = {key: getattr(self, key) for key in ("name", "encoder", "recipe", "precision")}
        return Extractor(**settings, weights_digest=digest, dim=dim)


def resolve(request: Request, store: Store, *, check: bool = True) -> ExtractorPlan:
    """Fill in what a request leaves out. With `check`, refuse a name that the lake has given to other settings."""
    known = store.extractors()
    base = known.get(request.encoder)
    if base and base.imported and request.name:  # imported vectors may bear the name of the encoder that is meant
        base = None
    if base:
        earlier = as_extractor(base)
        encoder = earlier.encoder
        precision = request.precision or earlier.precision
        name = earlier.name + ("-fp8" if precision == "fp8" != earlier.precision else "")
    else:
        encoder = find_encoder(request.encoder)
        precision = request.precision or "default"
        name = encoder.name + ("-fp8" if precision == "fp8" else "")
    stored = known.get(name := request.name or name)
    if stored and request.encoder.lower() in ENCODERS:
        encoder = _with_stored_sizes(encoder, stored)
    if base and request.recipe is None:
        recipe = earlier.recipe
    else:
        recipe = choose_recipe(request.recipe, {"mpp": encoder.mpp, "patch_px": encoder.patch_px})
    encoder = encoder.for_patches(recipe.patch_px)
    encoder = _with_weights_at(encoder, request.weights)
    plan = ExtractorPlan(name, encoder, recipe, precision, stored, bool(stored and _has_other_source(encoder, stored)))
    if stored and check:
        require_same(stored, as_stored(plan.with_weights(as_extractor(stored).weights_digest, stored.dim)))
    return plan


def resolve_exactly(extractor: Extractor, weights: Path | None, store: Store) -> ExtractorPlan:
    """Plan a model's own extractor, whose weights may lie elsewhere on this machine."""
    encoder = _with_weights_at(extractor.encoder, weights)
    stored = store.extractors().get(extractor.name)
    return ExtractorPlan(
        extractor.name, encoder, extractor.recipe, extractor.precision, stored, bool(weights), extractor.weights_digest
    )


def _with_weights_at(encoder: Encoder, path: Path | None) -> Encoder:
    return encoder.model_copy(update={"weights": path.expanduser().absolute()}) if path else encoder


def _with_stored_sizes(encoder: Encoder, stored: StoredExtractor) -> Encoder:
    """Give the encoder the scale and sizes that the extractor was made with, which a release may have corrected."""
    if stored.imported or (earlier := as_extractor(stored).encoder).name != encoder.name:
        return encoder
    return encoder.model_copy(update=earlier.model_dump(include={"input_px", "input_sizes", "mpp", "patch_px"}))


def _has_other_source(encoder: Encoder, stored: StoredExtractor) -> bool:
    source = {"name", "hub", "file", "weights"}
    if encoder.model_dump(include=source) != as_extractor(stored).encoder.model_dump(include=source):
        return True
    return _stamp(encoder) not in (None, stored.record["weights_stamp"])


def _stamp(encoder: Encoder) -> str | None:
    return files.stamp(str(encoder.weights)) if encoder.weights and encoder.weights.is_file() else None


def as_stored(extractor: Extractor) -> StoredExtractor:
    """Describe an extractor as the lake stores it."""
    record = {
        "method": extractor.method,
        "extractor": extractor.model_dump(mode="json"),
        "weights_stamp": _stamp(extractor.encoder),
    }
    return StoredExtractor(extractor.name, extractor.dim, False, cast(ExtractorRecord, record))


def as_extractor(stored: StoredExtractor) -> Extractor:
    """Read an extractor from the lake's record of it."""
    if stored.imported:
        raise InputError(
            f"{stored.name} was imported from another tool, so slidelake cannot make more of its vectors. "
            "Import them, or make others under a new name, with `embed --as`."
        )
    return Extractor.model_validate(stored.record["extractor"])
