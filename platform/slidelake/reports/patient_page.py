"""A patient's folder: a page and, for each slide, a heatmap, its top patches and GeoJSON."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from slidelake._util.outputs import file_name, replacing
from slidelake.data.store.vectors import as_corners
from slidelake.errors import SlideError
from slidelake.reports import heatmap
from slidelake.reports.contact_sheet import COLUMNS, contact_sheet, cut_patch, open_unchanged
from slidelake.reports.html import Headline, inline_picture, number, render
from slidelake.slides.layer import Bounds
from slidelake.slides.overview import read_overview
from slidelake.slides.slide import Slide

PLACE_COLUMNS = ["x", "y", "extent", "x_um", "y_um"]
_SHOWN_APART = ("patient", "prediction", "low", "high", "unfamiliar", "novelty", "trained_on", "slides_left_out")
_COMPARISONS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


class ScoredSlide(NamedTuple):
    """A row of the lake's `slides`, with the `PLACE_COLUMNS`, score and attention of each of its patches."""

    row: Mapping[str, Any]
    places: pa.Table
    scores: np.ndarray
    attention: np.ndarray


def write_patient(
    folder: Path, card: Any, row: Mapping[str, Any], headline: Headline, slides: Sequence[ScoredSlide]
) -> None:
    """Write a patient's page and pictures. `card` is the model's, and `row` is from the table of scores."""
    score_scale = heatmap.score_scale(headline.limits)
    attends = not all(np.allclose(slide.attention, 1, atol=1e-4) for slide in slides)
    shown = []
    for slide in slides:
        panels = [heatmap.Panel(slide.scores, f"{headline.label}, from each patch alone", score_scale)]
        if attends:
            panels.append(heatmap.Panel(slide.attention, "Attention (1 is an even share)", heatmap.ATTENTION_SCALE))
        shown.append(_write_slide(folder, slide, panels))
    page = render(
        "patient.html",
        title=f"Patient {row['patient']}",
        card=card,
        row=row,
        headline=headline,
        details=dict(_details(row, thresholds=card.task.kind == "regression")),
        slides=shown,
        attends=attends,
    )
    with replacing(folder / "index.html") as draft:
        draft.write_text(page, "utf-8")


def _details(row: Mapping[str, Any], *, thresholds: bool) -> Iterator[tuple[str, str]]:
    for column, value in row.items():
        if column not in _SHOWN_APART and not column.startswith(("low_", "high_")):
            text = number(value) if isinstance(value, float) else str(value)
            if f"low_{column}" in row:
                text += f" (90% interval {number(row[f'low_{column}'])} to {number(row[f'high_{column}'])})"
            yield _in_words(column, thresholds=thresholds), text


def _in_words(column: str, *, thresholds: bool) -> str:
    kind, _, name = column.partition("_")
    if thresholds and name:
        found = re.fullmatch(r"(gt|ge|lt|le)(.+)", name)
        threshold = f"{_COMPARISONS[found[1]]} {found[2]}" if found else f"the {name}"
        return f"Class at {threshold}" if kind == "class" else f"Probability of being positive at {threshold}"
    words = re.sub(r"^probability_event_by_", "Probability of an event by ", column)
    words = re.sub(r"^probability_", "Probability of ", words)
    return words[0].upper() + words[1:]


def _write_slide(folder: Path, scored: ScoredSlide, panels: list[heatmap.Panel]) -> dict[str, str | None]:
    """Write a slide's pictures and GeoJSON, and return what the page shows of it."""
    row = scored.row
    pixels = as_corners(scored.places, "x", "y")
    shown: dict[str, str | None] = {"name": row["slide"], "heatmap": None, "top": None, "note": None}
    if (corners := as_corners(scored.places, "x_um", "y_um") if pixels is None else pixels) is None:
        return shown | {"note": "Its vectors came without coordinates, so there is no heatmap."}
    extent = scored.places["extent"][0].as_py() or _spacing(corners)
    layout = heatmap.Layout(corners, extent, 1 if pixels is None else row["mpp"])
    pictures = {}
    try:
        if pixels is None or not row["uri"]:
            raise SlideError("only its vectors were imported, not the slide")
        with open_unchanged(row) as slide:
            canvas = read_overview(slide, row["mpp"], at_mpp=max(slide.bounds[2:]) * row["mpp"] / heatmap.LONGEST_PX)
            pictures["top"] = _top_patches(slide, layout, scored, attends=len(panels) > 1)
        scenes: Sequence[Bounds | None] = [scene.bounds for scene in slide.scenes]
    except (SlideError, OSError) as error:
        canvas = heatmap.plain_canvas(layout)
        scenes = [None]
        shown["note"] = f"The tissue is not shown: {error}."
    pictures["heatmap"] = heatmap.draw_heatmap(canvas, layout, panels)
    stem = file_name(row["slide"])
    for kind, picture in pictures.items():
        with replacing(folder / f"{stem}.{kind}.png") as draft:
            picture.save(draft, compress_level=1)
    if pixels is not None:
        for ordinal, bounds in enumerate(scenes, 1):  # QuPath opens each scene as an image of its own
            name = f"{stem}.scene-{ordinal}.geojson" if len(scenes) > 1 else f"{stem}.geojson"
            with replacing(folder / name) as draft:
                draft.write_text(json.dumps(heatmap.as_geojson(layout, bounds, panels[0], scored.attention)))
    return shown | {kind: inline_picture(picture) for kind, picture in pictures.items()}


def _spacing(corners: np.ndarray) -> float:
    """Estimate a patch's side, where its file did not say, from the usual step to the next patch in its row."""
    steps = np.diff(corners[np.lexsort(corners.T)], axis=0)
    along = steps[(steps[:, 1] == 0) & (steps[:, 0] > 0), 0]
    return float(np.median(along)) if len(along) else 256.0


def _top_patches(slide: Slide, layout: heatmap.Layout, scored: ScoredSlide, *, attends: bool) -> Image.Image:
    """Draw a row of patches each for the highest scores, the lowest scores and the most attention."""
    rankings = {"Highest score": (scored.scores, -1), "Lowest score": (scored.scores, 1)}
    rankings |= {"Most attention": (scored.attention, -1)} if attends else {}
    patches = []
    for why, (values, sign) in rankings.items():
        for patch in np.argsort(sign * values, kind="stable")[:COLUMNS]:
            x, y = layout.corners[patch]
            caption = f"{why}: {number(float(values[patch]))}\nx {x:,}, y {y:,}"
            patches.append((cut_patch(slide, x, y, round(layout.extent)), caption))
    return contact_sheet(patches, columns=len(patches) // len(rankings))
