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
_BAR_PX, _FONT_PX, _GAP_PX, _FOOT_PX = 420, 20, 16, 120
_OPACITY = 0.65
_PATCH_GREY = 215
_MOST_ATTENTION = 4


@dataclass(frozen=True)
class Layout:
    corners: np.ndarray
    extent: float
    microns: float | None
    """Per unit of `corners`."""


@dataclass(frozen=True)
class Panel:
    values: np.ndarray
    """One for each patch."""
    label: str
    scale: ScalarMappable


def rasterise(layout: Layout, values: np.ndarray, canvas: Overview) -> np.ma.MaskedArray:
    """At each of the canvas's pixels, the mean of the patches that cover it."""
    sums, counts = np.zeros((2, *canvas.pixels.shape[:2]))
    low, high = canvas.locate(layout.corners), canvas.locate(layout.corners + layout.extent)
    for (left, top), (right, bottom), value in zip(
        low.tolist(), np.maximum(high, low + 1).tolist(), values, strict=True
    ):
        sums[top:bottom, left:right] += value
        counts[top:bottom, left:right] += 1
    return np.ma.masked_array(sums / np.maximum(counts, 1), counts == 0)


def plain_canvas(layout: Layout) -> Overview:
    """In place of a slide that cannot be read: its patches in grey, on white."""
    origin = layout.corners.min(axis=0)
    size = layout.corners.max(axis=0) + layout.extent - origin
    across, down = np.ceil(size / (downsample := size.max() / LONGEST_PX)).astype(int)
    canvas = Overview(
        np.full((down, across, 3), 255, np.uint8), np.zeros((down, across), bool), tuple(origin), downsample
    )
    canvas.pixels[~np.ma.getmaskarray(rasterise(layout, np.zeros(len(layout.corners)), canvas))] = _PATCH_GREY
    return canvas


def draw_heatmap(canvas: Overview, layout: Layout, panels: Sequence[Panel]) -> Image.Image:
    """The slide with its scale bar, then the slide under each panel's colours.

    With Pillow, since Matplotlib's axes take longer to draw than a GPU takes to embed the slide.
    """
    zoom = LONGEST_PX / max(canvas.pixels.shape[:2])  # a small slide is enlarged
    height, width = (max(1, round(side * zoom)) for side in canvas.pixels.shape[:2])
    column = max(width, _BAR_PX + 2 * _FONT_PX) + _GAP_PX
    picture = Image.new("RGB", (column * (1 + len(panels)), height + _FOOT_PX), "white")
    pen, bars = ImageDraw.Draw(picture), height + 2 * _GAP_PX
    pen.font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), _FONT_PX)
    for number, pixels in enumerate([canvas.pixels, *(tint(canvas, layout, panel) for panel in panels)]):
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
    (low, high), left, bottom = panel.scale.get_clim(), middle - _BAR_PX // 2, top + _FONT_PX
    for x, colour in enumerate(panel.scale.to_rgba(np.linspace(low, high, _BAR_PX), bytes=True).tolist(), left):
        pen.line((x, top, x, bottom), tuple(colour))
    for tick in MaxNLocator(5).tick_values(low, high):
        if low <= tick <= high:
            x = left + round((tick - low) / (high - low) * (_BAR_PX - 1))
            pen.line((x, bottom, x, bottom + 4), "black")
            pen.text((x, bottom + 6), f"{round(tick, 12):.4g}", "black", anchor="ma")
    pen.text((middle, bottom + _FONT_PX + 14), panel.label, "black", anchor="ma")


def tint(canvas: Overview, layout: Layout, panel: Panel) -> np.ndarray:
    """The slide in grey, coloured where it has patches."""
    grid = rasterise(layout, panel.values, canvas)
    grey = cv2.cvtColor(cv2.cvtColor(canvas.pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    colours = np.ascontiguousarray(panel.scale.to_rgba(grid.data, bytes=True)[..., :3])
    return np.where(
        np.ma.getmaskarray(grid)[..., None], grey, cv2.addWeighted(colours, _OPACITY, grey, 1 - _OPACITY, 0)
    )


def score_scale(limits: tuple[float, float]) -> ScalarMappable:
    return ScalarMappable(Normalize(*limits), "RdYlBu_r")


def attention_scale() -> ScalarMappable:
    """The same for every patient, or attention that is all but even would look like a pattern."""
    return ScalarMappable(Normalize(0, _MOST_ATTENTION), "viridis")


def as_geojson(layout: Layout, scene: Bounds | None, scores: Panel, attention: np.ndarray) -> dict[str, Any]:
    """A scene's patches, in level-0 pixels from its corner, because QuPath crops a slide to the scanned area."""
    origin = scene[:2] if scene else (0, 0)
    middles = layout.corners - origin + layout.extent / 2
    own = ((middles >= 0) & (middles < scene[2:])).all(axis=1) if scene else slice(None)
    colours = scores.scale.to_rgba(scores.values[own], bytes=True)[:, :3].tolist()
    square = layout.extent * np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
    outlines = ((layout.corners[own] - origin)[:, None] + square).tolist()
    measured = zip(outlines, colours, scores.values[own].tolist(), attention[own].tolist(), strict=True)
    tiles = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [outline]},
            "properties": {
                "objectType": "tile",
                "color": colour,
                "measurements": {"score": score, "attention": weight},
            },
        }
        for outline, colour, score, weight in measured
    ]
    return {"type": "FeatureCollection", "origin": list(origin), "features": tiles}
