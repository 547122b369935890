"""What OpenSlide opens, plain pictures included. We decode Philips' and Hamamatsu's tiles, and it does the rest."""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import openslide
import PIL.Image
from tifffile import TiffFile, TiffPage
from typing_extensions import override

from slidelake.slides import scale
from slidelake.slides.image import Image, Pyramid, UnusualLayoutError, not_brightfield
from slidelake.slides.layer import UNREADABLE, Cutter, Layer
from slidelake.slides.readers import ndpi
from slidelake.slides.readers.refusal import refusing, try_in_subprocess
from slidelake.slides.readers.tiff_pages import is_rgb, tiff_level


def open_with_openslide(path: Path, vendor: str, resources: ExitStack, *, verify: bool) -> list[Image]:
    """Return the one image that OpenSlide finds in a file. `vendor` is OpenSlide's name for the format."""
    if verify:
        try_in_subprocess("OpenSlide", "openslide.OpenSlide(path)", path)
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
    """Read a Philips TIFF's padded levels, at the downsamples that OpenSlide has from their pixel spacings."""
    pages = [page for page in tiff.pages if isinstance(page, TiffPage) and page.is_tiled]
    if len(pages) != len(downsamples) or not all(map(is_rgb, pages)):
        raise UnusualLayoutError
    levels = [tiff_level([page]) for page in pages]
    layers: list[Layer] = []
    for level, downsample in zip(levels, downsamples, strict=True):
        layers = level.layers(downsample) + layers
    return Pyramid(layers, [level.coding.correction for level in levels if level.coding.correction])


class RegionLayer(Layer):
    """A layer whose squares are read one at a time through OpenSlide: the general, slower path."""

    def __init__(self, reopen: Callable[[], openslide.AbstractSlide], level: int, downsample: float) -> None:
        self.downsample = downsample
        self.reduced = False
        self._reopen = reopen
        self._level = level

    @override
    def cutter(self, corners: np.ndarray, side: int) -> Cutter:
        # One bad tile spoils a handle for good, so each thread has its own and replaces it.
        local = threading.local()

        def cut(run: slice) -> tuple[np.ndarray, np.ndarray]:
            wanted = corners[run].tolist()
            squares = np.empty((len(wanted), side, side, 3), np.uint8)
            intact = np.ones(len(wanted), bool)
            for number, corner in enumerate(wanted):
                if not hasattr(local, "handle"):
                    local.handle = self._reopen()
                try:
                    squares[number] = _on_white(local.handle.read_region(corner, self._level, (side, side)))
                except openslide.OpenSlideError:
                    squares[number] = UNREADABLE
                    intact[number] = False
                    del local.handle
            return squares, intact

        return cut


def _on_white(region: PIL.Image.Image) -> np.ndarray:
    """Lay a region over white. Unscanned areas are transparent, and would turn black without their alpha."""
    canvas = PIL.Image.new("RGB", region.size, "white")
    canvas.paste(region, mask=region)
    return np.asarray(canvas)


def open_picture(path: Path, resources: ExitStack, tagged: scale.Stated) -> list[Image]:
    """Open a PNG, JPEG or the like, to be read whole when first needed. `tagged` is a TIFF's own scale."""
    picture = resources.enter_context(PIL.Image.open(path))
    lock = threading.Lock()
    if picture.mode not in ("RGB", "RGBA", "P"):
        raise not_brightfield()

    def loaded() -> openslide.ImageSlide:
        with lock, refusing():
            picture.load()
        return openslide.ImageSlide(picture)

    plane = Pyramid([RegionLayer(loaded, 0, 1.0)])
    stated = scale.stated_or(None, tagged)
    return [Image("image 1", picture.size, stated, [plane], lambda: picture.info.get("icc_profile"))]
