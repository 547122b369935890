"""Patches read per second on one core, beside OpenSlide + PIL: `python -m benchmarks.reader DATA`."""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import openslide
from PIL import Image

from benchmarks.slides import real_texture, write_slide
from slidelake.slides.plan import PatchReader, plan_patches
from slidelake.slides.recipe import Tiling
from slidelake.slides.slide import open_slide


def per_core(read):
    """By processor time, over a second or more. `read` returns how many patches it read."""
    started, patches = time.process_time(), 0
    while (spent := time.process_time() - started) < 1:
        patches += read()
    return patches / spent


def compare(path, mpp):
    with open_slide(path) as slide:
        plan = plan_patches(slide, mpp, Tiling())

        def ours():
            reader = PatchReader(plan)
            return sum(len(reader(run).pixels) for run in plan.runs())

        def plain():
            corners = plan.corners[:48].tolist()
            with openslide.OpenSlide(path) as handle:
                for corner in corners:
                    patch = handle.read_region(corner, 0, (plan.extent,) * 2).convert("RGB")
                    patch.resize((256, 256), Image.Resampling.BILINEAR)
            return len(corners)

        return per_core(plain), per_core(ours)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds slides/CMU-1-Small-Region.svs")
    data = parser.parse_args().data
    cv2.setNumThreads(1)
    print("| Slide | OpenSlide + PIL | slidelake | Ratio |\n|---|---|---|---|")

    def report(name, path, mpp):
        plain, ours = compare(path, mpp)
        print(f"| {name} | {plain:,.0f} | {ours:,.0f} | {ours / plain:.1f}× |", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        for codec in ("jpeg-ycbcr", "jpeg-rgb", "jpeg2000-ycbcr", "jpeg2000-rgb"):
            for tile in (240, 512):
                texture, size = real_texture(data, tile=tile), (100 * 512, 4 * 512)
                path = write_slide(Path(folder, "a.svs"), texture, size=size, tile=tile, codec=codec)
                report(f"synthetic 40×, {codec}, {tile} px tiles", path, 0.25)
    report("CMU-1-Small-Region, 20×, JPEG", data / "slides" / "CMU-1-Small-Region.svs", 0.499)
    report("TCGA-CR-7395, JPEG 2000, taken as 40×", data / "slides" / "tcga-cr-7395-01a-01-ts1.svs", 0.25)


if __name__ == "__main__":
    main()
