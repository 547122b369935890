"""A synthetic 40× slide in JPEG tiles, laid out as a scanner's."""

from pathlib import Path

import cv2
import numpy as np
import simplejpeg
import tifffile

MPP = 0.25
_TILE, _OVERVIEW_FACTOR = 240, 16
_REPEAT = 8  # tiles, across and down
_HAEMATOXYLIN, _EOSIN = (0.65, 0.70, 0.29), (0.07, 0.99, 0.11)


def write_slide(path: Path, *, tiles: int) -> Path:
    """A square of so many tiles a side, all tissue."""
    texture = _texture(_REPEAT * _TILE)
    small = cv2.resize(texture, None, fx=1 / _OVERVIEW_FACTOR, fy=1 / _OVERVIEW_FACTOR, interpolation=cv2.INTER_AREA)
    with tifffile.TiffWriter(path) as tiff:
        _write_level(tiff, texture, tiles * _TILE)
        _write_level(tiff, np.tile(small, (2, 2, 1)), tiles * _TILE // _OVERVIEW_FACTOR)
    return path


def _texture(side: int) -> np.ndarray:
    random = np.random.default_rng(0)

    def noise(grain: int) -> np.ndarray:
        coarse = random.random((side // grain,) * 2, np.float32)
        return cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)[..., None]

    nuclei = np.clip(5 * noise(24) + 2 * noise(480) - 4.5, 0.05, 1.5) * (0.6 + 0.8 * noise(4))
    stroma = (0.2 + 0.7 * noise(320)) * (0.5 + 0.6 * noise(16) + 0.4 * noise(4))
    light = 245 * np.exp(-nuclei * _HAEMATOXYLIN - stroma * _EOSIN) + 20 * (noise(2) - 0.5)
    return light.clip(0, 255).astype(np.uint8)


def _write_level(tiff: tifffile.TiffWriter, texture: np.ndarray, side: int) -> None:
    period, count = len(texture) // _TILE, -(-side // _TILE)
    blocks = texture.reshape(period, _TILE, period, _TILE, 3).swapaxes(1, 2)
    encoded = [[simplejpeg.encode_jpeg(block.copy(), 80, colorsubsampling="420") for block in row] for row in blocks]
    tiff.write(
        (encoded[row % period][column % period] for row in range(count) for column in range(count)),
        shape=(side, side, 3),
        dtype="uint8",
        tile=(_TILE, _TILE),
        compression="jpeg",
        description=f"Aperio-like synthetic slide|MPP = {MPP}",
        metadata=None,
    )
