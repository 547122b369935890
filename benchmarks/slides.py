"""Synthetic slides of any size, tile size and codec, made by repeating a picture."""

import functools
import itertools
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import openslide
import tifffile


def _jpeg2000(tile, *, ycbcr):
    tile = cv2.cvtColor(tile, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]].copy() if ycbcr else tile
    return imagecodecs.jpeg2k_encode(tile, 45, codecformat="j2k", reversible=False, mct=not ycbcr)


# How a tile is encoded, and what the TIFF says of it.
CODECS = {
    "jpeg-ycbcr": (
        functools.partial(imagecodecs.jpeg8_encode, level=80, subsampling="420"),
        {"compression": "jpeg"},
    ),
    "jpeg-rgb": (
        functools.partial(imagecodecs.jpeg8_encode, level=70, colorspace="rgb", outcolorspace="rgb"),
        {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}},
    ),
    "jpeg2000-ycbcr": (functools.partial(_jpeg2000, ycbcr=True), {"compression": 33003}),
    "jpeg2000-rgb": (functools.partial(_jpeg2000, ycbcr=False), {"compression": 33005}),
    "deflate": (imagecodecs.zlib_encode, {"compression": "zlib"}),
}


def real_texture(data, *, tile):
    """Dense tissue of the CMU slide, enlarged to 40× and mirrored, so that it repeats without seams."""
    with openslide.OpenSlide(Path(data) / "slides" / "CMU-1-Small-Region.svs") as slide:
        part = np.asarray(slide.read_region((900, 1000), 0, (2 * tile, 2 * tile)).convert("RGB"))
    part = cv2.resize(part, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
    return np.pad(part, [(0, 4 * tile), (0, 4 * tile), (0, 0)], mode="symmetric")


def write_slide(path, picture, *, size=None, mpp=0.25, tile=240, codec="jpeg-ycbcr", levels=(1, 4, 16), small=True):
    """An Aperio pyramid of `size`, (width, height).

    If `small`, repeated tiles are stored once, so any size takes a few MB. Otherwise it is laid out as a scanner's.
    """
    width, height = size or picture.shape[1::-1]
    encode, tags = CODECS[codec]
    description = f"Aperio synthetic {path.stem}" + (f"|MPP = {mpp}" if mpp else "")
    firsts = []
    with tifffile.TiffWriter(path) as tiff:
        for level in levels:
            reduced = cv2.resize(picture, None, fx=1 / level, fy=1 / level, interpolation=cv2.INTER_AREA)
            shape = (height // level, width // level, 3)
            starts = [[start % reduced.shape[axis] for start in range(0, shape[axis], tile)] for axis in (0, 1)]
            seen = {}
            firsts.append([seen.setdefault(start, at) for at, start in enumerate(itertools.product(*starts))])
            wrapped = np.pad(reduced, [(0, tile), (0, tile), (0, 0)], mode="wrap")
            tiles = [b"\0"] * len(firsts[-1])
            for (y, x), at in seen.items():
                tiles[at] = encode(wrapped[y : y + tile, x : x + tile].copy())
            if not small:
                tiles = [tiles[first] for first in firsts[-1]]
            layout = {"shape": shape, "dtype": "uint8", "tile": (tile, tile), "photometric": "rgb"}
            tiff.write(iter(tiles), **layout, **tags, description=description, metadata=None)
    if not small:
        return path
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for page, first in zip(list(tiff.pages), firsts, strict=True):
            for name in ("TileOffsets", "TileByteCounts"):
                page.tags[name].overwrite(np.array(page.tags[name].value)[first].tolist())
    return path
