"""The page that lists a preview's slides, in the order in which `slides_to_review` would once they are embedded."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
from PIL import Image

from slidelake._util.outputs import replacing
from slidelake.data.ingest.slide_table import SlideRow
from slidelake.data.sql.named_queries import find_query
from slidelake.data.store.schemas import FAILURES, PATCHES, SLIDES
from slidelake.reports.html import inline_picture, render

_THUMBNAILS = 300  # they are inside the page, so the other slides get only a link
_THUMBNAIL_PX = (320, 220)


def write_index(
    slides: Sequence[SlideRow], drawn: Mapping[str, Mapping[str, Any]], failures: Mapping[str, str], folder: Path
) -> int:
    """Write the page, and count the slides that need a look. `drawn` has each slide's columns of `embedded`."""
    blank = {name: "no patch is kept" for name, measures in drawn.items() if not measures["patches"]}
    rows = _ranked(slides, drawn, {**failures, **blank})
    doubtful = sum(bool(row["reasons"]) for row in rows)
    rows += [{**slide, "reasons": f"excluded: {slide['excluded']}"} for slide in slides if slide["excluded"]]
    for place, row in enumerate(rows):
        row["measures"] = drawn.get(row["slide"])
        shown = row["measures"] and place < _THUMBNAILS
        row["thumbnail"] = _thumbnail(folder / f"{row['slide']}.jpg") if shown else None
    page = render("preview.html", title=f"Preview of {slides[0]['cohort']}", rows=rows, doubtful=doubtful)
    with replacing(folder / "index.html") as draft:
        draft.write_text(page, encoding="utf-8")
    return doubtful


def _ranked(
    slides: Sequence[SlideRow], drawn: Mapping[str, Mapping[str, Any]], failures: Mapping[str, str]
) -> list[dict[str, Any]]:
    named = {slide["slide"]: {**slide, "extractor": ""} for slide in slides}
    measured = [named[name] | dict(measures) for name, measures in drawn.items() if name not in failures]
    failed = [named[name] | {"cause": cause} for name, cause in failures.items()]
    query = find_query("slides_to_review")
    with duckdb.connect() as connection:
        connection.register("slides", pa.Table.from_pylist(list(slides), SLIDES))
        connection.register("embedded", pa.Table.from_pylist(measured, PATCHES))
        connection.register("failures", pa.Table.from_pylist(failed, FAILURES))
        return connection.sql(query.sql, params=query.bind({"least": 0})).to_arrow_table().to_pylist()


def _thumbnail(path: Path) -> str:
    with Image.open(path) as picture:
        picture.thumbnail(_THUMBNAIL_PX)
        return inline_picture(picture)
