"""Choosing which of a file's images are the scenes of its scan."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slidelake.errors import SlideError, some
from slidelake.slides import samples, scale
from slidelake.slides.image import Image, not_brightfield
from slidelake.slides.layer import Cutter, Layer
from slidelake.slides.names import SLIDE_SUFFIXES
from slidelake.slides.pyramid import (
    MOST_COMPARED,
    coarsest_stored,
    downsample_if_padded,
    exact_ratio,
    padded_downsamples,
)

_KINDS = r"label|barcode|macro|overview|thumbnail|preview|navigator|mask|map(?!-?\d)"  # MAP2 is a stain
_NAMES_A_KIND = re.compile(rf"(?<![a-z])(?:(?:slide|scan) ?)?(?:{_KINDS})(?:[ _]?image)?(?![a-z])", re.IGNORECASE)
# Converters put the file's own name first.
_FILE_NAME = re.compile(rf".*(?: - |(?:{'|'.join(map(re.escape, SLIDE_SUFFIXES))})\b ?)", re.IGNORECASE)
_SCENE = re.compile(r"scene|region|\d+x", re.IGNORECASE)
_COARSEST_SCAN_MPP = 0.75  # a 20× scan is finer, and an overview is coarser
_SAME_SCALE = 0.02
_SAME_PICTURE = 0.9  # a correlation
_SMALLEST_STEP = 1.4  # between two levels
_MOST_TRIALS = 4
FOCUS_UNSEEN = 8  # from this downsample on, focal planes look alike


def is_associated(name: str) -> bool:
    """Say whether an image's name shows it to be a label, an overview or the like."""
    return bool(_NAMES_A_KIND.search(_FILE_NAME.sub("", name)))


def choose_scenes(images: Sequence[Image]) -> list[Image]:
    """Choose the images that share the scan's scale, in the file's order."""
    candidates = _without_associated(images)
    if images and not candidates:
        raise SlideError(f"it holds no scan, only {some(image.name for image in images)}. Export the scan itself")
    largest = max(candidates, key=lambda image: image.pixels, default=None)
    if largest is None or not largest.planes:  # what is in colour beside a fluorescence scan is its label
        raise not_brightfield()
    candidates = [image for image in candidates if image.planes]
    scaled = [image for image in candidates if scale.is_believable(image.stated_mpp)]
    if not scaled or (largest not in scaled and min(map(_mpp, scaled)) > _COARSEST_SCAN_MPP):
        # Without a scale, only its name tells a scene from a label.
        alike = [image for image in candidates if image.stated_mpp == largest.stated_mpp]
        return [image for image in alike if image is largest or _SCENE.search(image.name)]
    limit = max(_COARSEST_SCAN_MPP, min(map(_mpp, scaled)))
    groups = (
        [image for image in scaled if abs(_mpp(image) / mpp - 1) <= _SAME_SCALE]
        for mpp in dict.fromkeys(map(_mpp, scaled))
        if mpp <= limit
    )
    return max(groups, key=lambda group: sum(image.pixels for image in group))


def _without_associated(images: Sequence[Image]) -> list[Image]:
    """Leave out labels and the like. Where the scan's own name has such a word, only a bare `label` is one."""
    images = [image for image in images if not image.stored_as_label]
    others = [image for image in images if not is_associated(image.name)]
    if others and min(map(_mpp, others)) <= _mpp(max(images, key=lambda image: image.pixels)) * (1 + _SAME_SCALE):
        return others
    return [image for image in images if not _NAMES_A_KIND.fullmatch(_FILE_NAME.sub("", image.name))]


def _mpp(image: Image) -> float:
    """Return the stated µm/px. An image that states no believable scale counts as the coarsest."""
    return image.stated_mpp[0] if image.stated_mpp and scale.is_believable(image.stated_mpp) else math.inf


def join_alike(images: Sequence[Image], *, planes: bool) -> list[Image]:
    """Join images that show the same picture, for some writers store each level, or each focal plane, on its own.

    Their sizes and scales cannot tell these from scenes, but their pixels can.
    """
    joined: list[Image] = []
    flat = [image for image in images if is_flat(image)]
    for image in sorted(images, key=lambda image: -image.pixels):
        # Planes and levels lie near their image in the file. To compare every pair would take minutes.
        hosts = sorted(joined, key=lambda host: abs(images.index(host) - images.index(image)))
        trials = (
            (host, ratio)
            for host in hosts
            for ratio in _possible_ratios(host, image, planes=planes, levels=host in flat and image in flat)
        )
        match next((trial for trial in itertools.islice(trials, _MOST_TRIALS) if _shows(image, *trial)), None):
            case None:
                joined.append(image)
            case (host, 1):
                host.planes += image.planes
            case (host, ratio):
                _add_level(host, image, ratio)
    return [image for image in images if image in joined]


def is_flat(image: Image) -> bool:
    """Say whether an image is in colour and has no pyramid."""
    return bool(image.planes) and sum(not layer.reduced for layer in _layers(image)) == 1


def _layers(image: Image) -> list[Layer]:
    return image.planes[0].layers


def _possible_ratios(host: Image, image: Image, *, planes: bool, levels: bool) -> list[float]:
    """List the downsamples at which `image` might be a level of `host`, or 1 if it might be a focal plane."""
    if not all(either.planes and not is_associated(either.name) for either in (host, image)):
        return []
    if host.size == image.size:
        return [1.0] if planes else []
    if not levels:
        return []
    stated = image.stated_mpp[0] / host.stated_mpp[0] if host.stated_mpp and image.stated_mpp else 1.0
    ratios = [downsample_if_padded(host.size, image.size, stated), exact_ratio(host.size, image.size)]
    if stated < _SMALLEST_STEP:  # the scale is missing, or was copied to every level
        ratios += padded_downsamples(host.size, image.size, coarsest_stored(_layers(host)))
    limit = min(MOST_COMPARED * max(layer.downsample for layer in _layers(host)), *host.size)
    return [ratio for ratio in ratios if ratio and _SMALLEST_STEP < ratio <= limit]


def _shows(image: Image, host: Image, ratio: float) -> bool:
    likeness = samples.likeness(_layers(host), host.size, _layers(image), image.size, ratio)
    if likeness is None:  # scenes are often of one size, but seldom is one an exact reduction of another
        return ratio > 1 and ratio == exact_ratio(host.size, image.size)
    return likeness > _SAME_PICTURE


def _add_level(host: Image, level: Image, ratio: float) -> None:
    if len(host.planes) == len(level.planes):
        sources = level.planes
    elif ratio >= FOCUS_UNSEEN:
        sources = level.planes[:1] * len(host.planes)
    else:  # it is not known to which plane this level belongs
        return
    for plane, source in zip(host.planes, sources, strict=True):
        plane.layers[:0] = [_Rescaled(layer, ratio) for layer in source.layers]


@dataclass
class _Rescaled:
    """A layer of a smaller image, addressed in the pixels of one that is `ratio` times as large."""

    layer: Layer
    ratio: float

    def __post_init__(self) -> None:
        self.downsample = self.layer.downsample * self.ratio
        self.reduced = self.layer.reduced

    def cutter(self, corners: np.ndarray, side: int) -> Cutter:
        return self.layer.cutter(np.rint(corners / self.ratio).astype(np.int64), side)
