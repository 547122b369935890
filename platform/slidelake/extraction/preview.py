"""Pictures of what a recipe keeps, before anything is embedded."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import loky
import numpy as np

from slidelake import remote
from slidelake.console import log, progress
from slidelake.errors import SlideError, counted, refuse
from slidelake.ingest.catalogue import SlideRow
from slidelake.outputs import replacing
from slidelake.slides.recipe import Tiling


def preview(slides: Sequence[SlideRow], tiling: Tiling, folder: Path) -> dict[str, int]:
    """Write a picture of each slide, and count its patches. Another process reads them, as one may crash it."""
    counts, failures = {}, {}
    reader = loky.ProcessPoolExecutor(1)  # unlike the standard library's, it does not run the user's script again
    try:
        with progress("Drawing", len(slides)) as show:
            for done, row in enumerate(slides, 1):
                name = row["slide"]
                try:
                    counts[name] = reader.submit(_draw, row["uri"], row["mpp"], tiling, folder / f"{name}.jpg").result()
                except SlideError as error:
                    failures[name] = str(error)
                except loky.BrokenProcessPool:
                    failures[name] = "the process that read it died. It is damaged, or needs more memory"
                    reader = loky.ProcessPoolExecutor(1)
                show(done, f"{done:,} of {len(slides):,} slides")
    finally:
        reader.shutdown(kill_workers=True)
    log.info("Drew %s, with %s, in %s.", counted(len(counts), "slide"), counted(sum(counts.values()), "patch"), folder)
    refuse(failures, total=len(slides), what="slides could not be drawn")
    return counts


def _draw(uri: str, mpp: float, tiling: Tiling, picture: Path) -> int:
    from slidelake.slides.picture import draw_plan
    from slidelake.slides.plan import PatchReader, plan_patches
    from slidelake.slides.slide import open_slide

    with ThreadPoolExecutor() as pool, remote.local_copy(uri) as path, open_slide(path) as slide:
        plan = plan_patches(slide, mpp, tiling, pool.map)
        kept = plan.corners
        if tiling.min_edges and len(kept):  # this filter needs each patch's own pixels
            read = PatchReader(plan)
            kept = np.concatenate(list(pool.map(lambda run: read(run).corners, plan.runs())))
    with replacing(picture) as draft:
        draw_plan(plan, kept).save(draft, quality=90)
    return len(kept)
