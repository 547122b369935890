"""Processor time to choose the patches of a 25 × 20 mm slide, on one core: `python -m benchmarks.tissue DATA`."""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.slides import real_texture, write_slide
from slidelake.slides.overview import OVERVIEW_MPP
from slidelake.slides.plan import plan_patches
from slidelake.slides.recipe import Tiling
from slidelake.slides.slide import open_slide

REPEATS = 5


def measure(name, path, mpp, tiling):
    seconds = []
    for _ in range(REPEATS):
        with open_slide(path) as slide:
            started = time.process_time()
            plan = plan_patches(slide, mpp, tiling)
            seconds.append(time.process_time() - started)
    print(f"{name}: {np.median(seconds):.2f} s, {len(plan.corners):,} patches")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as folder:
        path = write_slide(Path(folder, "dense.svs"), real_texture(data, tile=240), size=(100_000, 80_000))
        measure("100,000 × 80,000 px, all tissue", path, 0.25, Tiling())
        with Image.open(data / "slides" / "pen" / "tcga-green-pen.png") as picture:
            inked = np.asarray(picture.convert("RGB").reduce(2))
        path = write_slide(Path(folder, "inked.svs"), inked, size=(3125, 2500), mpp=OVERVIEW_MPP, levels=(1,))
        measure("an overview of that size, a fifth under pen", path, OVERVIEW_MPP, Tiling(mpp=8, patch_px=16))


if __name__ == "__main__":
    main()
