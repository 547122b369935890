"""Decoding a page's tiles to RGB, at reduced scale where the codec can skip the finer detail.

Tags can misstate the colour space, and a wrong guess decodes without an error. So the stream is believed first, and
the tags next. Where a file contradicts itself, the pixels of a few tiles decide.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import cv2
import imagecodecs
import numpy as np
import simplejpeg

from slidelake.slides import colour, jpeg, jpeg2000
from slidelake.slides.page import Page


class Decoder(NamedTuple):
    """The functions that decode a page's tiles at one scale."""

    one: Callable[[list[bytes], int], np.ndarray]
    """From the parts of a stored tile, and its number in the page, to its pixels."""
    many: Callable[[list[bytes]], np.ndarray] | None = None
    """From several tiles to the same pixels, from top to bottom, in one call. It raises ValueError where it cannot."""


class Coding(NamedTuple):
    """How a page's tiles are decoded, at each scale that its codec offers."""

    decoders: dict[int, Decoder]  # By the factor by which each reduces a tile.
    correction: str | None = None  # How the tags were overruled, if they were.


_START = b"\xff\xd8"
_ADOBE = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"  # one more byte follows: 0 for RGB, 1 for YCbCr
_SHARPEN = np.array([-1, 34, -1]) / 32  # offsets the blur of resampling twice, here and for the encoder
_DECIDING_TILES = 5


def reductions(page: Page) -> list[int]:
    """List the factors, up to 8, by which the page's tiles can be reduced to whole pixels."""
    return [factor for factor in (1, 2, 4, 8) if page.tile[0] % factor == page.tile[1] % factor == 0]


def jpeg_coding(page: Page, *, tagged_ycbcr: bool, tables: bytes | None = None) -> Coding:
    """Choose how to decode JPEG tiles. `tables` are the coding tables that a TIFF keeps apart from its tiles."""
    header = page.header()
    ycbcr = jpeg.is_ycbcr(header)
    if ycbcr is None:
        contradicted = jpeg.has_jfif(header) and not tagged_ycbcr
        ycbcr = _looks_ycbcr(page, _jpeg(page, tables, header, 1, ycbcr=False)) if contradicted else tagged_ycbcr
    decoders = {factor: _jpeg(page, tables, header, factor, ycbcr=ycbcr) for factor in reductions(page)}
    return Coding(decoders, _correction(ycbcr, tagged_ycbcr))


def jpeg2000_coding(page: Page, *, tagged_ycbcr: bool, doubtful: bool) -> Coding:
    """Choose how to decode JPEG 2000 tiles. `doubtful` is for tags that writers use both for YCbCr and for RGB."""
    header = page.header()
    if jpeg2000.is_jp2(header):  # it names its own colour space, so there is nothing to overrule
        return Coding({1: _jpeg2000(1, convert=False)})
    if jpeg2000.decodes_to_rgb(header):
        convert = False
        ycbcr = tagged_ycbcr and jpeg2000.is_subsampled(header)
    else:
        convert = ycbcr = _looks_ycbcr(page, _jpeg2000(1, convert=False)) if doubtful else tagged_ycbcr
    factors = reductions(page)[: 1 + jpeg2000.droppable_resolutions(header)]
    return Coding({factor: _jpeg2000(factor, convert=convert) for factor in factors}, _correction(ycbcr, tagged_ycbcr))


def _correction(ycbcr: bool, tagged_ycbcr: bool) -> str | None:
    return None if ycbcr == tagged_ycbcr else f"tiles read as {'YCbCr' if ycbcr else 'RGB'}, despite their tags"


def _looks_ycbcr(page: Page, unconverted: Decoder) -> bool:
    tiles = []
    for index in page.varied_tiles(_DECIDING_TILES):
        with suppress(ValueError, RuntimeError):  # a damaged tile has no say
            tiles.append(unconverted.one(page.read([index]), index)[::4, ::4].reshape(-1, 3))
    return bool(tiles) and colour.looks_ycbcr(np.concatenate(tiles))


def _jpeg(page: Page, tables: bytes | None, sample: bytes, factor: int, *, ycbcr: bool) -> Decoder:
    # An Adobe marker passes the colour space to libjpeg.
    header = _START + _ADOBE + bytes([ycbcr]) + (tables or b"")[2:-2]
    width = page.tile[0] // factor
    height = page.tile[1] // factor

    def decode(data: bytes, tiles: int) -> np.ndarray:
        # libjpeg would let a JFIF marker overrule the Adobe one.
        start = 4 + int.from_bytes(data[4:6]) if jpeg.has_jfif(data) else 2
        return simplejpeg.decode_jpeg(header + data[start:], min_height=tiles * height, min_width=width, strict=True)

    def many(tiles: list[bytes]) -> np.ndarray:
        return decode(jpeg.join(tiles), len(tiles))

    return Decoder(lambda parts, _: decode(parts[0], 1), many if jpeg.can_join(sample, factor) else None)


def _jpeg2000(factor: int, *, convert: bool) -> Decoder:
    # A coarse sample lies on the first of the pixels that it stands for: interpolate to their middle.
    offsets = np.arange(-2, 4) - (factor - 1) / (2 * factor)
    lanczos = np.sinc(offsets) * np.sinc(offsets / 3)
    taps = np.convolve(lanczos / lanczos.sum(), _SHARPEN)

    def decode(parts: list[bytes], _: int) -> np.ndarray:
        data = jpeg2000.drop_resolutions(parts[0], factor.bit_length() - 1) if factor > 1 else parts[0]
        tile = imagecodecs.jpeg2k_decode(data, numthreads=1)
        if convert:
            tile = colour.from_ycbcr(tile)
        if factor > 1:
            tile = cv2.sepFilter2D(tile, -1, taps, taps, anchor=(3, 3), borderType=cv2.BORDER_REPLICATE)
        return tile

    return Decoder(decode)
