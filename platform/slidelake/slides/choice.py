"""Which of a file's images are the scenes of its scan."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slidelake.errors import SlideError, some
from slidelake.slides import samples, scale
from slidelake.slides.image import Image, not_brightfield
from slidelake.slides.layer import Cutter, Layer
from slidelake.slides.pyramid import is_padded, nearly_whole, size_ratio

_KINDS = r"(?:slide ?)?(?:label|barcode|macro|overview|thumbnail|preview|navigator|map|mask)(?:[ _]?image)?"
_NAMES_A_KIND = re.compile(rf"(?<![a-z]){_KINDS}(?![a-z])", re.IGNORECASE)
_SCENE = re.compile(r"scene|region|\d+x", re.IGNORECASE)
_COARSEST_SCAN_MPP = 0.75  # a 20× scan is finer, and an overview is coarser
_SAME_SCALE = 0.02
_SAME_PICTURE = 0.9  # a correlation
_MOST_COMPARED = 16
FOCUS_UNSEEN = 8  # from this downsample on, focal planes look alike


def is_associated(name: str) -> bool:
    """Whether an image's name says that it is a label, an overview or the like."""
    return bool(_NAMES_A_KIND.search(name.rpartition(" - ")[2]))  # converters put the file's own name first


def choose_scenes(images: Sequence[Image]) -> list[Image]:
    """The images that share the scan's scale, in the file's order."""
    # Every image may be named after its file, and that after anything. Then only a bare `label` is one.
    candidates = [image for image in images if not is_associated(image.name)]
    candidates = candidates or [image for image in images if not _NAMES_A_KIND.fullmatch(image.name)]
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


def _mpp(image: Image) -> float:
    assert image.stated_mpp
    return image.stated_mpp[0]


def gather(images: Sequence[Image], *, planes: bool) -> list[Image]:
    """Join images that show the same picture, for some writers store each level, or each focal plane, on its own.

    Their sizes and scales cannot tell these from scenes, but their pixels can.
    """
    joined: list[Image] = []
    flat = [image for image in images if image.planes and sum(not layer.reduced for layer in _layers(image)) == 1]
    for image in sorted(images, key=lambda image: -image.pixels):
        others = joined if image.planes and not is_associated(image.name) else []
        for host in (other for other in others if other.planes and not is_associated(other.name)):
            if planes and host.size == image.size and _shows(host, image, 1.0):
                host.planes += image.planes
                break
            if host in flat and image in flat and (ratio := _reduction(host, image)) and _shows(host, image, ratio):
                _add_level(host, image, ratio)
                break
        else:
            joined.append(image)
    return [image for image in images if image in joined]


def _layers(image: Image) -> list[Layer]:
    return image.planes[0].layers


def _shows(host: Image, image: Image, ratio: float) -> bool:
    shown = (min(image.size[0], int(host.size[0] / ratio)), min(image.size[1], int(host.size[1] / ratio)))
    return samples.likeness(_layers(host), _layers(image), (0, 0, *shown), ratio) > _SAME_PICTURE


def _reduction(host: Image, image: Image) -> float | None:
    """The downsample that `image` would have as a level of `host`, if its size allows for one."""
    ratio = size_ratio(host.size, image.size)
    if any(abs(whole / ratio - own) > 1.5 for whole, own in zip(host.size, image.size, strict=True)):
        ratio = 0.0
    if host.stated_mpp and image.stated_mpp:
        stated = nearly_whole(_mpp(image) / _mpp(host))
        ratio = stated if stated > 1 and is_padded(host.size, image.size, stated) else ratio
    coarsest = max(layer.downsample for layer in _layers(host))
    return ratio if 1.4 < ratio <= min(_MOST_COMPARED * coarsest, *host.size) else None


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
