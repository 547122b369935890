"""OME-Zarr up to version 0.5, through the optional zarr: one image, or the several that bioformats2raw writes."""

import functools
import gzip
import itertools
import lzma
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from slidelake.errors import SlideError
from slidelake.slides import scale
from slidelake.slides.colour import Channel, rgb_order
from slidelake.slides.image import Image, Pyramid
from slidelake.slides.layer import Layer, Size
from slidelake.slides.pyramid import downsample_if_padded, size_ratio
from slidelake.slides.readers.refusal import import_extra, too_large
from slidelake.slides.strips import BlockReader
from slidelake.slides.tiles import TileLayer

_SMALLEST_BLOCK = 512
_LARGEST_BLOCK_PX = 179_000_000
# Version 2 of Zarr may name any codec that is installed, and `pickle` would run code from the file.
_SAFE_CODECS = {"blosc", "zstd", "zlib", "gzip", "lz4", "lzma", "bz2", "delta", "shuffle", "crc32", "crc32c"}


def open_ome_zarr(path: Path) -> list[Image]:
    """List the images of an OME-Zarr folder."""
    zarr = import_extra("zarr", "it is an OME-Zarr slide")
    from slidelake.slides.readers.zarr_store import CheckedStore

    root = zarr.open_group(CheckedStore(path, read_only=True), mode="r")
    groups = [root]
    if "multiscales" not in _metadata(root):
        numbers = sorted((entry.name for entry in path.iterdir() if entry.name.isdecimal()), key=int)
        groups = [root[number] for number in numbers]
    if not (groups := [group for group in groups if "multiscales" in _metadata(group)]):
        raise SlideError("it is Zarr, but holds no OME-Zarr image of a slide. Convert the slide with bioformats2raw")
    return [_image(group, number) for number, group in enumerate(groups, 1)]


def _metadata(group: Any) -> dict[str, Any]:
    return dict(group.attrs.get("ome", group.attrs))


def _image(group: Any, number: int) -> Image:
    metadata = _metadata(group)
    multiscale = metadata["multiscales"][0]
    described = [axis if isinstance(axis, dict) else {"name": axis} for axis in multiscale.get("axes", "tczyx")]
    axes = ["c" if axis.get("type") == "channel" else axis["name"].lower() for axis in described]
    arrays = [group[dataset["path"]] for dataset in multiscale["datasets"]]
    steps = [_scales(dataset, len(axes)) * _scales(multiscale, len(axes)) for dataset in multiscale["datasets"]]
    x = axes.index("x")
    y = axes.index("y")
    stated = scale.as_stated(*(scale.in_microns(float(steps[0][at]), described[at].get("unit", "")) for at in (x, y)))
    name = multiscale.get("name") or f"image {number}"
    lengths = dict(zip(axes, arrays[0].shape, strict=True))
    size = (lengths["x"], lengths["y"])
    shown = metadata.get("omero", {}).get("channels", [])
    order = rgb_order([Channel(channel.get("label") or "", channel.get("color") or "") for channel in shown])
    if arrays[0].dtype != np.uint8 or lengths.get("c") != 3 or order is None:
        return Image(name, size, stated, [])
    # A level that has fewer focal planes than the first is reduced in depth too, and mixes them.
    levels = [
        (array, float(step[x] / steps[0][x]))
        for array, step in zip(arrays, steps, strict=True)
        if "z" not in axes or array.shape[axes.index("z")] == lengths["z"]
    ]
    planes = [
        Pyramid([_layer(array, axes, order, z, size, downsample) for array, downsample in levels])
        for z in range(lengths.get("z", 1))
    ]
    notes = [f"the first of {lengths['t']} times"] if lengths.get("t", 1) > 1 else []
    return Image(name, size, stated, planes, notes=notes)


def _scales(described: dict[str, Any], axes: int) -> np.ndarray:
    transforms = described.get("coordinateTransformations", [])
    return np.array(next((step["scale"] for step in transforms if step["type"] == "scale"), [1.0] * axes), float)


def _layer(array: Any, axes: Sequence[str], order: list[int], z: int, base: Size, stated: float) -> Layer:
    if array.metadata.zarr_format == 2:
        for codec in (*array.filters, *array.compressors):
            if codec.codec_id not in _SAFE_CODECS:
                raise SlideError(f"its Zarr codec, {codec.codec_id}, is not read. Convert it again with Blosc or Zstd")
    x = axes.index("x")
    y = axes.index("y")
    size = (array.shape[x], array.shape[y])
    width, height = (-(-_SMALLEST_BLOCK // array.chunks[at]) * array.chunks[at] for at in (x, y))
    if width * height > _LARGEST_BLOCK_PX:
        raise too_large()
    downsample = downsample_if_padded(base, size, stated) or size_ratio(base, size)
    return TileLayer(BlockReader(functools.partial(_read, array, axes, order, z), size, (width, height)), downsample)


def _read(
    array: Any, axes: Sequence[str], order: list[int], z: int, left: int, top: int, width: int, height: int
) -> np.ndarray:
    spans = {"x": slice(left, left + width), "y": slice(top, top + height), "c": slice(None)}
    try:
        block = array[tuple(spans.get(axis, z if axis == "z" else 0) for axis in axes)]
    except (zlib.error, lzma.LZMAError, gzip.BadGzipFile, EOFError) as error:
        raise ValueError("a chunk is damaged") from error  # as the other codecs say it
    kept = [axis for axis in axes if axis in spans]
    planes = block.transpose([kept.index(axis) for axis in "cyx"])
    pixels = np.dstack([planes[channel] for channel in order])
    across, down = (array.chunks[axes.index(axis)] for axis in "xy")
    for y, x in itertools.product(range(0, height, down), range(0, width, across)):
        chunk = pixels[y : y + down, x : x + across]
        if not chunk.any():  # one that was never scanned is not stored, and reads as black
            chunk[:] = 255
    return pixels
