"""Opening a slide in any supported format."""

import functools
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import openslide
import tifffile
from PIL import Image

from slidelake.errors import SlideError
from slidelake.slides import codecs, files
from slidelake.slides.layer import Layer
from slidelake.slides.regions import RegionLayer
from slidelake.slides.tiles import tile_layers

# Other vendors' TIFF tiles overlap or are offset, which only OpenSlide knows how to undo.
_PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff")
_MICRONS_PER_UNIT = {"nm": 1e-3, "µm": 1.0, "um": 1.0, "mm": 1e3, "cm": 1e4}
# A 40× scan is rarely exactly twice 20×: accept a layer this much coarser than what is asked for.
_LAYER_TOLERANCE = 1.06
_TIFF_SUFFIXES = {".tif", ".tiff"}
_PRINT_SERIES = """
import openslide, sys
for path in filter(openslide.OpenSlide.detect_format, sys.argv[1:]):
    print(openslide.OpenSlide(path).properties.get("dicom.SeriesInstanceUID"))
"""


@dataclass(frozen=True)
class Slide:
    width: int
    height: int
    bounds: tuple[int, int, int, int]
    """The scanned area: left, top, width and height in level-0 pixels."""
    stated_mpp: tuple[float, float] | None
    layers: list[Layer]

    def layers_for(self, downsample: float) -> list[Layer]:
        """The layers fine enough for `downsample`, cheapest first."""
        limit = max(1.0, downsample * _LAYER_TOLERANCE)
        usable = [layer for layer in self.layers if layer.downsample <= limit]
        # `layers` runs from the coarsest stored level, so a stored level wins over a reduced finer one.
        return sorted(usable, key=lambda layer: -round(layer.downsample, 1))


@contextmanager
def open_slide(path: Path, *, warily: bool = False) -> Iterator[Slide]:
    """`warily` is for a file never seen before: it takes longer, and refuses what would crash or mislead us."""
    with ExitStack() as resources:
        with _refusing():
            slide = _open(path, resources, warily=warily)
        yield slide


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except SlideError:
        raise
    except Image.DecompressionBombError:
        raise SlideError("the picture is too large to read whole. Convert it to a tiled TIFF") from None
    except Exception as error:  # parsers of damaged files raise errors of every kind
        raise SlideError(f"it cannot be opened as a slide ({error}). Copy or export it again") from None


def _vet(members: list[Path]) -> None:
    """Open files in a process of their own, since incomplete metadata can crash OpenSlide."""
    trial = subprocess.run([sys.executable, "-P", "-c", _PRINT_SERIES, *members], capture_output=True, check=False)
    if trial.returncode < 0:
        raise SlideError("opening it crashes OpenSlide. Copy or export it again")
    if len(series := set(trial.stdout.split())) > 1:
        raise SlideError(f"it holds the DICOM files of {len(series)} slides. Give each a folder of its own")


def _open(path: Path, resources: ExitStack, *, warily: bool) -> Slide:
    members = files.members(path) if path.is_dir() else [path]
    path = max(members, key=lambda file: file.stat().st_size)
    vendor = openslide.OpenSlide.detect_format(path)
    if warily and vendor not in (None, *_PLAIN_TIFF_VENDORS):
        _vet(members)
    if vendor in (None, "generic-tiff") and path.suffix.lower() in _TIFF_SUFFIXES:
        tiff = resources.enter_context(tifffile.TiffFile(path))
        if tiff.is_ome:  # OpenSlide misses its pyramid and its scale
            return _open_ome(tiff)
    if vendor:
        return _open_with_openslide(path, vendor, resources)
    if path.suffix.lower() == ".mrxs":
        raise SlideError(f"its pixels lie in a folder, {path.stem}, which is not beside it. Copy that too")
    if path.suffix.lower() not in files.PICTURE_SUFFIXES | _TIFF_SUFFIXES:
        raise ValueError("it is cut short, or in no format that OpenSlide reads")
    return _open_picture(path, resources)


def _open_with_openslide(path: Path, vendor: str, resources: ExitStack) -> Slide:
    reopen = functools.partial(openslide.OpenSlide, path)
    with reopen() as handle:
        properties, (width, height) = dict(handle.properties), handle.dimensions
        levels = list(enumerate(zip(handle.level_dimensions, handle.level_downsamples, strict=True)))
    pages: dict[tuple[int, int], tifffile.TiffPage] = {}
    if vendor in _PLAIN_TIFF_VENDORS:
        for page in resources.enter_context(tifffile.TiffFile(path)).pages:
            # OpenSlide rebuilds an Aperio level's missing tiles from the level below.
            whole = vendor != "aperio" or all(page.databytecounts)
            if isinstance(page, tifffile.TiffPage) and page.is_tiled and codecs.is_rgb(page) and whole:
                pages.setdefault((page.imagewidth, page.imagelength), page)
    layers: list[Layer] = []
    for level, (size, downsample) in reversed(levels):
        if size in pages:
            layers += tile_layers(pages[size], downsample, trust_jfif=False)
        else:
            layers.append(RegionLayer(reopen, level, downsample))
    whole_slide = {"x": 0, "y": 0, "width": width, "height": height}
    left, top, across, down = (
        int(properties.get(f"openslide.bounds-{key}", default)) for key, default in whole_slide.items()
    )
    mpp_x, mpp_y = (properties.get(f"openslide.mpp-{axis}") for axis in "xy")
    mpp = (float(mpp_x), float(mpp_y or mpp_x)) if mpp_x else None
    return Slide(width, height, (left, top, across, down), mpp, layers)


def _open_ome(tiff: tifffile.TiffFile) -> Slide:
    pages = [level.keyframe for level in tiff.series[0].levels]
    if not all(map(codecs.is_rgb, pages)):
        raise SlideError("it is not an 8-bit RGB image. Export the brightfield image as RGB")
    width, height = pages[0].imagewidth, pages[0].imagelength
    layers: list[Layer] = []
    for page in reversed(pages):
        layers += tile_layers(page, width / page.imagewidth, trust_jfif=True)
    pixels = ElementTree.fromstring(tiff.ome_metadata or "").find(".//{*}Pixels")
    stated = {} if pixels is None else pixels.attrib
    mpp_x, mpp_y = (
        float(stated.get(f"PhysicalSize{axis}", 0))
        * _MICRONS_PER_UNIT.get(stated.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        for axis in "XY"
    )
    return Slide(width, height, (0, 0, width, height), (mpp_x, mpp_y or mpp_x) if mpp_x else None, layers)


def _open_picture(path: Path, resources: ExitStack) -> Slide:
    picture, lock = resources.enter_context(Image.open(path)), threading.Lock()
    if picture.mode not in ("RGB", "RGBA", "P"):
        raise SlideError("it is not an 8-bit RGB image. Export the brightfield image as RGB")

    def loaded() -> openslide.ImageSlide:
        with lock, _refusing():
            picture.load()
        return openslide.ImageSlide(picture)

    return Slide(*picture.size, (0, 0, *picture.size), None, [RegionLayer(loaded, 0, 1.0)])
