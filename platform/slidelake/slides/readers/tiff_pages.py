"""A TIFF's pages as levels of a pyramid, and what their tags say."""

import math
import re
import struct
from collections.abc import Sequence

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, RESUNIT, TIFF, TiffFile, TiffFrame, TiffPage

from slidelake.errors import SlideError
from slidelake.slides import codecs, colour, jpeg, scale
from slidelake.slides.layer import Size
from slidelake.slides.page import Page, bytes_of
from slidelake.slides.pyramid import Level
from slidelake.slides.readers.refusal import too_large

_APERIO_YCBCR = 33003
_JPEG2000 = (_APERIO_YCBCR, 33004, 33005, 34712)
_MICRONS_PER_UNIT: dict[int, float] = {RESUNIT.INCH: 25_400, RESUNIT.CENTIMETER: 1e4, RESUNIT.MILLIMETER: 1e3}
_IMAGEJ_UNIT = re.compile(r"^ImageJ=.*^unit=(\S+)", re.MULTILINE | re.DOTALL)
_DESCRIPTION_TAG = 270
_ICC_PROFILE_TAG = 34675


def require_whole(tiff: TiffFile) -> None:
    """Refuse a TIFF that is cut short. tifffile would skip what is missing, which may be a scene or a description."""
    layout = tiff.tiff
    read = bytes_of(tiff.filehandle.fileno())
    (next_page,) = struct.unpack(layout.offsetformat, read(layout.offsetsize, tiff.pages.next_page_offset or 0))
    first = tiff.pages.first
    (count,) = struct.unpack(layout.tagnoformat, read(layout.tagnosize, first.offset))
    ends = [next_page]
    for number in range(count):
        entry = read(layout.tagsize, first.offset + layout.tagnosize + number * layout.tagsize)
        code, _, length, value = struct.unpack(layout.tagheaderformat, entry)
        if code == _DESCRIPTION_TAG and length > layout.offsetsize:
            ends.append(struct.unpack(layout.offsetformat, value)[0] + length)
    if max(ends) > tiff.filehandle.size:
        raise ValueError("it is cut short")


def size_of(page: TiffPage) -> Size:
    """Return a page's width and height."""
    return page.imagewidth, page.imagelength


def is_rgb(page: TiffPage) -> bool:
    """Say whether a page decodes to 8-bit RGB, with or without an alpha channel."""
    compressed = page.compression in (COMPRESSION.JPEG, *_JPEG2000)
    colours = page.photometric == PHOTOMETRIC.RGB or (compressed and page.photometric == PHOTOMETRIC.YCBCR)
    return colours and page.bitspersample == 8 and page.dtype == np.uint8 and page.samplesperpixel in (3, 4)


def is_aperio(page: TiffPage) -> bool:
    """Say whether a page's file is Aperio's, by OpenSlide's rule, which is wider than tifffile's."""
    return page.parent.pages.first.description.startswith("Aperio")


def icc_profile(page: TiffPage) -> bytes | None:
    """Return a page's ICC profile, if it has one."""
    return page.tags.valueof(_ICC_PROFILE_TAG)


def tagged_mpp(page: TiffPage) -> scale.Stated:
    """Return the µm/px in a page's resolution tags."""
    unit = _MICRONS_PER_UNIT.get(page.resolutionunit, 0)
    if imagej := _IMAGEJ_UNIT.match(page.description):  # ImageJ names its unit in the description
        unit = scale.in_microns(1, imagej[1].replace("\\u00B5", "µ"))
    tags = [page.tags.valueof(name, (0, 0)) for name in ("XResolution", "YResolution")]
    return scale.as_stated(*(unit * length / pixels if pixels else None for pixels, length in tags))


def tiff_level(channels: Sequence[TiffPage | TiffFrame], *, depth: int = 0) -> Level:
    """Make a level from one RGB page, or from a page for each colour. `depth` is a plane within the page."""
    layout = channels[0].keyframe
    assert layout
    page = _storage(channels, layout, depth)
    interleaved = layout.samplesperpixel == 3 and layout.planarconfig == PLANARCONFIG.CONTIG
    ycbcr = layout.photometric == PHOTOMETRIC.YCBCR
    if interleaved and layout.compression == COMPRESSION.JPEG:
        # Bio-Formats writes plain JPEGs, and tags them RGB.
        ycbcr |= layout.parent.is_ome and jpeg.has_jfif(page.header())
        coding = codecs.jpeg_coding(page, tagged_ycbcr=ycbcr, tables=channels[0].jpegtables)
    elif interleaved and layout.compression in _JPEG2000:
        # To Aperio this number means YCbCr. Bio-Formats gives it to any JPEG 2000.
        doubtful = layout.compression == _APERIO_YCBCR and not is_aperio(layout)
        ycbcr |= layout.compression == _APERIO_YCBCR
        coding = codecs.jpeg2000_coding(page, tagged_ycbcr=ycbcr, doubtful=doubtful)
    else:
        coding = codecs.Coding({1: _any_codec(channels, layout)})
    # Only tiles are reduced, as the last strip of a striped page may be short.
    return Level(page, coding if layout.is_tiled else coding._replace(decoders={1: coding.decoders[1]}))


def _storage(channels: Sequence[TiffPage | TiffFrame], layout: TiffPage, depth: int) -> Page:
    width, height = size_of(layout)
    tile = (layout.tilewidth, layout.tilelength) if layout.is_tiled else (width, min(height, layout.rowsperstrip))
    if tile[0] * tile[1] > 2 * (Image.MAX_IMAGE_PIXELS or math.inf):
        raise too_large()
    samples = layout.samplesperpixel if layout.planarconfig == PLANARCONFIG.SEPARATE else 1
    shape = (samples, layout.imagedepth, -(-width // tile[0]) * -(-height // tile[1]))

    def table(values: Sequence[int]) -> np.ndarray:
        return np.array(values[: math.prod(shape)], np.int64).reshape(shape)[:, depth]

    offsets = np.concatenate([table(channel.dataoffsets) for channel in channels])
    lengths = np.concatenate([table(channel.databytecounts) for channel in channels])
    return Page((width, height), tile, offsets, lengths, bytes_of(layout.parent.filehandle.fileno()))


def _any_codec(channels: Sequence[TiffPage | TiffFrame], layout: TiffPage) -> codecs.Decoder:
    if layout.compression not in TIFF.DECOMPRESSORS:
        name = getattr(layout.compression, "name", layout.compression)
        raise SlideError(f"its TIFF compression, {name}, cannot be decoded. Export it with JPEG or LZW compression")
    decode_part = layout.decode
    alpha = layout.extrasamples[0] if layout.extrasamples else EXTRASAMPLE.UNSPECIFIED

    def decode(parts: list[bytes], index: int) -> np.ndarray:
        tables = (channels[number % len(channels)].jpegtables for number in range(len(parts)))
        decoded = [decode_part(part, index, jpegtables=table)[0] for part, table in zip(parts, tables, strict=True)]
        planes = [np.asarray(plane)[0] for plane in decoded]
        tile = planes[0] if len(planes) == 1 else np.dstack(planes)
        if tile.shape[2] == 3:
            return tile
        if alpha == EXTRASAMPLE.UNSPECIFIED:  # padding, or alpha that is not declared: empty pixels are unscanned
            return np.where(tile.any(axis=2, keepdims=True), tile[..., :3], 255)
        return colour.on_white(tile, premultiplied=alpha == EXTRASAMPLE.ASSOCALPHA)

    return codecs.Decoder(decode)
