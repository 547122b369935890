"""Synthetic H&E-like slides, for the demo and for `doctor`."""

from pathlib import Path

import cv2
import numpy as np
import tifffile
from imagecodecs import jpeg8_encode

_GLASS = (244, 243, 246)
_STROMA = (232, 160, 196)
_CYTOPLASM = (196, 132, 188)
_HAEMATOXYLIN = (0.65, 0.70, 0.29)
_EOSIN = (0.07, 0.99, 0.11)
_COARSE = 8


def _field(random: np.random.Generator, side: int, cells: int) -> np.ndarray:
    """Draw smooth noise, with about `cells` hills across."""
    return cv2.resize(random.standard_normal((cells, cells), np.float32), (side, side), interpolation=cv2.INTER_CUBIC)


def draw_slide(random: np.random.Generator, tumour_share: float, side: int) -> np.ndarray:
    """Draw a round piece of stroma on glass, with a known share of crowded, dark "tumour", as (side, side, 3)."""
    small = side // _COARSE
    across, down = np.meshgrid(*[np.linspace(-1, 1, small)] * 2)
    tissue = np.hypot(across, down) + 0.07 * _field(random, small, 6) < 0.92
    relief = _field(random, small, 4)
    tumour = tissue & (relief >= np.quantile(relief[tissue], 1 - tumour_share))
    colours = np.where(tumour[..., None], _CYTOPLASM, _STROMA) + random.normal(0, 4, 3)  # each slide's own staining
    picture = cv2.resize(np.where(tissue[..., None], colours, _GLASS).astype(np.float32), (side, side))
    fibres = np.sin(14 * _field(random, side, side // 128)) + 0.6 * _field(random, side, side // 4)
    picture += (fibres * cv2.resize(np.where(tumour, 4, 13 * tissue).astype(np.float32), (side, side)))[..., None]
    canvas = picture.clip(0, 255).astype(np.uint8)
    for y, x in np.argwhere(random.random(tissue.shape) < np.where(tumour, 0.16, 0.018 * tissue)):
        radii = random.integers((7, 5), (12, 9)) if tumour[y, x] else random.integers((6, 2), (11, 4))
        centre = _COARSE * np.array([x, y]) + random.integers(_COARSE, size=2)
        shade = random.normal(0, 14) + np.array([92, 56, 140])
        cv2.ellipse(canvas, centre.tolist(), radii.tolist(), random.uniform(0, 180), 0, 360, shade.tolist(), -1)
    return cv2.GaussianBlur(canvas, (0, 0), 0.9)


def draw_texture(side: int) -> np.ndarray:
    """Draw tissue that fills the whole picture, with the fine grain of a 40× scan, as (side, side, 3)."""
    random = np.random.default_rng(0)

    def noise(grain: int) -> np.ndarray:
        coarse = random.random((side // grain,) * 2, np.float32)
        return cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)[..., None]

    nuclei = np.clip(5 * noise(24) + 2 * noise(480) - 4.5, 0.05, 1.5) * (0.6 + 0.8 * noise(4))
    stroma = (0.2 + 0.7 * noise(320)) * (0.5 + 0.6 * noise(16) + 0.4 * noise(4))
    light = 245 * np.exp(-nuclei * _HAEMATOXYLIN - stroma * _EOSIN) + 20 * (noise(2) - 0.5)
    return light.clip(0, 255).astype(np.uint8)


def write_slide(
    path: Path, pixels: np.ndarray, mpp: float = 0.5, *, tile: int = 256, side: int | None = None, quality: int = 85
) -> None:
    """Write a pyramidal, JPEG-tiled TIFF that OpenSlide reads as Aperio's.

    With `side`, the picture is repeated to fill a square of so many pixels. Repeated tiles are encoded only once.
    """
    with tifffile.TiffWriter(path) as tiff:
        for factor in (1, 16 if side else 4):
            level = cv2.resize(pixels, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
            height, width = (side // factor,) * 2 if side else level.shape[:2]
            padded = np.pad(level, [(0, tile), (0, tile), (0, 0)], "wrap" if side else "constant")
            rows, columns, _ = level.shape
            corners = [(y % rows, x % columns) for y in range(0, height, tile) for x in range(0, width, tile)]
            encoded = {(y, x): jpeg8_encode(padded[y : y + tile, x : x + tile], quality) for y, x in set(corners)}
            tiff.write(
                (bytes(encoded[corner]) for corner in corners),
                shape=(height, width, 3),
                dtype="uint8",
                tile=(tile, tile),
                compression="jpeg",
                description=f"Aperio-like synthetic slide|MPP = {mpp}",
                metadata=None,
            )
