"""Patches' scores and attention, over the slide and as GeoJSON."""

from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from slidelake.slides.overview import Overview

LONGEST_PX = 1000
_SCORE_COLOURS, _ATTENTION_COLOURS = "RdYlBu_r", "viridis"


@dataclass(frozen=True)
class Layout:
    corners: np.ndarray
    extent: float
    microns: float | None
    """Per unit of `corners`."""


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


def draw_heatmap(canvas: Overview, layout: Layout, scores: np.ndarray, attention: np.ndarray, meaning: str) -> Figure:
    down, across = canvas.pixels.shape[:2]
    # Fixed places: a layout engine would draw everything twice.
    side = 4.6 * min(1.6, down / across)
    figure = Figure(figsize=(14.4, height := side + 0.85), dpi=100)
    panels = [
        (None, "", ""),
        (scores, f"{meaning}, from each patch alone", _SCORE_COLOURS),
        (attention, "Attention (1 is an even share)", _ATTENTION_COLOURS),
    ]
    for number, (values, label, colours) in enumerate(panels):
        left = (number + 0.02) / 3
        axes = figure.add_axes((left, 0.8 / height, 0.96 / 3, side / height), xticks=[], yticks=[])
        if values is None:
            axes.imshow(canvas.pixels)
            if layout.microns:
                _scale_bar(axes, layout.microns * canvas.downsample, across, down)
            continue
        scale, grid = _colour_scale(values, colours), rasterise(layout, values, canvas)
        grey = canvas.pixels.mean(axis=2, keepdims=True)
        tinted = 0.35 * grey + 0.65 * scale.to_rgba(grid.data, bytes=True)[..., :3]
        axes.imshow(np.where(grid.mask[..., None], grey, tinted).astype(np.uint8))
        bar = figure.add_axes((left + 0.03, 0.55 / height, 0.26, 0.15 / height))
        figure.colorbar(scale, cax=bar, orientation="horizontal").set_label(label, parse_math=False)
    return figure


def _colour_scale(values: np.ndarray, colours: str) -> Any:
    low, high = np.percentile(values, [1, 99])
    spare = max(0.0, 0.01 * max(abs(low), abs(high), 1e-6) - (high - low)) / 2  # or rounding would look like a pattern
    return matplotlib.cm.ScalarMappable(matplotlib.colors.Normalize(low - spare, high + spare), colours)


def _scale_bar(axes: Axes, microns_per_pixel: float, across: int, down: int) -> None:
    lengths = np.outer(10.0 ** np.arange(6), [1, 2, 5]).ravel()
    length = lengths[max(0, np.searchsorted(lengths, across * microns_per_pixel / 4) - 1)]
    left, level = 0.04 * across, 0.96 * down
    axes.plot([left, left + length / microns_per_pixel], [level, level], "k", linewidth=4, solid_capstyle="butt")
    label = f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
    axes.annotate(label, (left, level), (2, 8), textcoords="offset points", backgroundcolor="#ffffffc0")


def as_geojson(layout: Layout, origin: tuple[int, int], scores: np.ndarray, attention: np.ndarray) -> dict[str, Any]:
    """Level-0 pixels from the scanned area's `origin`, because QuPath crops a slide to that area."""
    colours = _colour_scale(scores, _SCORE_COLOURS).to_rgba(scores, bytes=True)[:, :3].tolist()
    outlines = (
        (layout.corners - origin)[:, None] + layout.extent * np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
    ).tolist()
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
        for outline, colour, score, weight in zip(outlines, colours, scores.tolist(), attention.tolist(), strict=True)
    ]
    return {"type": "FeatureCollection", "origin": list(origin), "features": tiles}
