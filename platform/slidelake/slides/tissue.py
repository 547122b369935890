"""Telling tissue from glass and ink, in an RGB overview at `OVERVIEW_MPP`."""

import cv2
import numpy as np

from slidelake.slides.overview import OVERVIEW_MPP

_PIXELS_PER_MM2 = (1000 / OVERVIEW_MPP) ** 2
# Saturation runs from 0 to 255. Glass lies below the floor; no stained tissue is wholly below the ceiling.
_SATURATION_FLOOR, _SATURATION_CEILING = 10, 50
_BLACK = 20
_SMOOTH = 1.5  # grey levels of fine detail; ink and glass have less
_INK_FRINGE_PX = 64
_SMALLEST_MARK_MM2 = 0.02


def otsu_tissue(overview: np.ndarray) -> np.ndarray:
    """Otsu's threshold on median-filtered saturation, as PathoHR applies CLAM's method."""
    _, saturation, value = _hsv(overview)
    saturation = cv2.medianBlur(saturation * (value > _BLACK), 7)  # noise makes black look saturated
    threshold, _ = cv2.threshold(saturation, 0, 255, cv2.THRESH_OTSU)
    # On a blank slide, or one that is all tissue, Otsu's threshold would split noise.
    paler = saturation[saturation <= threshold]
    if paler.size and paler.mean() > _SATURATION_CEILING:
        threshold = _SATURATION_FLOOR
    return _close(saturation > max(threshold, _SATURATION_FLOOR))


def stained_tissue(overview: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whatever has more colour than the slide's glass, however pale; and, apart from it, the ink."""
    grey = cv2.cvtColor(overview, cv2.COLOR_RGB2GRAY)
    detail = cv2.absdiff(grey, cv2.medianBlur(grey, 5))  # a median follows ramps and edges, but no texture
    smooth = cv2.boxFilter(detail, cv2.CV_32F, (5, 5)) < _SMOOTH
    hue, saturation, value = _hsv(cv2.medianBlur(_whiten(overview, smooth & (grey > 150)), 3))
    green = (hue > 35) & (hue < 98) & (saturation > 40)
    blue = (hue >= 98) & (saturation > 40) & ((hue < 108) | ((hue < 116) & (saturation > 110)))
    red = ((hue < 6) | (hue > 173)) & (saturation > 170) & smooth
    black = (value < 45) | ((value < 120) & ((saturation < 70) | ((hue > 35) & (hue < 122))))
    ink = _drop_small(_close(green | blue | red | black), _SMALLEST_MARK_MM2)
    coloured = saturation > _SATURATION_FLOOR
    if ink.any():  # a stroke is out of focus: its fringe takes on tissue's colours, but not its texture
        near = cv2.distanceTransform((~ink).view(np.uint8), cv2.DIST_L2, 3) < _INK_FRINGE_PX
        ink = _close(ink | (near & smooth & coloured))
    return _close(coloured) & ~ink, ink


def tidy(tissue: np.ndarray, *, min_region_mm2: float, max_hole_mm2: float) -> np.ndarray:
    """Count small gaps, such as fat cells, as tissue; leave larger holes out; drop specks."""
    return _drop_small(~_drop_small(~tissue, max_hole_mm2), min_region_mm2)


def _whiten(overview: np.ndarray, bright_and_smooth: np.ndarray) -> np.ndarray:
    """Divide out the colour of the glass, which many scanners render grey or tinted."""
    samples = overview[::4, ::4][bright_and_smooth[::4, ::4]].astype(np.int16)
    glass = samples[(np.ptp(samples, axis=1) < 20) & (samples.min(axis=1) < 252)]
    if len(glass) < 0.02 * overview[::4, ::4, 0].size:
        return overview
    return cv2.transform(overview, np.diag(255 / np.median(glass, axis=0)))


def _hsv(rgb: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV)))


def _close(mask: np.ndarray) -> np.ndarray:
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8)).view(bool)


def _drop_small(mask: np.ndarray, area_mm2: float) -> np.ndarray:
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return mask & (stats[:, cv2.CC_STAT_AREA] >= area_mm2 * _PIXELS_PER_MM2)[labels.astype(np.int32, copy=False)]
