"""Pictures of what a recipe keeps, before anything is embedded."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import loky
import numpy as np

from slidelake._util import remote
from slidelake._util.console import log, progress
from slidelake._util.outputs import replacing
from slidelake.data.ingest.slide_table import SlideRow
from slidelake.errors import SlideError, counted, refuse
from slidelake.slides.recipe import Tiling

_SAMPLED_PATCHES = 64


def preview(slides: Sequence[SlideRow], tiling: Tiling, folder: Path) -> dict[str, int]:
    """Write a picture of each slide, and count its patches. Another process reads them, as one may crash it."""
    from slidelake.reports.preview_index import write_index  # the reader imports this module, and needs no DuckDB

    drawn: dict[str, dict[str, Any]] = {}
    failures: dict[str, str] = {}
    reader = loky.ProcessPoolExecutor(1)  # unlike the standard library's, it does not run the user's script again
    try:
        with progress("Drawing", len(slides)) as show, warnings.catch_warnings():
            # A large slide after a small one looks like a leak to loky. The restart does no harm.
            warnings.filterwarnings("ignore", "A worker was restarted")
            for done, row in enumerate(slides, 1):
                name = row["slide"]
                try:
                    drawn[name] = reader.submit(_draw, row["uri"], row["mpp"], tiling, folder / f"{name}.jpg").result()
                except SlideError as error:
                    failures[name] = str(error)
                except loky.BrokenProcessPool:
                    failures[name] = "the process that read it died. It is damaged, or needs more memory"
                    reader = loky.ProcessPoolExecutor(1)
                show(done, f"{done:,} of {len(slides):,} slides")
    finally:
        reader.shutdown(kill_workers=True)
    counts = {name: measures["patches"] for name, measures in drawn.items()}
    log.info("Drew %s, with %s, in %s.", counted(len(counts), "slide"), counted(sum(counts.values()), "patch"), folder)
    if slides:
        doubtful = write_index(slides, drawn, failures, folder)
        log.info("%s lists them, worst first: %s to look at.", folder / "index.html", f"{doubtful:,}")
    refuse(failures, total=len(slides), what="slides could not be drawn")
    return counts


def _draw(uri: str, mpp: float, tiling: Tiling, picture: Path) -> dict[str, Any]:
    """Draw one slide, and return its columns of `embedded`. Blur and damage are estimated from a sample."""
    from slidelake.slides.plan import PatchReader, draw_plan, plan_patches
    from slidelake.slides.slide import open_slide

    with ThreadPoolExecutor() as pool, remote.local_copy(uri) as path, open_slide(path) as slide:
        plan = plan_patches(slide, mpp, tiling, pool.map)
        # The edge filter needs each patch's own pixels.
        sample = plan if tiling.min_edges else plan.sampled(_SAMPLED_PATCHES)
        chunks = []
        if len(sample.corners):
            read = PatchReader(sample)
            chunks = list(pool.map(lambda run: replace(read(run), pixels=np.empty(0)), sample.runs()))
    kept = np.concatenate([chunk.corners for chunk in chunks]) if tiling.min_edges and chunks else plan.corners
    with replacing(picture) as draft:
        draw_plan(plan, kept).save(draft, quality=90)
    shares = np.concatenate([[], *(chunk.tissue_shares for chunk in chunks)])
    sharpness = np.concatenate([[], *(chunk.sharpness for chunk in chunks)])
    quality = plan.quality.with_blur(shares, sharpness)
    unreadable = round(sum(chunk.unreadable for chunk in chunks) * len(plan.corners) / max(1, len(sample.corners)))
    return asdict(quality) | {"patches": len(kept), "unreadable": unreadable}
