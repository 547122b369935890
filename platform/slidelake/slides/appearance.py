"""What each small cell of an overview looks like: how much light it absorbs, in what colour, and with what texture."""

import functools
from dataclasses import dataclass

import cv2
import numpy as np

from slidelake.slides import masks
from slidelake.slides.overview import OVERVIEW_MPP

CELL_PX = 2
CELL_UM = CELL_PX * OVERVIEW_MPP
CELLS_PER_MM2 = (1000 / CELL_UM) ** 2

TINTED = 0.06  # an optical density that is more than glass varies by
DENSE = 0.15  # an optical density that is enough to have a hue

_SAMPLES = 40_000
_USUAL_GLASS = 243
_DARKEST_GLASS = 150  # this and the rest are grey levels
_GLASS_TINT = 35
_GLASS_DETAIL = 1.5
_BLANK = 253  # what a scanner has not scanned, it fills with white
_NEARLY_BLANK = 250


@dataclass(frozen=True)
class Appearance:
    """The colour and texture of an overview. Each array but `glass` has a value for each cell."""

    red: np.ndarray
    green: np.ndarray
    blue: np.ndarray  # Optical densities over the glass's. Those of a stain and of the ink above it add up.
    detail: np.ndarray
    """Grey levels of fine texture, in the direction that has least. A line or an edge has none along itself."""
    lines: np.ndarray  # The same, in the direction that has most.
    colours: np.ndarray  # RGB, as scanned.
    glass: np.ndarray  # The RGB of bare glass.
    noise: float  # The `detail` of bare glass.

    @functools.cached_property
    def density(self) -> np.ndarray:
        """The optical density in the channel that absorbs most."""
        return np.maximum(np.maximum(self.red, self.green), self.blue)

    @functools.cached_property
    def chroma(self) -> np.ndarray:
        """The difference in optical density between the channels that absorb most and least."""
        return self.density - np.minimum(np.minimum(self.red, self.green), self.blue)

    @functools.cached_property
    def pink_or_purple(self) -> np.ndarray:
        """The cells with the hues of haematoxylin and eosin, which absorb green most."""
        return (self.green > self.blue) & (self.green > 0.75 * self.red)

    @functools.cached_property
    def grain(self) -> np.ndarray:
        """Detail for each unit of density. A stain adds both. Ink adds density, and dims the detail below it."""
        return self.detail / np.maximum(self.density, 0.01)

    @functools.cached_property
    def coarse_detail(self) -> np.ndarray:
        """`detail` at half the magnification, which tissue has even when it is out of focus."""
        detail, _ = _texture(_in_whole_cells(self.colours))
        return cv2.resize(detail, self.detail.shape[::-1])

    def median_colour(self, mask: np.ndarray) -> tuple[int, int, int] | None:
        """Return the median RGB of the masked cells, as if the glass were white."""
        if not mask.any():
            return None
        colours = sample(self.colours)[sample(mask)]
        if len(colours) < 100:
            colours = self.colours[mask]
        red, green, blue = np.minimum(255, np.rint(255 * np.median(colours, axis=0) / self.glass)).astype(int).tolist()
        return red, green, blue


def cells(micrometres: float) -> int:
    """Return the odd number of cells that is about so wide."""
    return int(micrometres / CELL_UM) // 2 * 2 + 1


def sample(values: np.ndarray) -> np.ndarray:
    """Take enough cells, evenly spread, for a statistic of the whole slide."""
    step = max(1, round((values.shape[0] * values.shape[1] / _SAMPLES) ** 0.5))
    return values[::step, ::step]


def measure_appearance(overview: np.ndarray) -> Appearance:
    """Measure each cell of an RGB overview at `OVERVIEW_MPP`."""
    overview = _in_whole_cells(overview)
    detail, lines = _texture(overview)
    colours = _to_cells(overview)
    # The last row and column lie partly beyond the slide.
    inside = np.s_[: max(1, detail.shape[0] - 1), : max(1, detail.shape[1] - 1)]
    glass, noise = _find_glass(sample(colours[inside]), sample(detail[inside]))
    light = np.maximum(np.arange(256), 4)  # below that, a scanner sees only its own stray light
    red, green, blue = (
        cv2.LUT(channel, np.log(level / light).astype(np.float32))
        for channel, level in zip(cv2.split(colours), glass, strict=True)
    )
    return Appearance(red, green, blue, detail, lines, colours, glass, noise)


def _in_whole_cells(pixels: np.ndarray) -> np.ndarray:
    height, width = pixels.shape[:2]
    if height % CELL_PX or width % CELL_PX:
        return cv2.copyMakeBorder(pixels, 0, -height % CELL_PX, 0, -width % CELL_PX, cv2.BORDER_REPLICATE)
    return pixels


def _to_cells(pixels: np.ndarray) -> np.ndarray:
    return cv2.resize(pixels, None, fx=1 / CELL_PX, fy=1 / CELL_PX, interpolation=cv2.INTER_AREA)


def to_pixels(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Enlarge a mask of cells to an overview of this shape."""
    enlarged = cv2.resize(mask.view(np.uint8), None, fx=CELL_PX, fy=CELL_PX, interpolation=cv2.INTER_NEAREST)
    return np.ascontiguousarray(enlarged[: shape[0], : shape[1]]).view(bool)


def _texture(overview: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Measure how far each pixel is from the mean of two opposite neighbours: least and most of four directions."""
    red, green, blue = cv2.split(overview)
    darkest = cv2.min(cv2.min(red, green), blue)
    height, width = darkest.shape
    padded = cv2.copyMakeBorder(darkest, 1, 1, 1, 1, cv2.BORDER_REFLECT_101)
    directions = []
    for y, x in [(0, 0), (0, 1), (0, 2), (1, 0)]:
        before = padded[y : y + height, x : x + width]
        after = padded[2 - y : 2 - y + height, 2 - x : 2 - x + width]
        # Quarters of a grey level: the walls of fat cells are that faint, and 8 bits are fast.
        steps = cv2.absdiff(darkest, cv2.addWeighted(before, 0.5, after, 0.5, 0))
        directions.append(cv2.blur(_to_cells(cv2.convertScaleAbs(steps, alpha=4)), (3, 3)))
    least, most = (functools.reduce(choose, directions) for choose in (np.minimum, np.maximum))
    return least * np.float32(0.25), most * np.float32(0.25)


def _find_glass(colours: np.ndarray, detail: np.ndarray) -> tuple[np.ndarray, float]:
    """Find the colour and the noise of bare glass, which scanners render anything from white to a tinted grey."""
    darkest = colours.min(axis=2)
    white = darkest >= _BLANK
    pale = (darkest > _DARKEST_GLASS) & (np.ptp(colours, axis=2) < _GLASS_TINT) & ~white
    if pale.mean() < 0.01:
        return np.full(3, 255.0 if white.any() else _USUAL_GLASS), 0.0
    # White is what was not scanned, unless it comes right up to the tissue and what is pale has texture.
    beside_tissue = masks.dilated(detail > _GLASS_DETAIL, 3) & (white | (pale & (detail <= _GLASS_DETAIL)))
    white_beside_tissue = np.count_nonzero(beside_tissue & white) > 0.4 * np.count_nonzero(beside_tissue)
    if white_beside_tissue and np.quantile(detail[pale], 0.25) > 0.5:
        return np.full(3, 255.0), 0.0
    noise = float(np.quantile(detail[pale], 0.1))
    smooth = pale & (detail <= 2 * noise + 0.25)
    # Glass ends in a step where the scan ends. What fades into white is a faint section, on glass that is clipped.
    if white.mean() > pale.mean() and np.quantile(darkest[smooth], 0.9) >= _NEARLY_BLANK:
        return np.full(3, 255.0), 0.0
    glass = np.median(colours[smooth], axis=0)
    # Where there is no glass, that was pale tissue or a smudge. Tissue is never brighter than its glass.
    textured = colours[(detail > np.clip(3 * noise, _GLASS_DETAIL, 3 * _GLASS_DETAIL)) & ~white]
    if len(textured) and (brightest := np.quantile(textured, 0.9, axis=0)).min() > glass.min() + 3:
        glass = np.full(3, brightest.max())
    return glass, noise
