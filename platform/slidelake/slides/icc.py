"""Converting a scanner's own colours to sRGB, by the ICC profile in its file."""

import io

import numpy as np
from PIL import Image, ImageCms

from slidelake.errors import SlideError
from slidelake.slides.layer import UNREADABLE, Cutter, Layer


def to_srgb(profile: bytes) -> ImageCms.ImageCmsTransform:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(source))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent)
    except (OSError, ValueError, ImageCms.PyCMSError) as error:
        raise SlideError(f"its ICC profile cannot be used ({error}). Use a recipe without icc, or exclude it") from None


class SrgbLayer:
    def __init__(self, layer: Layer, transform: ImageCms.ImageCmsTransform) -> None:
        self.downsample = layer.downsample
        self.reduced = layer.reduced
        self._layer = layer
        self._transform = transform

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
