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
    encoder: str
    """An encoder, or an extractor of the lake, whose settings are then the defaults."""
    name: str | None = None
    recipe: str | dict[str, Any] | None = None
    weights: Path | None = None
    precision: Precision | None = None


@dataclass(frozen=True)
class Wanted:
    """An extractor but for its weights, which take seconds to load."""

    name: str
    encoder: Encoder
    recipe: Recipe
    precision: Precision
    stored: StoredExtractor | None
    doubtful: bool
    """Whether the weights may differ from those of the stored vectors."""
    weights_digest: str | None = None
    """The only weights that will do, where a model says so."""

    def load(self) -> tuple[Extractor, Weights]:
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
        settings = {
            "name": self.name,
            "encoder": self.encoder,
            "recipe": self.recipe,
            "precision": self.precision,
        }
        return Extractor(**settings, weights_digest=digest, dim=dim)


def resolve(request: Request, store: Store, *, check: bool = True) -> Wanted:
    """With `check`, refuses a name that the lake has already given to other settings."""
    known = store.extractors()
    base = known.get(request.encoder)
    if base and base.imported and request.name:  # imported vectors may bear the name of the encoder that is meant
        base = None
    if base:
        earlier = as_extractor(base)
        name, encoder, precision = earlier.name, earlier.encoder, request.precision or earlier.precision
        name += "-fp8" if precision == "fp8" != earlier.precision else ""
    else:
        encoder, precision = find_encoder(request.encoder), request.precision or "default"
        name = encoder.name + ("-fp8" if precision == "fp8" else "")
    stored = known.get(name := request.name or name)
    if stored and request.encoder.lower() in ENCODERS:
        encoder = _with_stored_sizes(encoder, stored)
    if base and request.recipe is None:
        recipe = earlier.recipe
    else:
        recipe = choose_recipe(request.recipe, {"mpp": encoder.mpp, "patch_px": encoder.patch_px})
    encoder = encoder.for_patches(recipe.patch_px)
    if request.weights:
        encoder = encoder.model_copy(update={"weights": request.weights.expanduser().absolute()})
    wanted = Wanted(name, encoder, recipe, precision, stored, bool(stored) and _other_source(encoder, stored))
    if stored and check:
        require_same(stored, as_stored(wanted.with_weights(as_extractor(stored).weights_digest, stored.dim)))
    return wanted


def resolve_exactly(extractor: Extractor, weights: Path | None, store: Store) -> Wanted:
    """A model's own extractor, whose weights may lie elsewhere on this machine."""
    encoder = extractor.encoder.model_copy(update={"weights": weights.expanduser().absolute()} if weights else {})
    stored = store.extractors().get(extractor.name)
    return Wanted(
        extractor.name, encoder, extractor.recipe, extractor.precision, stored, bool(weights), extractor.weights_digest
    )


def _with_stored_sizes(encoder: Encoder, stored: StoredExtractor) -> Encoder:
    """A release may correct an encoder's scale and sizes. An extractor that was made with others keeps them."""
    if stored.imported or (earlier := as_extractor(stored).encoder).name != encoder.name:
        return encoder
    return encoder.model_copy(update=earlier.model_dump(include={"input_px", "input_sizes", "mpp", "patch_px"}))


def _other_source(encoder: Encoder, stored: StoredExtractor | None) -> bool:
    assert stored
    source = {"name", "hub", "file", "weights"}
    if encoder.model_dump(include=source) != as_extractor(stored).encoder.model_dump(include=source):
        return True
    return _stamp(encoder) not in (None, stored.record["weights_stamp"])


def _stamp(encoder: Encoder) -> str | None:
    return files.stamp(str(encoder.weights)) if encoder.weights and encoder.weights.is_file() else None


def as_stored(extractor: Extractor) -> StoredExtractor:
    record = {
        "method": extractor.method,
        "extractor": extractor.model_dump(mode="json"),
        "weights_stamp": _stamp(extractor.encoder),
    }
    return StoredExtractor(extractor.name, extractor.dim, False, cast(ExtractorRecord, record))


def as_extractor(stored: StoredExtractor) -> Extractor:
    if stored.imported:
        raise InputError(
            f"{stored.name} was imported from another tool, so slidelake cannot make more of its vectors. "
            "Import them, or make others under a new name, with `embed --as`."
        )
    return Extractor.model_validate(stored.record["extractor"])
