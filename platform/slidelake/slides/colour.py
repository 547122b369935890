"""Colours: conversions, ICC profiles, the order of channels, and noticing pixels in the wrong colour space."""

import io
import re
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageCms
from typing_extensions import override

from slidelake.errors import SlideError
from slidelake.slides.layer import UNREADABLE, Cutter, Layer

_NEUTRAL = 128  # of Cb and Cr
_BLACK = 3  # what some writers fill unscanned areas with, as JPEG leaves it
NOISE = 2.0  # the standard deviation of bare glass, in grey levels
_DYE = re.compile(r"dapi|hoechst|fitc|tritc|gfp|alexa|opal|texas|\bcy ?\d|\baf ?\d{3}", re.IGNORECASE)
_CHANNEL_NAMES = [
    re.compile(rf"(?<![a-z]){name}(?![a-z])", re.IGNORECASE) for name in ("r(ed)?", "g(reen)?", "b(lue)?")
]
_CHANNEL_COLOURS = ("FF0000", "00FF00", "0000FF")


def from_ycbcr(pixels: np.ndarray) -> np.ndarray:
    """Convert uint8 pixels from YCbCr to RGB."""
    return cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)


def on_white(rgba: np.ndarray, *, premultiplied: bool) -> np.ndarray:
    """Lay RGBA pixels over white. Unscanned areas are transparent, and would turn black without their alpha."""
    alpha = rgba[..., 3:]
    if alpha.min() == 255:
        return rgba[..., :3]
    covered = rgba[..., :3] * (1.0 if premultiplied else alpha / 255)
    return np.minimum(np.rint(covered + (255 - alpha)), 255).astype(np.uint8)


def looks_ycbcr(pixels: np.ndarray) -> bool:
    """Say whether pixels, (n, 3), hold a brightfield image as YCbCr, which as RGB has salmon glass and teal tissue.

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
    """Say whether RGB pixels, (n, 3), were taken for YCbCr, which makes glass magenta."""
    red, green, blue = pixels.T
    magenta = (red >= 253) & (blue >= 253) & (green < 200)
    return bool(magenta.mean() > 0.1 and _share_above(pixels, 200) < 0.005)


def looks_dark(pixels: np.ndarray) -> bool:
    """Say whether pixels, (n, 3), show a black background and no glass, as fluorescence does."""
    brightest = pixels.max(axis=1)
    background = np.percentile(brightest, 25)
    lit = pixels[brightest > background + _BLACK]  # the background may be only what was not scanned
    return bool(background < 40 and len(lit) and _share_above(lit, 120) < 0.02)


def _share_above(pixels: np.ndarray, level: int) -> float:
    return float((pixels.min(axis=1) > level).mean())


class Channel(NamedTuple):
    """One channel of an image that stores its colours separately, as the file describes it."""

    name: str
    colour: str  # As six hexadecimal digits, or empty.
    fluorescent: bool = False


def rgb_order(channels: Sequence[Channel]) -> list[int] | None:
    """Find the red, green and blue channel by their names or else their colours. None for fluorescence."""
    if any(channel.fluorescent or _DYE.search(channel.name) for channel in channels):
        return None
    numbered = list(enumerate(channels))
    by_name = [number for name in _CHANNEL_NAMES for number, channel in numbered if name.search(channel.name)]
    by_colour = [
        number for colour in _CHANNEL_COLOURS for number, channel in numbered if channel.colour.upper() == colour
    ]
    return next((order for order in (by_name, by_colour) if sorted(order) == [0, 1, 2]), [0, 1, 2])


def to_srgb(profile: bytes) -> ImageCms.ImageCmsTransform:
    """Build the conversion from a scanner's own colours to sRGB, by the ICC profile in its file."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(source))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent)
    except (OSError, ValueError, ImageCms.PyCMSError) as error:
        raise SlideError(f"its ICC profile cannot be used ({error}). Use a recipe without icc, or exclude it") from None


class SrgbLayer(Layer):
    """A layer whose colours are converted to sRGB as they are read."""

    def __init__(self, layer: Layer, transform: ImageCms.ImageCmsTransform) -> None:
        self.downsample = layer.downsample
        self.reduced = layer.reduced
        self._layer = layer
        self._transform = transform

    @override
    def cutter(self, corners: np.ndarray, side: int) -> Cutter:
        cut = self._layer.cutter(corners, side)

        def convert(run: slice) -> tuple[np.ndarray, np.ndarray]:
            squares, intact = cut(run)
            for square, whole in zip(squares, intact, strict=True):
                damaged = None if whole else (square == UNREADABLE).all(axis=2)
                square[:] = self._transform.apply(Image.fromarray(square))
                if damaged is not None:
                    square[damaged] = UNREADABLE
            return squares, intact

        return convert
