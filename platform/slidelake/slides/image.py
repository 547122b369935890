"""One image of a file, as a reader finds it: a scene of the scan, or perhaps a label or an overview."""

from collections.abc import Callable
from dataclasses import dataclass, field

from slidelake.errors import SlideError
from slidelake.slides.layer import Bounds, Layer, Size
from slidelake.slides.scale import Stated


@dataclass(eq=False)
class Pyramid:
    """One focal plane of an image."""

    layers: list[Layer]
    corrections: list[str] = field(default_factory=list)
    """Where the file's own description of its pixels was found to be wrong."""


@dataclass(eq=False)
class Image:
    """One image of a file. Its size is in level-0 pixels, and it has a pyramid for each focal plane."""

    name: str
    size: Size
    stated_mpp: Stated
    planes: list[Pyramid]  # There are none if it is not a brightfield RGB image.
    icc_profile: Callable[[], bytes | None] = lambda: None
    scanned: Bounds | None = None  # The scanned area, where that is not the whole image.
    notes: list[str] = field(default_factory=list)
    stored_as_label: bool = False
    """Whether the way in which it is stored shows it to be a label or the like, whatever its name and scale."""

    @property
    def bounds(self) -> Bounds:
        """The scanned area, which by default is the whole image."""
        return self.scanned or (0, 0, *self.size)

    @property
    def pixels(self) -> int:
        """The number of pixels at level 0."""
        return self.size[0] * self.size[1]


class UnusualLayoutError(Exception):
    """Raised by one of our readers for a file that it leaves to a more general library."""


def not_brightfield() -> SlideError:
    """Return the error for an image that is not 8-bit RGB, such as a fluorescence scan."""
    return SlideError("it is not an 8-bit RGB image. Export the brightfield image as RGB")
