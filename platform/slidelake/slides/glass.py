"""Refusing a slide whose glass is not near white, for its colours cannot be those of a brightfield scan."""

from collections.abc import Sequence

import numpy as np

from slidelake.errors import SlideError
from slidelake.slides import colour, samples
from slidelake.slides.layer import Bounds, Layer, fine_enough

_FEWEST_PIXELS = 256
_REMEDY = "Export it again from the scanner's own file, or add that file"


def require_white_glass(layers: Sequence[Layer], bounds: Bounds) -> None:
    coarse = _scanned_pixels(samples.survey(layers, bounds)[2])
    # Levels may be coded differently, and patches come from the finest.
    fine = _scanned_pixels(samples.spread_squares(fine_enough(layers, 1)[0], bounds, 3)[1])
    if len(coarse) >= _FEWEST_PIXELS and colour.looks_dark(coarse):
        raise SlideError("its background is black, as in fluorescence, and not white glass. Add a brightfield scan")
    for pixels in (coarse, fine):
        if len(pixels) < _FEWEST_PIXELS:
            continue
        if colour.looks_ycbcr(pixels):
            raise SlideError(f"its glass is salmon, not white: its colours are YCbCr, but are tagged RGB. {_REMEDY}")
        if colour.looks_converted_twice(pixels):
            raise SlideError(f"its glass is magenta, not white: its colours are RGB, but are tagged YCbCr. {_REMEDY}")


def _scanned_pixels(squares: np.ndarray) -> np.ndarray:
    """Pure white stands for what was not scanned."""
    pixels = squares[:, ::3, ::3].reshape(-1, 3)
    return pixels[pixels.min(axis=1) < 255]
