"""Colour conversions, and noticing pixels that were decoded in the wrong colour space."""

import cv2
import numpy as np

_NEUTRAL = 128  # of Cb and Cr
_BLACK = 3  # what some writers fill unscanned areas with, as JPEG leaves it
NOISE = 2.0  # the standard deviation of bare glass, in grey levels


def from_ycbcr(pixels: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)


def on_white(rgba: np.ndarray, *, premultiplied: bool) -> np.ndarray:
    """Unscanned areas are transparent; dropping the alpha channel would turn them black."""
    alpha = rgba[..., 3:]
    if alpha.min() == 255:
        return rgba[..., :3]
    covered = rgba[..., :3] * (1.0 if premultiplied else alpha / 255)
    return np.minimum(np.rint(covered + (255 - alpha)), 255).astype(np.uint8)


def looks_ycbcr(pixels: np.ndarray) -> bool:
    """Whether pixels, (n, 3), hold a brightfield image as YCbCr. Shown as RGB, its glass is salmon and its tissue teal.

    Glass is bright and has no colour. Where there is none, tissue varies far more in brightness than in colour,
    while in RGB every stain varies in green.
    """
    pixels = pixels[pixels.max(axis=1) > _BLACK]
    if len(pixels) < 2:
        return False
    luma = pixels[:, 0]
    chroma = np.abs(pixels[:, 1:].astype(np.int16) - _NEUTRAL)
    # Tissue in a red stain can be salmon all over. But a stain lowers all of R, G and B, and never both Cb and Cr.
    covariance = np.cov(pixels.T)
    if covariance[0, 0] > NOISE**2 and covariance[0, 1:].min() > 0.3 * covariance[0, 0]:
        return False
    bright = np.percentile(luma, 95)
    if bright >= 180 and np.median(chroma[luma >= bright], axis=0).max() <= 10:
        return True
    first, second, third = pixels.std(axis=0)
    moderate = np.percentile(chroma, 99, axis=0).max() < 64
    return bool(moderate and second < 0.5 * first and third < 0.75 * first)


def looks_converted_twice(pixels: np.ndarray) -> bool:
    """Whether RGB pixels, (n, 3), were taken for YCbCr. That drives red and blue to their limit: glass is magenta."""
    red, green, blue = pixels.T
    magenta = (red >= 253) & (blue >= 253) & (green < 200)
    return bool(magenta.mean() > 0.1 and _share_above(pixels, 200) < 0.005)


def looks_dark(pixels: np.ndarray) -> bool:
    """Whether pixels, (n, 3), show a black background and no glass, as fluorescence does."""
    brightest = pixels.max(axis=1)
    background = np.percentile(brightest, 25)
    lit = pixels[brightest > background + _BLACK]  # the background may be only what was not scanned
    return bool(background < 40 and len(lit) and _share_above(lit, 120) < 0.02)


def _share_above(pixels: np.ndarray, level: int) -> float:
    return float((pixels.min(axis=1) > level).mean())
