"""Operations on boolean masks. Widths are in the mask's own pixels."""

import cv2
import numpy as np


def dilated(mask: np.ndarray, width: int) -> np.ndarray:
    """Grow the mask by a square of `width` pixels."""
    return _morph(mask, cv2.MORPH_DILATE, width)


def closed(mask: np.ndarray, width: int) -> np.ndarray:
    """Fill the gaps that are narrower than `width`."""
    return _morph(mask, cv2.MORPH_CLOSE, width)


def opened(mask: np.ndarray, width: int) -> np.ndarray:
    """Remove the parts that are narrower than `width`."""
    return _morph(mask, cv2.MORPH_OPEN, width)


def share_around(mask: np.ndarray, width: int, border: int = cv2.BORDER_DEFAULT) -> np.ndarray:
    """Return how much of the square around each pixel the mask covers."""
    return cv2.boxFilter(mask.view(np.uint8), cv2.CV_32F, (width, width), borderType=border)


def grown(seeds: np.ndarray, through: np.ndarray, steps: int) -> np.ndarray:
    """Return the seeds, and the pixels of `through` that they reach in so many steps."""
    allowed = seeds | through
    for _ in range(steps):
        seeds = dilated(seeds, 3) & allowed
    return seeds


def without_small(mask: np.ndarray, area: float) -> np.ndarray:
    """Remove the connected regions of fewer than `area` pixels."""
    if not mask.any():
        return mask
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    return _chosen(mask, labels, _areas(labels, count, mask) >= area)


def holding(mask: np.ndarray, seeds: np.ndarray, share: float) -> np.ndarray:
    """Keep the connected regions of which the seeds cover more than `share`."""
    if not seeds.any():
        return seeds
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    return _chosen(mask, labels, _areas(labels, count, mask & seeds) > share * _areas(labels, count, mask))


def _areas(labels: np.ndarray, count: int, within: np.ndarray) -> np.ndarray:
    """Count each region's pixels within a mask. The sum is over runs along the rows, which are far fewer."""
    changes = np.diff(within, axis=1, prepend=False, append=False)
    rows, columns = np.divmod(np.flatnonzero(changes), changes.shape[1])
    starts = columns[::2]
    return np.bincount(labels[rows[::2], starts], columns[1::2] - starts, count)


def _chosen(mask: np.ndarray, labels: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    wanted[0] = False  # the background
    return mask if wanted[1:].all() else wanted.take(labels)


def _morph(mask: np.ndarray, operation: int, width: int) -> np.ndarray:
    return cv2.morphologyEx(mask.view(np.uint8), operation, np.ones((width, width), np.uint8)).view(bool)
