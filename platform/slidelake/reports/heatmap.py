"""Patches' scores and attention, over the slide and as GeoJSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from PIL import Image

from slidelake.slides.overview import Overview

LONGEST_PX = 800
_PANEL_IN, _GAP_IN, _OPACITY = 4.6, 0.2, 0.65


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


def blank_canvas(layout: Layout) -> Overview:
    origin = layout.corners.min(axis=0)
    size = layout.corners.max(axis=0) + layout.extent - origin
    across, down = np.ceil(size / (downsample := size.max() / LONGEST_PX)).astype(int)
    return Overview(
        np.full((down, across, 3), 255, np.uint8), np.zeros((down, across), bool), tuple(origin), downsample
    )


def draw_heatmap(canvas: Overview, layout: Layout, panels: Sequence[Panel]) -> Image.Image:
    """The slide with its scale bar, then the slide under each panel's colours."""
    down, across = canvas.pixels.shape[:2]
    # Fixed places, in inches: a layout engine would draw everything twice.
    side = _PANEL_IN * np.clip(down / across, 0.2, 1.6)
    width, height = (_PANEL_IN + _GAP_IN) * (1 + len(panels)), side + 0.85
    figure = Figure(figsize=(width, height), dpi=100)

    def add_axes(column: int, bottom: float, tall: float, inset: float = 0) -> Axes:
        left = column * (_PANEL_IN + _GAP_IN) + _GAP_IN / 2 + inset
        return figure.add_axes((left / width, bottom / height, (_PANEL_IN - 2 * inset) / width, tall / height))

    def show(column: int, pixels: np.ndarray) -> Axes:
        axes = add_axes(column, 0.8, side)
        axes.set(xticks=[], yticks=[])
        axes.imshow(pixels)
        return axes

    slide = show(0, canvas.pixels)
    if layout.microns:
        _scale_bar(slide, layout.microns * canvas.downsample, across, down)
    for column, panel in enumerate(panels, 1):
        show(column, tint(canvas, layout, panel))
        bar = figure.colorbar(panel.scale, cax=add_axes(column, 0.55, 0.15, inset=0.4), orientation="horizontal")
        bar.set_label(panel.label, parse_math=False)
    drawn = FigureCanvasAgg(figure)
    drawn.draw()
    return Image.fromarray(np.asarray(drawn.buffer_rgba())[..., :3])


def tint(canvas: Overview, layout: Layout, panel: Panel) -> np.ndarray:
    """The slide in grey, coloured where it has patches."""
    grid = rasterise(layout, panel.values, canvas)
    grey = cv2.cvtColor(cv2.cvtColor(canvas.pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    colours = np.ascontiguousarray(panel.scale.to_rgba(grid.data, bytes=True)[..., :3])
    return np.where(grid.mask[..., None], grey, cv2.addWeighted(colours, _OPACITY, grey, 1 - _OPACITY, 0))


def score_scale(scores: np.ndarray, limits: tuple[float, float] | None) -> ScalarMappable:
    return ScalarMappable(Normalize(*(limits or _usual_range(scores))), "RdYlBu_r")


def attention_scale(attention: np.ndarray) -> ScalarMappable:
    return ScalarMappable(Normalize(*_usual_range(attention)), "viridis")


def _usual_range(values: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(values, [1, 99])
    spare = max(0.0, 0.01 * max(abs(low), abs(high), 1e-6) - (high - low)) / 2  # or rounding would look like a pattern
    return low - spare, high + spare


def _scale_bar(axes: Axes, microns_per_pixel: float, across: int, down: int) -> None:
    lengths = np.outer(10.0 ** np.arange(6), [1, 2, 5]).ravel()
    length = lengths[max(0, np.searchsorted(lengths, across * microns_per_pixel / 4) - 1)]
    left, level = 0.04 * across, 0.96 * down
    axes.plot([left, left + length / microns_per_pixel], [level, level], "k", linewidth=4, solid_capstyle="butt")
    label = f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
    axes.annotate(label, (left, level), (2, 8), textcoords="offset points", backgroundcolor="#ffffffc0")


def as_geojson(layout: Layout, origin: tuple[int, int], scores: Panel, attention: np.ndarray) -> dict[str, Any]:
    """Level-0 pixels from the scanned area's `origin`, because QuPath crops a slide to that area."""
    colours = scores.scale.to_rgba(scores.values, bytes=True)[:, :3].tolist()
    square = layout.extent * np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
    outlines = ((layout.corners - origin)[:, None] + square).tolist()
    measured = zip(outlines, colours, scores.values.tolist(), attention.tolist(), strict=True)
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
