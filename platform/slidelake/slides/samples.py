"""Judging an image from a few small squares of it, at a cost that does not grow with its size."""

from collections.abc import Sequence

import cv2
import numpy as np

from slidelake.errors import SlideError
from slidelake.slides import colour
from slidelake.slides.layer import Bounds, Layer, Size, fine_enough

_GRID = 8
_GRID_SIDE = 128
_PLACES = 6
_SIDE = 256
_COMPARED_SIDE = 32
_FEWEST_PIXELS = 256
_SMALLEST_VIEW_PX = 128
_SAMPLED_ACROSS = 96  # pixels
_REMEDY = "Export it again from the scanner's own file, or add that file"


def _spread_squares(layer: Layer, bounds: Bounds, across: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the level-0 corners and the pixels of the intact squares in the middle of `across` × `across` cells."""
    cell = np.array(bounds[2:]) / across
    side = int(np.clip(cell.min() / layer.downsample, 1, _GRID_SIDE))
    cells = np.mgrid[:across, :across].reshape(2, -1).T[:, ::-1]
    corners = bounds[:2] + np.maximum((cells + 0.5) * cell - side * layer.downsample / 2, 0).astype(np.int64)
    squares, intact = layer.cutter(corners, side)(slice(None))
    return corners[intact], squares[intact]


def _busy_corners(layers: Sequence[Layer], bounds: Bounds) -> tuple[np.ndarray, int]:
    """Return the corners of a few level-0 squares that show much detail, and their side."""
    layer = fine_enough(layers, max(bounds[2:]) / (_GRID * _GRID_SIDE))[0]
    corners, squares = _spread_squares(layer, bounds, _GRID)
    detail = np.array([cv2.blur(_detail(square), (9, 9)) for square in squares]).reshape(squares.shape[:3])
    side = min(_SIDE, *bounds[2:])
    busiest = np.argsort(-detail.max(axis=(1, 2), initial=0), kind="stable")[:_PLACES]
    peaks = np.array([cv2.minMaxLoc(detail[number])[3] for number in busiest]).reshape(-1, 2)
    centred = corners[busiest] + np.rint(peaks * layer.downsample).astype(np.int64) - side // 2
    return np.clip(centred, bounds[:2], np.add(bounds[:2], bounds[2:]) - side), side


def sharpest(planes: Sequence[Sequence[Layer]], bounds: Bounds) -> int:
    """Return the number of the focal plane that shows the most fine detail."""
    if len(planes) == 1:
        return 0
    # A plane may be blank, or too blurred to show where the tissue is: look where either of two has detail.
    found = [_busy_corners(planes[number], bounds) for number in (0, len(planes) // 2)]
    corners = np.concatenate([corners for corners, _ in found])
    side = found[0][1]

    def sharpness(layers: Sequence[Layer]) -> float:
        squares, intact = fine_enough(layers, 1)[0].cutter(corners, side)(slice(None))
        return sum(float(_detail(square).mean()) for square in squares[intact])

    return int(np.argmax([sharpness(layers) for layers in planes]))


def likeness(
    large: Sequence[Layer], large_size: Size, small: Sequence[Layer], small_size: Size, ratio: float
) -> float | None:
    """Return the correlation of two images, if a pixel of the small one stands for `ratio` pixels of the large one.

    None if there is nothing to compare: the small one is tiny, or the squares show only glass.
    """
    width, height = (min(side, int(whole / ratio)) for whole, side in zip(large_size, small_size, strict=True))
    if min(width, height) < _COMPARED_SIDE:
        return None
    corners, side = _busy_corners(small, (0, 0, width, height))
    if not len(corners):
        return None
    first = _thumbnails(small, corners, side)
    second = _thumbnails(large, np.rint(corners * ratio).astype(np.int64), side * ratio)
    if max(first.std(), second.std()) < colour.NOISE:
        return None
    return float((first * second).sum() / max(np.sqrt((first**2).sum() * (second**2).sum()), 1))


def _thumbnails(layers: Sequence[Layer], corners: np.ndarray, extent: float) -> np.ndarray:
    """Return small grey copies of the squares, each less its mean."""
    layer = fine_enough(layers, extent / _COMPARED_SIDE / 2)[0]
    cut = layer.cutter(corners, max(1, round(extent / layer.downsample)))
    thumbnails = np.zeros((len(corners), _COMPARED_SIDE, _COMPARED_SIDE))
    for number in range(len(corners)):
        (square,), _ = cut(slice(number, number + 1))
        thumbnails[number] = cv2.resize(_grey(square), thumbnails.shape[1:], interpolation=cv2.INTER_AREA)
    return thumbnails - thumbnails.mean(axis=(1, 2), keepdims=True)


def _detail(square: np.ndarray) -> np.ndarray:
    """Return the squared Laplacian, after a blur that keeps noise and JPEG's blocks from passing for focus."""
    return cv2.Laplacian(cv2.GaussianBlur(_grey(square).astype(np.float32), (0, 0), 1.2), cv2.CV_32F) ** 2


def _grey(square: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(square, cv2.COLOR_RGB2GRAY)


def require_white_glass(layers: Sequence[Layer], bounds: Bounds) -> None:
    """Refuse a slide whose glass is not near white, as its colours cannot be those of a brightfield scan."""
    coarse = _scanned_pixels(fine_enough(layers, max(bounds[2:]) / _SMALLEST_VIEW_PX)[0], bounds, 8)
    # Levels may be coded differently, and patches come from the finest.
    fine = _scanned_pixels(fine_enough(layers, 1)[0], bounds, 3)
    if len(coarse) >= _FEWEST_PIXELS and colour.looks_dark(coarse):
        raise SlideError("its background is black, as in fluorescence, and not white glass. Add a brightfield scan")
    for pixels in (coarse, fine):
        if len(pixels) < _FEWEST_PIXELS:
            continue
        if colour.looks_ycbcr(pixels):
            raise SlideError(f"its glass is salmon, not white: its colours are YCbCr, but are tagged RGB. {_REMEDY}")
        if colour.looks_converted_twice(pixels):
            raise SlideError(f"its glass is magenta, not white: its colours are RGB, but are tagged YCbCr. {_REMEDY}")


def _scanned_pixels(layer: Layer, bounds: Bounds, across: int) -> np.ndarray:
    """Sample pixels from `across` × `across` places, less the pure white that stands for what was not scanned."""
    _, squares = _spread_squares(layer, bounds, across)
    step = max(1, across * squares.shape[1] // _SAMPLED_ACROSS)
    pixels = squares[:, ::step, ::step].reshape(-1, 3)
    return pixels[pixels.min(axis=1) < 255]
