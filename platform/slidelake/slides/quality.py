"""What is measured of each patch and slide, so that bad ones can be found afterwards."""

from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from slidelake.slides.tissue import FILTER_VERSION, Segmentation

BLURRED = 0.2
"""A patch with less sharpness is out of focus. H&E at 0.5 µm/px has this once it is blurred by 0.5 to 1 µm."""

_ROWS = 8
_FAR_PX = 8
_NOISE = 1.0  # grey levels by which neighbours differ however blurred they are


@dataclass(frozen=True)
class SlideQuality:
    """The measurements of one slide. The fields are columns of `embedded`."""

    filter_version: int
    tissue_mm2: float
    ink_mm2: float
    blur: float | None
    red: int | None
    green: int | None
    blue: int | None

    def with_blur(self, tissue: np.ndarray, sharpness: np.ndarray) -> Self:
        """Add the blur, which is the share of blurred patches, each weighted by its share of tissue."""
        blur = round(float(np.average(sharpness < BLURRED, weights=tissue)), 4) if tissue.any() else None
        return replace(self, blur=blur)


def measure_quality(masks: Segmentation, overview_mpp: float) -> SlideQuality:
    """Measure a slide from its overview's masks. Its blur is known only once its patches are read."""
    tissue, ink = (round(np.count_nonzero(mask) * (overview_mpp / 1000) ** 2, 4) for mask in (masks.stained, masks.ink))
    red, green, blue = masks.colour or (None, None, None)
    return SlideQuality(FILTER_VERSION, tissue, ink, None, red, green, blue)


def measure_sharpness(patches: np.ndarray, patch_px: int) -> np.ndarray:
    """Measure how much green changes from one pixel to the next, over how much in eight, as root mean squares.

    A smooth ramp gives 1/8 and noise 1, whatever the strength of the stain. It is measured at the recipe's scale, and
    along a few rows only, to be quick. `patches` are uint8 RGB (n, side, side, 3).
    """
    count, side = patches.shape[:2]
    if not count:
        return np.empty(0, np.float32)
    step = max(1, side // _ROWS)
    rows = np.ascontiguousarray(patches[:, step // 2 :: step, :, 1]).reshape(-1, side)
    if side != patch_px:
        rows = cv2.resize(rows, (patch_px, len(rows)), interpolation=cv2.INTER_AREA)

    def change(distance: int) -> np.ndarray:
        steps = cv2.absdiff(rows[:, distance:], rows[:, :-distance]).reshape(count, -1).astype(np.float32)
        return np.sqrt(np.maximum(np.einsum("ij,ij->i", steps, steps) / steps.shape[1] - _NOISE**2, 0))

    return np.minimum(change(1) / np.maximum(change(_FAR_PX), 1), 1)
