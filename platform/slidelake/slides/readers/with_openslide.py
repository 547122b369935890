"""The formats that OpenSlide opens. Philips' and Hamamatsu's tiles are then decoded by us, and the others' by it."""

import functools
from contextlib import ExitStack, suppress
from pathlib import Path

import openslide
from tifffile import TiffFile, TiffPage

from slidelake.slides import scale
from slidelake.slides.image import Image, Pyramid, UnusualLayoutError
from slidelake.slides.layer import Layer
from slidelake.slides.readers import ndpi
from slidelake.slides.readers.refusal import try_apart
from slidelake.slides.readers.tiff_pages import is_rgb, tiff_level
from slidelake.slides.regions import RegionLayer


def open_with_openslide(path: Path, vendor: str, resources: ExitStack, *, warily: bool) -> list[Image]:
    if warily:
        try_apart("OpenSlide", "openslide.OpenSlide(path)", path)
    reopen = functools.partial(openslide.OpenSlide, path)
    with reopen() as handle:
        properties = dict(handle.properties)
        width, height = handle.dimensions
        downsamples = handle.level_downsamples
    planes = [Pyramid([RegionLayer(reopen, level, downsample) for level, downsample in enumerate(downsamples)])]
    with suppress(UnusualLayoutError):
        if vendor == "philips":
            planes = [_philips_pyramid(resources.enter_context(TiffFile(path)), downsamples)]
        elif vendor == "hamamatsu" and path.suffix.lower() == ".ndpi":
            planes = ndpi.ndpi_planes(path, (width, height), resources)
    whole_slide = {"x": 0, "y": 0, "width": width, "height": height}
    left, top, across, down = (
        int(properties.get(f"openslide.bounds-{key}", default)) for key, default in whole_slide.items()
    )
    stated = scale.as_stated(*(float(properties.get(f"openslide.mpp-{axis}", 0)) for axis in "xy"))

    def icc_profile() -> bytes | None:
        with reopen() as handle:
            return handle.color_profile.tobytes() if handle.color_profile else None

    return [Image("image 1", (width, height), stated, planes, icc_profile, scanned=(left, top, across, down))]


def _philips_pyramid(tiff: TiffFile, downsamples: tuple[float, ...]) -> Pyramid:
    """Its levels are padded. OpenSlide has their downsamples from the pixel spacings."""
    pages = [page for page in tiff.pages if isinstance(page, TiffPage) and page.is_tiled]
    if len(pages) != len(downsamples) or not all(map(is_rgb, pages)):
        raise UnusualLayoutError
    levels = [tiff_level([page]) for page in pages]
    layers: list[Layer] = []
    for level, downsample in zip(levels, downsamples, strict=True):
        layers = level.layers(downsample) + layers
    return Pyramid(layers, [level.coding.correction for level in levels if level.coding.correction])
