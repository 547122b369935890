"""Operations on boolean masks. Widths are in the mask's own pixels."""

import cv2
import numpy as np


def dilated(mask: np.ndarray, width: int) -> np.ndarray:
    return _morph(mask, cv2.MORPH_DILATE, width)


def eroded(mask: np.ndarray, width: int) -> np.ndarray:
    return _morph(mask, cv2.MORPH_ERODE, width)


def closed(mask: np.ndarray, width: int) -> np.ndarray:
    """With the gaps that are narrower than `width` filled."""
    return _morph(mask, cv2.MORPH_CLOSE, width)


def opened(mask: np.ndarray, width: int) -> np.ndarray:
    """Without the parts that are narrower than `width`."""
    return _morph(mask, cv2.MORPH_OPEN, width)


def share_around(mask: np.ndarray, width: int) -> np.ndarray:
    """How much of the square around each pixel the mask covers."""
    return cv2.boxFilter(mask.view(np.uint8), cv2.CV_32F, (width, width))


def grown(seeds: np.ndarray, through: np.ndarray, steps: int) -> np.ndarray:
    """The seeds, and what of `through` they reach in so many steps."""
    allowed = seeds | through
    for _ in range(steps):
        seeds = dilated(seeds, 3) & allowed
    return seeds


def without_small(mask: np.ndarray, area: float) -> np.ndarray:
    if not mask.any():
        return mask
    _, labels = cv2.connectedComponents(mask.view(np.uint8))
    own = labels[mask]
    large = np.zeros_like(mask)
    large[mask] = (np.bincount(own) >= area)[own]
    return large


def _morph(mask: np.ndarray, operation: int, width: int) -> np.ndarray:
    return cv2.morphologyEx(mask.view(np.uint8), operation, np.ones((width, width), np.uint8)).view(bool)
