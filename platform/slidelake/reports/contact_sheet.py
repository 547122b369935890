"""Patches cut from their slides, side by side."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from slidelake._util import remote
from slidelake.errors import SlideError
from slidelake.slides import files
from slidelake.slides.slide import Slide, open_slide

SIDE, COLUMNS = 176, 6
_CAPTION, _GAP = 46, 6


def cut_patch(slide: Slide, x: int, y: int, extent: int) -> Image.Image:
    layer = slide.layers_for(extent / SIDE)[0]
    (pixels,), _ = layer.cutter(np.array([[x, y]]), round(extent / layer.downsample))(slice(None))
    return Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.LANCZOS)


def contact_sheet(patches: Sequence[tuple[Image.Image | None, str]], columns: int = COLUMNS) -> Image.Image:
    """Each with a caption of up to two lines."""
    width, height = SIDE + _GAP, SIDE + _CAPTION
    sheet = Image.new("RGB", (width * min(columns, len(patches)), height * -(-len(patches) // columns)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for number, (patch, caption) in enumerate(patches):
        left, top = number % columns * width, number // columns * height
        sheet.paste(patch or Image.new("RGB", (SIDE, SIDE), "lightgrey"), (left, top))
        pen.text((left, top + SIDE + 2), "\n".join(line[:26] for line in caption.split("\n")), "black", font)
    return sheet


def hits_sheet(hits: Sequence[Mapping[str, Any]], slides: Mapping[tuple[str, str], Mapping[str, Any]]) -> Image.Image:
    """Similarity search's hits. One whose slide file is not at hand is grey."""
    cut: dict[int, Image.Image] = {}
    for key in {(hit["cohort"], hit["slide"]) for hit in hits}:
        own = [(at, hit) for at, hit in enumerate(hits) if (hit["cohort"], hit["slide"]) == key and hit["extent"]]
        if slides[key]["uri"] and own and remote.exists(slides[key]["uri"]):
            with remote.local_copy(slides[key]["uri"]) as path, open_slide(path) as slide:
                require_unchanged(path, slides[key])
                cut |= {at: cut_patch(slide, hit["x"], hit["y"], hit["extent"]) for at, hit in own}
    captions = [f"{hit['slide']}\npatch {hit['patch']}, cosine {hit['similarity']:.3f}" for hit in hits]
    return contact_sheet([(cut.get(at), caption) for at, caption in enumerate(captions)])


def require_unchanged(path: Path, row: Mapping[str, Any]) -> None:
    if files.content_digest(path) != row["digest"]:
        raise SlideError(f"{row['uri']} has changed since it was embedded. Run embed again")
