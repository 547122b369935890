"""PNG, JPEG and other plain pictures, which are read whole when their first pixel is needed."""

import threading
from contextlib import ExitStack
from pathlib import Path

import openslide
import PIL.Image

from slidelake.slides import scale
from slidelake.slides.image import Image, Pyramid, not_brightfield
from slidelake.slides.readers.refusal import refusing
from slidelake.slides.regions import RegionLayer


def open_picture(path: Path, resources: ExitStack, tagged: scale.Stated) -> list[Image]:
    """`tagged` is the scale in a TIFF's resolution tags."""
    picture = resources.enter_context(PIL.Image.open(path))
    lock = threading.Lock()
    if picture.mode not in ("RGB", "RGBA", "P"):
        raise not_brightfield()

    def loaded() -> openslide.ImageSlide:
        with lock, refusing():
            picture.load()
        return openslide.ImageSlide(picture)

    plane = Pyramid([RegionLayer(loaded, 0, 1.0)])
    stated = scale.stated_or(None, tagged)
    return [Image("image 1", picture.size, stated, [plane], lambda: picture.info.get("icc_profile"))]
