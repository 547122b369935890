"""A slide: the scenes of a file's scan, each at its sharpest focal plane, in one system of coordinates."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from slidelake.errors import some
from slidelake.slides import choice, colour, mosaic, samples
from slidelake.slides.image import Image
from slidelake.slides.layer import Bounds, Layer, fine_enough
from slidelake.slides.names import PICTURE_SUFFIXES
from slidelake.slides.readers.opening import open_images
from slidelake.slides.readers.refusal import refusing
from slidelake.slides.scale import Stated


class Scene(NamedTuple):
    """One scanned region of a slide, and where it lies in the slide's coordinates."""

    name: str
    bounds: Bounds


@dataclass(frozen=True)
class Slide:
    """An open slide. Its sizes and bounds are in level-0 pixels."""

    width: int
    height: int
    bounds: Bounds  # The scanned area.
    stated_mpp: Stated
    layers: list[Layer]
    scenes: list[Scene]
    icc_profile: Callable[[], bytes | None]
    notes: list[str]  # What was chosen, left out or corrected. A file with one plain image has none.
    is_plain: bool  # Whether its pixels are just the first plane of the file's first image, read as they are tagged.

    def layers_for(self, downsample: float) -> list[Layer]:
        """List the layers that are fine enough for `downsample`, cheapest first."""
        return fine_enough(self.layers, downsample)

    def in_srgb(self) -> Self:
        """Return the slide with the file's ICC profile applied. A file that has none is taken to be sRGB."""
        if not (profile := self.icc_profile()):
            return self
        transform = colour.to_srgb(profile)
        return replace(self, layers=[colour.SrgbLayer(layer, transform) for layer in self.layers])


@contextmanager
def open_slide(path: Path, *, verify: bool = False) -> Iterator[Slide]:
    """Open a slide. Give `verify` for a new file: that takes longer, and refuses what would crash or mislead us."""
    with ExitStack() as resources:
        with refusing():
            slide = _assemble(open_images(path, resources, verify=verify))
            if verify and path.suffix.lower() not in PICTURE_SUFFIXES:  # a picture would have to be read whole
                largest = max(slide.scenes, key=lambda scene: scene.bounds[2] * scene.bounds[3])
                samples.require_white_glass(slide.layers, largest.bounds)
        yield slide


def _assemble(images: Sequence[Image]) -> Slide:
    chosen = choice.choose_scenes(images)
    focus = [samples.sharpest([plane.layers for plane in image.planes], image.bounds) for image in chosen]
    planes = [image.planes[number] for image, number in zip(chosen, focus, strict=True)]
    first = chosen[0]
    if len(chosen) == 1:
        places = [first.bounds]
        layers = planes[0].layers
        width, height = first.size
    else:
        places = mosaic.arrange([image.size for image in chosen])
        layers = mosaic.mosaic_layers([(place, plane.layers) for place, plane in zip(places, planes, strict=True)])
        width = max(left + across for left, _, across, _ in places)
        height = max(top + down for _, top, _, down in places)
    scenes = [Scene(image.name, place) for image, place in zip(chosen, places, strict=True)]
    corrections = [correction for plane in planes for correction in plane.corrections]
    notes = [*_describe(images, chosen, scenes, focus), *corrections, *(note for one in chosen for note in one.notes)]
    return Slide(
        width=width,
        height=height,
        bounds=first.bounds if len(chosen) == 1 else (0, 0, width, height),
        stated_mpp=first.stated_mpp,
        layers=layers,
        scenes=scenes,
        icc_profile=first.icc_profile,
        notes=list(dict.fromkeys(notes)),
        is_plain=chosen == [images[0]] and focus == [0] and not corrections,
    )


def _describe(images: Sequence[Image], chosen: list[Image], scenes: list[Scene], focus: list[int]) -> Iterator[str]:
    for image, scene, plane in zip(chosen, scenes, focus, strict=True):
        facts = [f"{scene.name!r}"] if len(images) > 1 else []
        if len(scenes) > 1:
            facts = [f"{scene.name!r} at x {scene.bounds[0]}, y {scene.bounds[1]}"]
        if len(image.planes) > 1:
            facts.append(f"focal plane {plane + 1} of {len(image.planes)}, the sharpest")
        if facts:
            yield "read " + ", ".join(facts)
    if others := [image for image in images if image not in chosen]:
        yield f"left out {some(map(_with_scale, others), 20)}"


def _with_scale(image: Image) -> str:
    return f"{image.name!r} ({image.stated_mpp[0]:.3g} µm/px)" if image.stated_mpp else f"{image.name!r}"
