"""Pictures of what a recipe keeps, before anything is embedded."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from slidelake import remote
from slidelake.console import log, progress
from slidelake.errors import SlideError, counted, refuse
from slidelake.ingest.catalogue import SlideRow
from slidelake.outputs import replacing
from slidelake.slides.picture import draw_plan
from slidelake.slides.plan import PatchReader, plan_patches
from slidelake.slides.recipe import Tiling
from slidelake.slides.slide import open_slide


def preview(slides: Sequence[SlideRow], tiling: Tiling, folder: Path) -> dict[str, int]:
    """Write a picture of each slide, and count its patches."""
    counts, failures = {}, {}
    with ThreadPoolExecutor() as pool, progress("Drawing", len(slides)) as show:
        for done, row in enumerate(slides, 1):
            try:
                with remote.local_copy(row["uri"]) as path, open_slide(path) as slide:
                    plan = plan_patches(slide, row["mpp"], tiling, pool.map)
                    kept = plan.corners
                    if tiling.min_edges and len(kept):  # this filter needs each patch's own pixels
                        read = PatchReader(plan)
                        kept = np.concatenate(list(pool.map(lambda run: read(run).corners, plan.runs())))  # noqa: B023
                with replacing(folder / f"{row['slide']}.jpg") as draft:
                    draw_plan(plan, kept).save(draft, quality=90)
                counts[row["slide"]] = len(kept)
            except SlideError as error:
                failures[row["slide"]] = str(error)
            show(done, f"{done:,} of {len(slides):,} slides")
    log.info("Drew %s, with %s, in %s.", counted(len(counts), "slide"), counted(sum(counts.values()), "patch"), folder)
    refuse(failures, total=len(slides), what="slides could not be drawn")
    return counts
