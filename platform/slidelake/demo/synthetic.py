"""Synthetic H&E-like slides: stroma, with a known share of crowded, dark "tumour"."""

from pathlib import Path

import cv2
import numpy as np
import tifffile

MPP = 0.5
_GLASS, _STROMA, _CYTOPLASM = (244, 243, 246), (232, 160, 196), (196, 132, 188)
_COARSE = 8


def _field(random: np.random.Generator, side: int, cells: int) -> np.ndarray:
    """Smooth noise, with about `cells` hills across."""
    return cv2.resize(random.standard_normal((cells, cells), np.float32), (side, side), interpolation=cv2.INTER_CUBIC)


def draw_slide(random: np.random.Generator, tumour_share: float, side: int) -> np.ndarray:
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
        centre, shade = (
            _COARSE * np.array([x, y]) + random.integers(_COARSE, size=2),
            random.normal(0, 14) + np.array([92, 56, 140]),
        )
        cv2.ellipse(canvas, centre.tolist(), radii.tolist(), random.uniform(0, 180), 0, 360, shade.tolist(), -1)
    return cv2.GaussianBlur(canvas, (0, 0), 0.9)


def write_slide(path: Path, pixels: np.ndarray, mpp: float = MPP, *, tile: int = 256) -> None:
    """A pyramidal, JPEG-tiled TIFF that OpenSlide reads as Aperio's."""
    with tifffile.TiffWriter(path) as tiff:
        for factor in (1, 4):
            level = cv2.resize(pixels, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
            description = f"Aperio-like synthetic slide|MPP = {mpp}"
            tiff.write(
                level,
                tile=(tile, tile),
                compression="jpeg",
                compressionargs={"level": 85},
                description=description,
                metadata=None,
            )
