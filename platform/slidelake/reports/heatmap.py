"""Patches' scores and attention, over the slide and as GeoJSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageFont

from slidelake.slides.layer import Bounds
from slidelake.slides.overview import Overview

LONGEST_PX = 640
_BAR_PX = 420
_FONT_PX = 20
_GAP_PX = 16
_FOOT_PX = 120
_OPACITY = 0.65
_PATCH_GREY = 215

ATTENTION_SCALE = ScalarMappable(Normalize(0, 4), "viridis")  # fixed, or nearly even attention would look patterned


@dataclass(frozen=True)
class Layout:
    """Where a slide's patches are: their top-left corners (patches, 2), and their side in the same unit."""

    corners: np.ndarray
    extent: float
    microns: float | None  # per unit of `corners`


@dataclass(frozen=True)
class Panel:
    """One picture of a heatmap: a value for each patch, with its label and colour scale."""

    values: np.ndarray
    label: str
    scale: ScalarMappable


def rasterise(layout: Layout, values: np.ndarray, canvas: Overview) -> np.ma.MaskedArray:
    """Return, for each of the canvas's pixels, the mean value of the patches that cover it."""
    sums, counts = np.zeros((2, *canvas.pixels.shape[:2]))
    low = canvas.locate(layout.corners)
    high = np.maximum(canvas.locate(layout.corners + layout.extent), low + 1)
    for (left, top), (right, bottom), value in zip(low.tolist(), high.tolist(), values, strict=True):
        sums[top:bottom, left:right] += value
        counts[top:bottom, left:right] += 1
    return np.ma.masked_array(sums / np.maximum(counts, 1), counts == 0)


def plain_canvas(layout: Layout) -> Overview:
    """Draw the patches in grey on white, in place of a slide that cannot be read."""
    origin = layout.corners.min(axis=0)
    size = layout.corners.max(axis=0) + layout.extent - origin
    downsample = size.max() / LONGEST_PX
    across, down = np.ceil(size / downsample).astype(int)
    white = np.full((down, across, 3), 255, np.uint8)
    canvas = Overview(white, np.zeros((down, across), bool), tuple(origin), downsample)
    canvas.pixels[~np.ma.getmaskarray(rasterise(layout, np.zeros(len(layout.corners)), canvas))] = _PATCH_GREY
    return canvas


def draw_heatmap(canvas: Overview, layout: Layout, panels: Sequence[Panel]) -> Image.Image:
    """Draw the slide with its scale bar, and then the slide under each panel's colours.

    It uses Pillow, since Matplotlib's axes take longer to draw than a GPU takes to embed the slide.
    """
    zoom = LONGEST_PX / max(canvas.pixels.shape[:2])  # a small slide is enlarged
    height, width = (max(1, round(side * zoom)) for side in canvas.pixels.shape[:2])
    column = max(width, _BAR_PX + 2 * _FONT_PX) + _GAP_PX
    picture = Image.new("RGB", (column * (1 + len(panels)), height + _FOOT_PX), "white")
    bars = height + 2 * _GAP_PX
    pen = ImageDraw.Draw(picture)
    pen.font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), _FONT_PX)
    for number, pixels in enumerate([canvas.pixels, *(_tint(canvas, layout, panel) for panel in panels)]):
        left = number * column + (column - width) // 2
        picture.paste(Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST), (left, _GAP_PX))
        pen.rectangle((left - 1, _GAP_PX - 1, left + width, _GAP_PX + height), outline="grey")
    if layout.microns:
        _scale_bar(pen, column // 2, bars, layout.microns * canvas.downsample / zoom)
    for number, panel in enumerate(panels, 1):
        _colour_bar(pen, number * column + column // 2, bars, panel)
    return picture


def _scale_bar(pen: ImageDraw.ImageDraw, middle: int, top: int, microns_per_pixel: float) -> None:
    lengths = np.outer(10.0 ** np.arange(7), [1, 2, 5]).ravel()
    length = lengths[max(0, int(np.searchsorted(lengths, _BAR_PX * microns_per_pixel / 2)) - 1)]
    pixels = round(length / microns_per_pixel)
    pen.rectangle((left := middle - pixels // 2, top + 6, left + max(0, pixels - 1), top + 12), "black")
    label = f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
    pen.text((middle, top + _FONT_PX + 6), label, "black", anchor="ma")


def _colour_bar(pen: ImageDraw.ImageDraw, middle: int, top: int, panel: Panel) -> None:
    low, high = panel.scale.get_clim()
    left = middle - _BAR_PX // 2
    bottom = top + _FONT_PX
    for x, colour in enumerate(panel.scale.to_rgba(np.linspace(low, high, _BAR_PX), bytes=True).tolist(), left):
        pen.line((x, top, x, bottom), tuple(colour))
    for tick in MaxNLocator(5).tick_values(low, high):
        if low <= tick <= high:
            x = left + round((tick - low) / (high - low) * (_BAR_PX - 1))
            pen.line((x, bottom, x, bottom + 4), "black")
            pen.text((x, bottom + 6), f"{round(tick, 12):.4g}", "black", anchor="ma")
    pen.text((middle, bottom + _FONT_PX + 14), panel.label, "black", anchor="ma")


def _tint(canvas: Overview, layout: Layout, panel: Panel) -> np.ndarray:
    """Draw the slide in grey, coloured where it has patches."""
    grid = rasterise(layout, panel.values, canvas)
    grey = cv2.cvtColor(cv2.cvtColor(canvas.pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    colours = np.ascontiguousarray(panel.scale.to_rgba(grid.data, bytes=True)[..., :3])
    tinted = cv2.addWeighted(colours, _OPACITY, grey, 1 - _OPACITY, 0)
    return np.where(np.ma.getmaskarray(grid)[..., None], grey, tinted)


def score_scale(limits: tuple[float, float]) -> ScalarMappable:
    """Return the colours for scores, from blue to red between the limits."""
    return ScalarMappable(Normalize(*limits), "RdYlBu_r")


def as_geojson(layout: Layout, scene: Bounds | None, scores: Panel, attention: np.ndarray) -> dict[str, Any]:
    """Describe a scene's patches in level-0 pixels from its corner, as QuPath crops a slide to the scanned area."""
    origin = scene[:2] if scene else (0, 0)
    middles = layout.corners - origin + layout.extent / 2
    inside = ((middles >= 0) & (middles < scene[2:])).all(axis=1) if scene else slice(None)
    colours = scores.scale.to_rgba(scores.values[inside], bytes=True)[:, :3].tolist()
    square = layout.extent * np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
    outlines = ((layout.corners[inside] - origin)[:, None] + square).tolist()
    measured = zip(outlines, colours, scores.values[inside].tolist(), attention[inside].tolist(), strict=True)
    tiles = []
    for outline, colour, score, weight in measured:
        geometry = {"type": "Polygon", "coordinates": [outline]}
        properties = {"objectType": "tile", "color": colour, "measurements": {"score": score, "attention": weight}}
        tiles.append({"type": "Feature", "geometry": geometry, "properties": properties})
    return {"type": "FeatureCollection", "origin": list(origin), "features": tiles}
