"""Refusing a slide whose glass is not near white, for its colours cannot be those of a brightfield scan."""

from collections.abc import Sequence

import numpy as np

from slidelake.errors import SlideError
from slidelake.slides import colour, samples
from slidelake.slides.layer import Bounds, Layer, fine_enough

_FEWEST_PIXELS = 256
_SMALLEST_VIEW_PX = 128
_SAMPLED_ACROSS = 96  # pixels
_REMEDY = "Export it again from the scanner's own file, or add that file"


def require_white_glass(layers: Sequence[Layer], bounds: Bounds) -> None:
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
    """Pixels from `across` × `across` places, less the pure white that stands for what was not scanned."""
    _, squares = samples.spread_squares(layer, bounds, across)
    step = max(1, across * squares.shape[1] // _SAMPLED_ACROSS)
    pixels = squares[:, ::step, ::step].reshape(-1, 3)
    return pixels[pixels.min(axis=1) < 255]
