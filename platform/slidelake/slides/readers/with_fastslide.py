"""VSI, iSyntax, and the CZI and BIF files that OpenSlide cannot read, through the optional FastSlide."""

import functools
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from slidelake.errors import SlideError
from slidelake.slides import colour, scale
from slidelake.slides.image import Image, Pyramid
from slidelake.slides.layer import Layer
from slidelake.slides.readers.refusal import first_line, import_extra, try_in_subprocess
from slidelake.slides.strips import BlockReader
from slidelake.slides.tiles import TileLayer

_BLOCK = (1024, 1024)
_CACHE_BYTES = 128 << 20  # a stored tile can lie under several blocks


def open_with_fastslide(path: Path, resources: ExitStack, reason: str, *, verify: bool) -> list[Image]:
    """List a file's images through FastSlide. `reason` tells the user why no other reader will do."""
    fastslide = import_extra("fastslide", reason)
    if verify:
        try_in_subprocess("FastSlide", "fastslide.FastSlide.from_file_path(path)", path)
    try:
        slide = resources.enter_context(fastslide.FastSlide.from_file_path(str(path), cache=_CACHE_BYTES))
    except (RuntimeError, ValueError) as error:
        cause = first_line(error).removeprefix(f"Failed to open slide '{path}': ")
        raise SlideError(
            f"{reason}, and FastSlide cannot open it ({cause}). If it was copied whole, export it as OME-TIFF or SVS "
            "with the scanner's software"
        ) from None
    return [_image(view, slide) for view in slide.images]


def _image(view: Any, slide: Any) -> Image:
    pixel = view.read_region((0, 0), view.level_count - 1, (1, 1))
    in_colour = pixel.dtype == "uint8" and pixel.format.name in ("RGB", "RGBA")
    planes = [_pyramid(view, z) for z in range(view.z_count)] if in_colour else []
    notes = [f"the first of {view.t_count} times"] if view.t_count > 1 else []
    return Image(view.name, view.dimensions, scale.as_stated(*view.mpp), planes, lambda: slide.icc_profile, notes=notes)


def _pyramid(view: Any, z: int) -> Pyramid:
    layers: list[Layer] = [
        TileLayer(BlockReader(functools.partial(_read, view, level, z), size, _BLOCK), downsample)
        for level, (size, downsample) in enumerate(zip(view.level_dimensions, view.level_downsamples, strict=True))
    ]
    return Pyramid(layers)


def _read(view: Any, level: int, z: int, left: int, top: int, width: int, height: int) -> np.ndarray:
    pixels = view.read_region((left, top), level, (width, height), z=z).to_interleaved().numpy()
    return colour.on_white(pixels, premultiplied=False) if pixels.shape[2] == 4 else pixels
