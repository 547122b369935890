"""Telling tissue from glass, ink, dirt, bubbles and the coverslip's edge, in an RGB overview at `OVERVIEW_MPP`.

docs/reference/tissue.md gives the reasons for the rules. A change in what they keep needs a new `FILTER_VERSION`.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from slidelake.slides import appearance, masks
from slidelake.slides.appearance import CELLS_PER_MM2, DENSE, TINTED, Appearance, cells, sample
from slidelake.slides.ink import find_ink
from slidelake.slides.overview import OVERVIEW_MPP
from slidelake.slides.recipe import Tiling

FILTER_VERSION = 2

_PIXELS_PER_MM2 = (1000 / OVERVIEW_MPP) ** 2
# Saturation runs from 0 to 255. Glass lies below the floor; no stained tissue is wholly below the ceiling.
_SATURATION_FLOOR = 10
_SATURATION_CEILING = 50
_BLACK = 20
_SOLID = 0.3  # optical density
_FAT_CELL_UM = 150
_LARGEST_DIRT_MM2 = 1
_EDGE_UM = 240  # the lines and the glue of a coverslip's edge


@dataclass(frozen=True)
class Segmentation:
    """Where the tissue and the ink are, as masks of the overview's size."""

    kept: np.ndarray  # What the recipe's filter takes for tissue.
    stained: np.ndarray  # What the default filter takes for tissue, by which slides are measured whatever their recipe.
    ink: np.ndarray
    colour: tuple[int, int, int] | None  # The median RGB of the stained tissue, as if the glass were white.


def segment(overview: np.ndarray, tiling: Tiling) -> Segmentation:
    """Find the tissue and the ink in an overview."""
    look = appearance.measure_appearance(overview)
    ink = find_ink(look)
    tissue = _tidy(_stained_tissue(look, ink) & ~ink, tiling, CELLS_PER_MM2) & ~ink
    if ink.any():  # a sliver that runs along a stroke is its fringe
        tissue = masks.holding(tissue, ~masks.dilated(ink, 9), 0.2)
    kept = stained = appearance.to_pixels(tissue, overview.shape)
    if tiling.tissue == "otsu":
        kept = _tidy(_otsu_tissue(overview), tiling, _PIXELS_PER_MM2)
    elif tiling.tissue == "none":
        kept = np.ones_like(stained)
    solid = tissue & (look.density > TINTED)  # or a fatty slide would seem faded
    colour = look.median_colour(solid if solid.any() else tissue)
    return Segmentation(kept, stained, appearance.to_pixels(ink, overview.shape), colour)


def _stained_tissue(look: Appearance, ink: np.ndarray) -> np.ndarray:
    edge = cells(_EDGE_UM)
    # A coverslip's edge, a scratch and the rim of a bubble have texture in one direction only.
    detail = _mean(look.detail, edge)
    ruled = _mean(look.lines, edge) > 3 * detail + 0.5
    coloured = (look.chroma > 0.04) & (look.chroma > 0.25 * look.density) & (look.density > 0.03)
    # Only haematoxylin and eosin need no texture. Mounting medium turns yellow or brown, and never pink or purple.
    stained = coloured & ~ink & (look.pink_or_purple | ((look.detail > 2) & (look.density > 0.1) & ~ruled))
    # Dust and foam bend or block all colours alike.
    density = _mean(look.density, edge)
    dirt = (density > 0.04) & (_mean(look.chroma, edge) < 0.1 * density)
    eosin = _has_eosin(look, stained)
    if eosin:  # it stains all protein, so a faint film without it is dried medium or trapped air
        dirt |= (density > 0.02) & (detail < 4) & (_mean(look.red - look.blue, edge) > 0.004)
    clear = ~(masks.dilated(ruled, edge // 2) | masks.dilated(ink, 5) | dirt)
    tissue = stained | _pale_tissue(look, stained, clear) | _soft_tissue(look, clear)
    tissue = masks.closed(tissue & ~_spill(look), 3)
    if eosin:  # a small island with no pink in it is dirt too, but a large one may be fat
        return masks.holding(tissue, stained, 0.01) | masks.without_small(tissue, _LARGEST_DIRT_MM2 * CELLS_PER_MM2)
    return tissue


def _spill(look: Appearance) -> np.ndarray:
    """Find the cells beside solid tissue that are mostly glass, but take some colour from the lens and JPEG."""
    densest = cv2.dilate(look.density, np.ones((3, 3), np.uint8))
    return (densest > _SOLID) & (look.density < 0.2 * densest)


def _has_eosin(look: Appearance, stained: np.ndarray) -> bool:
    red, green, blue = (sample(channel)[sample(stained)] for channel in (look.red, look.green, look.blue))
    return bool(np.count_nonzero((green > DENSE) & (green > blue) & (blue > red)) > len(green) / 2)


def _pale_tissue(look: Appearance, stained: np.ndarray, clear: np.ndarray) -> np.ndarray:
    """Find fields of fine texture with too little stain for colour to tell: fat, lung, a weak counterstain."""
    width = cells(_FAT_CELL_UM)
    textured = clear & (look.detail > min(2.0, max(0.5, 2.5 * look.noise))) & (look.grain > 15)
    textured &= _mean(look.green, 5) > 0.003
    # Beside solid tissue, glass has faint texture too, from glare and from JPEG's ringing.
    apart = ~masks.dilated(look.density > _SOLID, 7)
    walls = apart & (cv2.morphologyEx(look.density, cv2.MORPH_TOPHAT, np.ones((5, 5), np.uint8)) > 0.015)
    fields = masks.opened(masks.share_around(textured | stained, width) > 0.55, width)
    fields &= masks.closed(walls, 7) | (look.density > TINTED)
    counterstained = clear & apart & (look.density > 0.025) & (look.grain > 4) & (look.green > look.blue)
    fat = clear & masks.opened(masks.closed(walls & textured, width), 2 * width + 1)
    return masks.grown(fields, counterstained, width) | fat


def _soft_tissue(look: Appearance, clear: np.ndarray) -> np.ndarray:
    """Find wide areas with only coarse texture or a solid stain, so that even or blurred tissue is kept."""
    soft = (look.density > TINTED) & (look.coarse_detail > np.maximum(1, 4 * look.density))
    soft |= look.density > _SOLID
    return soft & masks.opened(masks.closed(soft, 5) & clear, 2 * cells(_EDGE_UM) + 1)


def _otsu_tissue(overview: np.ndarray) -> np.ndarray:
    """Apply Otsu's threshold to median-filtered saturation, as PathoHR applies CLAM's method."""
    _, saturation, value = cv2.split(cv2.cvtColor(overview, cv2.COLOR_RGB2HSV))
    saturation = cv2.medianBlur(saturation * (value > _BLACK), 7)  # noise makes black look saturated
    threshold, _ = cv2.threshold(saturation, 0, 255, cv2.THRESH_OTSU)
    # On a blank slide, or one that is all tissue, Otsu's threshold would split noise.
    paler = saturation[saturation <= threshold]
    if paler.size and paler.mean() > _SATURATION_CEILING:
        threshold = _SATURATION_FLOOR
    return masks.closed(saturation > max(threshold, _SATURATION_FLOOR), 5)


def _tidy(tissue: np.ndarray, tiling: Tiling, pixels_per_mm2: float) -> np.ndarray:
    """Count small gaps as tissue; leave larger holes out; drop specks."""
    filled = ~masks.without_small(~tissue, tiling.max_hole_mm2 * pixels_per_mm2)
    return masks.without_small(filled, tiling.min_region_mm2 * pixels_per_mm2)


def _mean(values: np.ndarray, width: int) -> np.ndarray:
    return cv2.blur(values, (width, width))
