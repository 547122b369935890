"""Patches cut from their slides, side by side."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from slidelake._util import remote
from slidelake.errors import SlideError
from slidelake.slides import files
from slidelake.slides.slide import Slide, open_slide

SIDE = 176
COLUMNS = 6
_CAPTION = 46
_GAP = 6


def cut_patch(slide: Slide, x: int, y: int, extent: int) -> Image.Image:
    """Cut a square of `extent` level-0 pixels from a slide, and resize it to `SIDE`."""
    layer = slide.layers_for(extent / SIDE)[0]
    (pixels,), _ = layer.cutter(np.array([[x, y]]), round(extent / layer.downsample))(slice(None))
    return Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.LANCZOS)


def contact_sheet(patches: Sequence[tuple[Image.Image | None, str]], columns: int = COLUMNS) -> Image.Image:
    """Lay patches out in rows, each with a caption of up to two lines."""
    width = SIDE + _GAP
    height = SIDE + _CAPTION
    sheet = Image.new("RGB", (width * min(columns, len(patches)), height * -(-len(patches) // columns)), "white")
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(12)
    for number, (patch, caption) in enumerate(patches):
        left = number % columns * width
        top = number // columns * height
        sheet.paste(patch or Image.new("RGB", (SIDE, SIDE), "lightgrey"), (left, top))
        pen.text((left, top + SIDE + 2), "\n".join(line[:26] for line in caption.split("\n")), "black", font)
    return sheet


def hits_sheet(hits: Sequence[Mapping[str, Any]], slides: Mapping[tuple[str, str], Mapping[str, Any]]) -> Image.Image:
    """Draw the hits of a similarity search. One whose slide file cannot be found is grey."""
    patches: list[Image.Image | None] = [None] * len(hits)
    for key in {(hit["cohort"], hit["slide"]) for hit in hits if hit["extent"]}:
        if slides[key]["uri"] and remote.exists(slides[key]["uri"]):
            with open_unchanged(slides[key]) as slide:
                for number, hit in enumerate(hits):
                    if (hit["cohort"], hit["slide"]) == key and hit["extent"]:
                        patches[number] = cut_patch(slide, hit["x"], hit["y"], hit["extent"])
    captions = [f"{hit['slide']}\npatch {hit['patch']}, cosine {hit['similarity']:.3f}" for hit in hits]
    return contact_sheet(list(zip(patches, captions, strict=True)))


@contextmanager
def open_unchanged(row: Mapping[str, Any]) -> Iterator[Slide]:
    """Open the file of a row of `slides`, unless it has changed since it was embedded."""
    with remote.local_copy(row["uri"]) as path, open_slide(path) as slide:
        if files.content_digest(path) != row["digest"]:
            raise SlideError(f"{row['uri']} has changed since it was embedded. Run embed again")
        yield slide
