"""Decoding a TIFF page's tiles to RGB, at reduced scale where the codec can skip the finer detail."""

import struct
from collections.abc import Callable
from typing import NamedTuple

import cv2
import imagecodecs
import numpy as np
import simplejpeg
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TiffPage

from slidelake.slides import jpeg


class Decoder(NamedTuple):
    one: Callable[[bytes, int], np.ndarray]
    """From a stored tile, and its number in the page, to its pixels."""
    many: Callable[[list[bytes]], np.ndarray] | None = None
    """From several tiles to the same pixels, from top to bottom, in one call. It raises ValueError where it cannot."""


_APERIO_YCBCR = 33003
_JPEG2000 = (_APERIO_YCBCR, 33005, 34712)
_START, _JFIF = b"\xff\xd8", b"\xff\xe0"
_ADOBE = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"  # one more byte follows: 0 for RGB, 1 for YCbCr
_SHARPEN = np.array([-1, 34, -1]) / 32  # offsets the blur of resampling twice, here and for the encoder


def is_rgb(page: TiffPage) -> bool:
    compressed = page.compression in (COMPRESSION.JPEG, *_JPEG2000)
    colours = page.photometric == PHOTOMETRIC.RGB or (compressed and page.photometric == PHOTOMETRIC.YCBCR)
    return colours and page.dtype == np.uint8 and page.samplesperpixel == 3


def decoders(page: TiffPage, sample: bytes, *, trust_jfif: bool) -> dict[int, Decoder]:
    """A decoder for each factor by which this page's tiles, of which `sample` is one, can be reduced."""
    if page.is_tiled and page.planarconfig == PLANARCONFIG.CONTIG:
        factors = [factor for factor in (1, 2, 4, 8) if page.tilewidth % factor == page.tilelength % factor == 0]
        if page.compression == COMPRESSION.JPEG:
            ycbcr = page.photometric == PHOTOMETRIC.YCBCR or (trust_jfif and sample[2:4] == _JFIF)
            return {factor: _jpeg(page, sample, factor, ycbcr=ycbcr) for factor in factors}
        if page.compression in _JPEG2000:
            factors = factors[: 1 + _droppable_resolutions(sample)]
            return {factor: _jpeg2000(factor, ycbcr=page.compression == _APERIO_YCBCR) for factor in factors}
    return {1: Decoder(lambda data, index: np.asarray(page.decode(data, index, jpegtables=page.jpegtables)[0])[0])}


def _jpeg(page: TiffPage, sample: bytes, factor: int, *, ycbcr: bool) -> Decoder:
    # The TIFF tags know the colour space and the tile does not: an Adobe marker passes it to libjpeg.
    header = _START + _ADOBE + bytes([ycbcr]) + (page.jpegtables or b"")[2:-2]
    height, width = page.tilelength // factor, page.tilewidth // factor

    def decode(data: bytes, tiles: int) -> np.ndarray:
        # libjpeg would let a JFIF marker overrule the Adobe one.
        start = 4 + int.from_bytes(data[4:6]) if data[2:4] == _JFIF else 2
        return simplejpeg.decode_jpeg(header + data[start:], min_height=tiles * height, min_width=width, strict=True)

    def many(tiles: list[bytes]) -> np.ndarray:
        return decode(jpeg.join(tiles), len(tiles))

    return Decoder(lambda data, _: decode(data, 1), many if jpeg.can_join(sample, factor) else None)


def _jpeg2000(factor: int, *, ycbcr: bool) -> Decoder:
    # A coarse sample lies on the first of the pixels that it stands for: interpolate to their middle.
    offsets = np.arange(-2, 4) - (factor - 1) / (2 * factor)
    lanczos = np.sinc(offsets) * np.sinc(offsets / 3)
    taps = np.convolve(lanczos / lanczos.sum(), _SHARPEN)

    def decode(data: bytes, _: int) -> np.ndarray:
        if factor > 1:
            data = _drop_resolutions(data, factor.bit_length() - 1)
        tile = imagecodecs.jpeg2k_decode(data, numthreads=1)
        if ycbcr and not _subsampled(data):  # OpenJPEG takes subsampled colours for YCbCr, and converts them
            tile = cv2.cvtColor(tile[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
        if factor > 1:
            tile = cv2.sepFilter2D(tile, -1, taps, taps, anchor=(3, 3), borderType=cv2.BORDER_REPLICATE)
        return tile

    return Decoder(decode)


def _subsampled(codestream: bytes) -> bool:
    return codestream[46] > 1  # the second component's XRsiz


# No JPEG 2000 binding both reduces resolution and releases the GIL. But where the coarse resolutions come
# first in a codestream, its start is the codestream of a smaller image: only the header has to say so.
_SIZ, _COD, _QCD, _COM, _SOT = 0xFF51, 0xFF52, 0xFF5C, 0xFF64, 0xFF90


def _main_header(data: bytes) -> tuple[list[tuple[int, bytes]], int]:
    """The marker segments before the first tile-part (ITU-T T.800, annex A), and where that starts."""
    segments, position = [], 2
    while (marker := int.from_bytes(data[position : position + 2])) != _SOT and marker > 0xFF00:
        end = position + 2 + int.from_bytes(data[position + 2 : position + 4])
        segments.append((marker, data[position + 4 : end]))
        position = end
    return segments, position


def _droppable_resolutions(data: bytes) -> int:
    segments, body = _main_header(data)
    header = dict(segments)
    if header.keys() - {_COM} != {_SIZ, _COD, _QCD} or data[body + 12 : body + 14] != b"\xff\x93":
        return 0
    width, height, left, top, tile_width, tile_height = struct.unpack_from(">6I", header[_SIZ], 2)
    _, progression, layers, _, levels = struct.unpack_from(">BBHBB", header[_COD])
    one_tile = left == top == 0 and tile_width >= width and tile_height >= height
    coarse_first = progression in (1, 2) or (progression == 0 and layers == 1)
    return levels if one_tile and coarse_first else 0


def _drop_resolutions(data: bytes, count: int) -> bytes:
    if _droppable_resolutions(data) < count:
        raise ValueError("this tile is coded unlike the others")
    segments, body = _main_header(data)
    header = {marker: bytearray(content) for marker, content in segments}
    sizes = struct.unpack_from(">6I", header[_SIZ], 2)
    struct.pack_into(">6I", header[_SIZ], 2, *(-(-size >> count) for size in sizes))
    header[_COD][5] -= count
    del header[_COD][11 + header[_COD][5] :]  # precinct sizes, where there are any: one per resolution
    bytes_per_subband = (1, 0, 2)[header[_QCD][0] & 0x1F]
    del header[_QCD][len(header[_QCD]) - 3 * count * bytes_per_subband :]
    rewritten = (struct.pack(">HH", marker, len(content) + 2) + content for marker, content in header.items())
    return data[:2] + b"".join(rewritten) + data[body:]
