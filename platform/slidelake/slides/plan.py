"""Choosing a slide's patches, in micrometres, reading them, and drawing what was chosen."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np
from PIL import Image

from slidelake.errors import SlideError
from slidelake.slides.layer import UNREADABLE, Layer
from slidelake.slides.overview import Mapper, Overview, read_overview
from slidelake.slides.quality import SlideQuality, measure_quality, measure_sharpness
from slidelake.slides.recipe import Tiling
from slidelake.slides.slide import Slide
from slidelake.slides.tissue import segment

MAX_PATCHES = 5_000_000
_MAX_ENLARGEMENT = 1.5
_OPTICAL_LIMIT_MPP = 0.6  # a scanner's lens passes little that is finer
_MAX_INK = 0.1
_CHUNK_BYTES = 6 << 20
_SMALLEST_PX = 1000
_LARGEST_PX = 3000
_TISSUE_COLOUR = (0, 170, 0)
_INK_COLOUR = (255, 170, 0)
_PATCH_COLOUR = (20, 20, 20)


@dataclass(frozen=True)
class Chunk:
    """Consecutive patches as they are stored, not yet resized, and the counts of those that were left out."""

    corners: np.ndarray
    pixels: np.ndarray
    tissue_shares: np.ndarray
    sharpness: np.ndarray
    unreadable: int
    background: int


@dataclass(frozen=True)
class Plan:
    """The patches that a tiling keeps of one slide, and the layer to read them from."""

    tiling: Tiling
    corners: np.ndarray  # Level-0 (x, y) of each patch's top left, row by row.
    extent: int  # The side of a patch, in level-0 pixels.
    layer: Layer
    overview: Overview
    tissue: np.ndarray  # The overview's pixels that the recipe takes for tissue.
    ink: np.ndarray
    tissue_shares: np.ndarray  # Each patch's share of tissue, by the default filter.
    quality: SlideQuality

    @property
    def side(self) -> int:
        """The side of a patch, in pixels of the layer."""
        return round(self.extent / self.layer.downsample)

    def sampled(self, count: int) -> "Plan":
        """Return the plan with at most `count` of its patches, evenly spread."""
        step = max(1, math.ceil(len(self.corners) / count))
        return replace(self, corners=self.corners[::step], tissue_shares=self.tissue_shares[::step])

    def runs(self) -> list[slice]:
        """Divide the patches into runs of a few megabytes, each of which is read as one chunk."""
        length = max(1, _CHUNK_BYTES // (3 * self.side**2))
        return [slice(start, start + length) for start in range(0, len(self.corners), length)]


class PatchReader:
    """Reads each of a plan's runs once, from any thread."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._cut = plan.layer.cutter(plan.corners, plan.side)

    def __call__(self, run: slice) -> Chunk:
        """Read one run, leaving out the patches that are damaged or have too few edges."""
        tiling = self._plan.tiling
        pixels, intact = self._cut(run)
        keep = intact
        if tiling.min_edges:
            keep = intact & [_edge_share(patch, tiling.patch_px) >= tiling.min_edges for patch in pixels]
        pixels = pixels if keep.all() else pixels[keep]
        return Chunk(
            corners=self._plan.corners[run][keep],
            pixels=pixels,
            tissue_shares=self._plan.tissue_shares[run][keep],
            sharpness=measure_sharpness(pixels, tiling.patch_px),
            unreadable=int((~intact).sum()),
            background=int((intact & ~keep).sum()),
        )


def plan_patches(slide: Slide, mpp: float, tiling: Tiling, mapper: Mapper = map) -> Plan:
    """Find the tissue of a slide at `mpp` µm/px, and lay patches over it. `mapper` may read in threads."""
    if mpp > tiling.mpp * _MAX_ENLARGEMENT:
        raise SlideError(
            f"at {mpp:.4g} µm/px it is too coarse for patches at {tiling.mpp:.4g}. "
            "Use a finer scan, or a recipe with a larger mpp"
        )
    slide = slide.in_srgb() if tiling.icc else slide
    layer = _choose_layer(slide, mpp, tiling.mpp)
    # Whole pixels of a layer that is reduced by a power of two, so that no patch starts between two of them.
    unit = 2 ** round(math.log2(layer.downsample))
    extent = unit * round(tiling.patch_px * tiling.mpp / mpp / unit)
    corners = _grid(slide, extent, stride=unit * max(1, round(extent * (1 - tiling.overlap) / unit)))
    # A level's downsample may be 3.9998: name the level-0 pixel at which the level's pixel really starts.
    corners = np.rint(np.rint(corners / layer.downsample) * layer.downsample).astype(np.int64)
    overview = read_overview(slide, mpp, mapper)
    masks = segment(overview.pixels, tiling)
    # What cannot be read may be tissue: it stays in the plan, so that it is counted as lost.
    keep = _mask_share(masks.kept | overview.unreadable, overview, corners, extent) >= tiling.min_tissue
    if tiling.tissue == "stained" and masks.ink.any():
        keep &= _mask_share(masks.ink, overview, corners, extent) <= _MAX_INK
    corners = corners[keep]
    shares = _mask_share(masks.stained, overview, corners, extent).astype(np.float32)
    quality = measure_quality(masks, mpp * overview.downsample)
    return Plan(tiling, corners, extent, layer, overview, masks.kept, masks.ink, shares, quality)


def _choose_layer(slide: Slide, mpp: float, patch_mpp: float) -> Layer:
    """Choose the cheapest layer. A reduced decode aliases sharp detail, so it may skip only what is blurred anyway."""
    coarsest = max(_OPTICAL_LIMIT_MPP, 0.55 * patch_mpp)
    layers = slide.layers_for(patch_mpp / mpp)
    return next(layer for layer in layers if not layer.reduced or layer.downsample * mpp <= coarsest)


def _grid(slide: Slide, extent: int, *, stride: int) -> np.ndarray:
    """Return the corners of a grid over each scene, so that no patch straddles two."""
    grids = [
        (np.arange(left, left + width - extent + 1, stride), np.arange(top, top + height - extent + 1, stride))
        for _, (left, top, width, height) in slide.scenes
    ]
    if sum(len(xs) * len(ys) for xs, ys in grids) > MAX_PATCHES:
        raise SlideError(f"the recipe cuts it into more than {MAX_PATCHES:,} patches. Use larger ones or less overlap")
    return np.concatenate([np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2) for xs, ys in grids])


def _mask_share(mask: np.ndarray, overview: Overview, corners: np.ndarray, extent: int) -> np.ndarray:
    """Return how much of each patch the mask covers."""
    sums = cv2.integral(mask.view(np.uint8))
    low = np.minimum(overview.locate(corners), np.array(mask.shape[::-1]) - 1)
    high = np.maximum(overview.locate(corners + extent), low + 1)
    left, top = low.T
    right, bottom = high.T
    covered = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return covered / (high - low).prod(axis=1)


def _edge_share(patch: np.ndarray, patch_px: int) -> float:
    """Return the share of Canny edges. El Nahhas et al. (2025) take a patch with few for background."""
    luma = Image.fromarray(cv2.cvtColor(patch, cv2.COLOR_RGB2GRAY)).resize((patch_px, patch_px))
    return np.count_nonzero(cv2.Canny(np.asarray(luma), 40, 100)) / patch_px**2


def draw_plan(plan: Plan, kept: np.ndarray) -> Image.Image:
    """Draw the slide with tissue outlined in green, ink in orange, and a square at each of the `kept` corners."""
    overview = plan.overview
    longest = max(plan.tissue.shape)
    zoom = float(np.clip(longest, _SMALLEST_PX, _LARGEST_PX)) / longest
    pixels = overview.pixels.copy()
    pixels[overview.unreadable] = UNREADABLE
    canvas = cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
    squares = (np.stack([kept, kept + plan.extent], axis=1) - overview.origin) * zoom / overview.downsample
    for top_left, bottom_right in np.rint(squares).astype(int).tolist():
        cv2.rectangle(canvas, top_left, bottom_right, _PATCH_COLOUR)
    for mask, colour in [(plan.tissue, _TISSUE_COLOUR), (plan.ink, _INK_COLOUR)]:
        zoomed = cv2.resize(mask.view(np.uint8), canvas.shape[1::-1], interpolation=cv2.INTER_NEAREST)
        cv2.drawContours(canvas, cv2.findContours(zoomed, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], -1, colour, 2)
    return Image.fromarray(canvas)
