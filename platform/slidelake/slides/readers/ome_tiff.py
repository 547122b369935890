"""OME-TIFF: any number of images, each with channels, focal planes and times."""

import functools
import math
from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from tifffile import TiffFile, TiffFrame, TiffPage, TiffPageSeries

from slidelake.errors import SlideError
from slidelake.slides import choice, scale
from slidelake.slides.colour import Channel, rgb_order
from slidelake.slides.image import Image
from slidelake.slides.pyramid import build_pyramid
from slidelake.slides.readers.tiff_pages import icc_profile, is_rgb, size_of, tagged_mpp, tiff_level


def open_ome_tiff(tiff: TiffFile) -> list[Image]:
    """List the images whose pixels are all in this file."""
    described = ElementTree.fromstring(tiff.ome_metadata or "").findall("{*}Image")
    # Writers copy the scan's resolution tags to its label, so they serve only where no image has an OME scale.
    use_tags = not any(scale.is_believable(_stated_mpp(_pixels(element))) for element in described)
    images = []
    for number, series in enumerate(tiff.series, 1):
        element = _take_description(described, series)
        # The files of a set all describe each other's images. Each is a slide of its own.
        in_this_file = [page is not None and page.parent is tiff for page in series.pages]
        if all(in_this_file):
            images.append(_image(series, element, element.get("Name") or f"image {number}", use_tags=use_tags))
        elif any(in_this_file):
            raise SlideError("some of its channels or focal planes are not in this file. Export it as a single file")
    return choice.join_alike(images, planes=False)


def _take_description(described: list[Element], series: TiffPageSeries) -> Element:
    """Find a series' description, and remove it from the list. tifffile skips images that have no pixels."""
    for number, element in enumerate(described):
        pixels = _pixels(element)
        size = (int(pixels.get("SizeX", 0)), int(pixels.get("SizeY", 0)))
        named_alike = series.kind != "ome" or element.get("Name", "") == series.name
        if named_alike and size == size_of(series.keyframe):
            return described.pop(number)
    return Element("Image")


def _pixels(image: Element) -> Element:
    return next(image.iterfind("{*}Pixels"), Element("Pixels"))


def _stated_mpp(pixels: Element) -> scale.Stated:
    across, down = (
        scale.in_microns(float(pixels.get(f"PhysicalSize{axis}", 0)), pixels.get(f"PhysicalSize{axis}Unit", "µm"))
        for axis in "XY"
    )
    return scale.as_stated(across, down)


def _image(series: TiffPageSeries, element: Element, name: str, *, use_tags: bool) -> Image:
    base = series.keyframe
    pixels = _pixels(element)
    stated = scale.stated_or(_stated_mpp(pixels), tagged_mpp(base) if use_tags else None)
    if not (channels := _colour_channels(series, pixels)):
        return Image(name, size_of(base), stated, [])
    planes = [
        build_pyramid([tiff_level([_page(level, z, channel) for channel in channels]) for level in series.levels])
        for z in range(_length(series, "Z"))
    ]
    notes = [f"the first of {times} times"] if (times := _length(series, "T")) > 1 else []
    return Image(name, size_of(base), stated, planes, functools.partial(icc_profile, base), notes=notes)


def _colour_channels(series: TiffPageSeries, pixels: Element) -> Sequence[int] | None:
    """Return the one RGB channel, or the three that are red, green and blue."""
    base = series.keyframe
    if is_rgb(base):
        return [0]
    if base.bitspersample != 8 or base.dtype != np.uint8 or base.samplesperpixel != 1 or _length(series, "C") != 3:
        return None
    return rgb_order([_channel(element) for element in pixels.iterfind("{*}Channel")])


def _channel(element: Element) -> Channel:
    rgba = element.get("Color")
    fluorescent = "fluorescence" in element.get("IlluminationType", "").lower() or bool(element.get("Fluor"))
    return Channel(element.get("Name", ""), f"{int(rgba) >> 8 & 0xFFFFFF:06X}" if rgba else "", fluorescent)


def _length(series: TiffPageSeries, axis: str) -> int:
    return dict(zip(series.axes, series.shape, strict=True)).get(axis, 1)


def _page(series: TiffPageSeries, z: int, channel: int) -> TiffPage | TiffFrame:
    """Find the page of a focal plane and channel. Pages run over the axes that a page does not have itself."""
    outer = [number for number, axis in enumerate(series.axes) if axis not in "YXS"]
    shape = [series.shape[number] for number in outer]
    place = [{"Z": z, "C": channel}.get(series.axes[number], 0) for number in outer]
    page = series.pages[int(np.ravel_multi_index(place, shape)) if math.prod(shape) == len(series.pages) > 1 else 0]
    if page is None:
        raise ValueError("a level lacks some of its planes")
    return page
