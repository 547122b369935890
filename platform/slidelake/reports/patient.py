"""A patient's folder: a page and, for each slide, a heatmap, its top patches and GeoJSON."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from slidelake import remote
from slidelake.errors import SlideError
from slidelake.outputs import file_name, replacing
from slidelake.reports import heatmap
from slidelake.reports.contact_sheet import COLUMNS, contact_sheet, cut_patch, require_unchanged
from slidelake.reports.page import inline_picture, number, render
from slidelake.slides.overview import read_overview
from slidelake.slides.slide import Slide, open_slide
from slidelake.store.vectors import as_corners

_IN_THE_HEADLINE = ("patient", "prediction", "low", "high", "unfamiliar", "trained_on", "slides_left_out")


def write_patient(
    folder: Path, card: Any, row: Mapping[str, Any], meaning: str, slides: Sequence[Sequence[Any]]
) -> None:
    """Each of `slides` is its row in the lake, its patches' places, and their evidence."""
    shown = [_write_slide(folder, slide, places, it.scores, it.attention, meaning) for slide, places, it in slides]
    score = row.get(f"probability_{meaning.removeprefix('Probability of ')}", row["prediction"])
    details = {name: value for name, value in row.items() if name not in _IN_THE_HEADLINE}
    page = render(
        "patient.html",
        title=row["patient"],
        card=card,
        row=row,
        score=score,
        meaning=meaning,
        details=details,
        slides=shown,
    )
    with replacing(folder / "index.html") as draft:
        draft.write_text(page, "utf-8")


def _write_slide(
    folder: Path, row: Mapping[str, Any], places: pa.Table, scores: np.ndarray, attention: np.ndarray, meaning: str
) -> dict[str, str | None]:
    shown: dict[str, str | None] = {"name": row["slide"], "heatmap": None, "top": None, "note": None}
    pixels, stem = as_corners(places, "x", "y"), file_name(row["slide"])
    if (corners := as_corners(places, "x_um", "y_um") if pixels is None else pixels) is None:
        return shown | {"note": "Its vectors came without coordinates, so there is no heatmap."}
    layout = heatmap.Layout(
        corners, places["extent"][0].as_py() or _spacing(corners), 1 if pixels is None else row["mpp"]
    )
    pictures = {}
    with ExitStack() as resources:
        try:
            if pixels is None or not row["uri"]:
                raise SlideError("only its vectors were imported, not the slide")
            slide = resources.enter_context(open_slide(path := resources.enter_context(remote.local_copy(row["uri"]))))
            require_unchanged(path, row)
            canvas = read_overview(slide, row["mpp"], at_mpp=max(slide.bounds[2:]) * row["mpp"] / heatmap.LONGEST_PX)
            pictures["top"] = _top_patches(slide, layout, scores, attention)
        except (SlideError, OSError) as error:
            canvas, slide, shown["note"] = heatmap.blank_canvas(layout), None, f"The tissue is not shown: {error}."  # type: ignore[assignment]
    drawn = FigureCanvasAgg(heatmap.draw_heatmap(canvas, layout, scores, attention, meaning))
    drawn.draw()
    pictures["heatmap"] = Image.fromarray(np.asarray(drawn.buffer_rgba())[..., :3])
    for kind, picture in pictures.items():
        with replacing(folder / f"{stem}.{kind}.png") as draft:
            picture.save(draft, compress_level=1)
    if pixels is not None:
        with replacing(folder / f"{stem}.geojson") as draft:
            draft.write_text(
                json.dumps(heatmap.as_geojson(layout, canvas.origin if slide else (0, 0), scores, attention))
            )
    return shown | {kind: inline_picture(picture) for kind, picture in pictures.items()}


def _spacing(corners: np.ndarray) -> float:
    """A patch's side, where its file did not say: the usual step to the next in its row."""
    steps = np.diff(corners[np.lexsort(corners.T)], axis=0)
    along = steps[(steps[:, 1] == 0) & (steps[:, 0] > 0), 0]
    return float(np.median(along)) if len(along) else 256.0


def _top_patches(slide: Slide, layout: heatmap.Layout, scores: np.ndarray, attention: np.ndarray) -> Image.Image:
    rankings = {"Highest score": -scores, "Lowest score": scores, "Most attention": -attention}
    return contact_sheet(
        [
            (
                cut_patch(slide, *layout.corners[at], round(layout.extent)),
                f"{why}\nscore {number(scores[at])}, attention {attention[at]:.1f}",
            )
            for why, ranking in rankings.items()
            for at in np.argsort(ranking, kind="stable")[:COLUMNS]
        ]
    )
