"""DICOM whole-slide images: a file, or a few, for each level, whose frames are its tiles."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np

from slidelake.errors import SlideError
from slidelake.slides import choice, codecs, colour, scale
from slidelake.slides.image import Image, UnusualLayoutError, not_brightfield
from slidelake.slides.layer import Size
from slidelake.slides.page import Page
from slidelake.slides.pyramid import Level, build_pyramid
from slidelake.slides.readers.dicom_frames import Instance, frame_spans, read_instance, tile_numbers

_WHOLE_SLIDE = "1.2.840.10008.5.1.4.1.1.77.1.6"
_UNCOMPRESSED = ("1.2.840.10008.1.2", "1.2.840.10008.1.2.1")
_COMPRESSED = "1.2.840.10008.1.2.4."  # and a number:
_JPEG = ("50",)
_JPEG2000 = ("90", "91", "201", "202", "203")
_JPEG_LS = ("80", "81")
_JPEG_XL = ("110", "111", "112")
_FILE_BITS = 48  # an offset's higher bits number the files of a concatenation


def open_dicom(files: Sequence[Path], resources: ExitStack) -> list[Image]:
    """List the images of one DICOM series, whose files stay open in `resources`."""
    instances = [read_instance(resources.enter_context(file.open("rb"))) for file in files]
    slides = [instance for instance in instances if instance.tags.get("SOPClassUID") == _WHOLE_SLIDE]
    if not slides:
        raise SlideError("it holds DICOM files, but none of a whole-slide image. Leave it out")
    if len(series := {instance.tags.get("SeriesInstanceUID") for instance in slides}) > 1:
        raise SlideError(f"it holds the DICOM files of {len(series)} slides. Give each a folder of its own")
    levels = _levels([instance for instance in slides if instance.tags.ImageType[2] == "VOLUME"])
    if not levels:
        raise SlideError("it holds a slide's label or overview, but not the scan. Copy the rest of its DICOM series")
    if not (levels := [parts for parts in levels if _is_rgb(parts[0].tags)]):
        raise not_brightfield()
    sizes = [_size(parts[0].tags) for parts in levels]
    spacings = [_mpp(parts[0].tags) for parts in levels]
    if len(set(zip(sizes, spacings, strict=True))) == len(levels) and _is_one_pyramid(sizes, spacings):
        return [_image(levels, 1)]
    return choice.join_alike([_image([parts], number) for number, parts in enumerate(levels, 1)], planes=True)


def _levels(instances: Sequence[Instance]) -> list[list[Instance]]:
    """Group the files by level, from the finest. A second copy of a file is left out."""
    levels: dict[tuple[str, Size], dict[int, Instance]] = {}
    for instance in instances:
        identifier = instance.tags.get("ConcatenationUID") or instance.tags.SOPInstanceUID
        parts = levels.setdefault((identifier, _size(instance.tags)), {})
        parts.setdefault(instance.tags.get("InConcatenationNumber") or 1, instance)
    for parts in levels.values():
        expected = parts[min(parts)].tags.get("InConcatenationTotalNumber") or max(parts)
        if len(parts) < expected:
            raise SlideError(f"a level has only {len(parts)} of its {expected} DICOM files. Copy the whole series")
    ordered = [[parts[number] for number in sorted(parts)] for parts in levels.values()]
    return sorted(ordered, key=lambda parts: ([-side for side in _size(parts[0].tags)], _mpp(parts[0].tags) or ()))


def _is_one_pyramid(sizes: Sequence[Size], spacings: Sequence[scale.Stated]) -> bool:
    """Say whether the levels are surely of one image. Scenes share a spacing, but so do some converters' levels."""
    return len(set(spacings)) == len(spacings) or (not any(spacings) and len(set(sizes)) == len(sizes))


def _size(tags: Any) -> Size:
    return tags.TotalPixelMatrixColumns, tags.TotalPixelMatrixRows


def _mpp(tags: Any) -> scale.Stated:
    try:
        down, across = tags.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing
    except (AttributeError, IndexError, TypeError):
        return None
    return scale.as_stated(1000 * float(across), 1000 * float(down))


def _is_rgb(tags: Any) -> bool:
    return tags.SamplesPerPixel == 3 and tags.BitsAllocated == 8


def _image(levels: Sequence[Sequence[Instance]], number: int) -> Image:
    tags = levels[0][0].tags
    stated = _mpp(tags)
    stacks = []
    for parts in levels:
        spacing = _mpp(parts[0].tags)
        downsample = spacing[0] / stated[0] if spacing and stated else None
        stacks.append([Level(page, _coding(parts[0].tags, page), downsample) for page in _planes(parts)])
    # A level with other focal planes than the first cannot be matched to them, unless it has just one.
    depth = len(stacks[0])
    usable = [stack for stack in stacks if len(stack) == depth or (len(stack) == 1 and _hides_focus(stack[0]))]
    planes = [build_pyramid([stack[z % len(stack)] for stack in usable]) for z in range(depth)]
    profile = next((path.get("ICCProfile") for path in tags.get("OpticalPathSequence", [])), None)
    return Image(f"image {number}", _size(tags), stated, planes, lambda: profile)


def _hides_focus(level: Level) -> bool:
    return (level.stated_downsample or 1) >= choice.FOCUS_UNSEEN


def _planes(parts: Sequence[Instance]) -> list[Page]:
    tags = parts[0].tags
    size = _size(tags)
    tile = (tags.Columns, tags.Rows)
    spans = [frame_spans(part) for part in parts]
    offsets = np.concatenate([starts + (number << _FILE_BITS) for number, (starts, _) in enumerate(spans)])
    lengths = np.concatenate([lengths for _, lengths in spans])

    def read_bytes(length: int, offset: int) -> bytes:
        number, position = divmod(offset, 1 << _FILE_BITS)
        return os.pread(parts[number].file.fileno(), length, position)

    return [
        Page(size, tile, offsets[frames][None], np.where(frames < 0, 0, lengths[frames])[None], read_bytes)
        for frames in tile_numbers(parts)
    ]


def _coding(tags: Any, page: Page) -> codecs.Coding:
    syntax = tags.file_meta.TransferSyntaxUID
    codec = syntax.removeprefix(_COMPRESSED)
    photometric = tags.PhotometricInterpretation
    if codec in _JPEG:
        return codecs.jpeg_coding(page, tagged_ycbcr=photometric.startswith("YBR"))
    if codec in _JPEG2000:
        # These two promise a stream that converts its own colours. Aperio's tiles, copied as they are, do not.
        doubtful = photometric in ("YBR_ICT", "YBR_RCT")
        return codecs.jpeg2000_coding(page, tagged_ycbcr=photometric.startswith("YBR_FULL"), doubtful=doubtful)
    decode: Callable[[bytes], np.ndarray]
    if codec in _JPEG_XL:
        return codecs.Coding({1: codecs.Decoder(lambda parts, _: imagecodecs.jpegxl_decode(parts[0], numthreads=1))})
    if photometric not in ("RGB", "YBR_FULL") or tags.get("PlanarConfiguration"):
        raise UnusualLayoutError
    if codec in _JPEG_LS:
        decode = imagecodecs.jpegls_decode
    elif syntax in _UNCOMPRESSED:
        decode = lambda data: np.frombuffer(data, np.uint8).reshape(tags.Rows, tags.Columns, 3)  # noqa: E731
    else:
        raise SlideError(f"its DICOM frames ({syntax.name}) are not read. Convert them to JPEG or JPEG 2000")
    convert = colour.from_ycbcr if photometric == "YBR_FULL" else np.asarray
    return codecs.Coding({1: codecs.Decoder(lambda parts, _: convert(decode(parts[0])))})
