"""Patches read per second on one core, beside OpenSlide + PIL: `python -m benchmarks.reader DATA`."""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import openslide
import tifffile
from PIL import Image

from benchmarks.slide_formats import reduce, write_dicom, write_ndpi, write_philips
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


def compare(path, mpp, *, flat=False):
    """Rates of the baseline, of ours, and of ours at JPEG's smallest scale, which is little but unpacking bits."""
    with open_slide(path) as slide:
        finest = [it for it in slide.layers if it.downsample in (1, 2) and it.reduced == (it.downsample == 2)]
        plan = plan_patches(replace(slide, layers=finest) if flat else slide, mpp, Tiling())
        eighth = [it for it in slide.layers if it.downsample == 8][-1]

        def ours(plan):
            reader = PatchReader(plan)
            return sum(len(reader(run).pixels) for run in plan.runs())

        def plain():
            corners = plan.corners[:48].tolist()
            with openslide.OpenSlide(path) as handle:
                for corner in corners:
                    patch = handle.read_region(corner, 0, (plan.extent,) * 2).convert("RGB")
                    patch.resize((256, 256), Image.Resampling.BILINEAR)
            return len(corners)

        reads = [plain, lambda: ours(plan), lambda: ours(replace(plan, layer=eighth))]
        return np.median([list(map(per_core, reads)) for _ in range(3)], axis=0)


def other_layouts(folder, data):
    """By name, synthetic 40× slides that show the same tissue."""
    texture = real_texture(data, tile=256)
    picture = np.tile(texture, (1, 6, 1))
    for level in (4, 1):
        write_dicom(folder / "dicom" / f"{level}.dcm", [reduce(picture, level)], mpp=0.25 * level, tile=256)
    holed = write_slide(folder / "holed.svs", texture, size=picture.shape[1::-1], tile=256, small=False)
    with tifffile.TiffFile(holed, mode="r+") as tiff:
        lengths = tiff.pages.first.tags["TileByteCounts"]
        lengths.overwrite((0, *lengths.value[1:]))
    return {
        "DICOM, YCbCr JPEG, 256 px tiles": folder / "dicom" / "1.dcm",
        "Philips TIFF, 512 px tiles": write_philips(folder / "a.tiff", picture, mpp=0.25, tile=512, levels=(1, 4)),
        "NDPI": write_ndpi(folder / "a.ndpi", {0: picture}, mpp=0.25, interval_px=2048),
        "Aperio with an empty tile": holed,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds slides/CMU-1-Small-Region.svs")
    data = parser.parse_args().data
    cv2.setNumThreads(1)
    print("| Slide | OpenSlide + PIL | slidelake | Ratio | Ceiling |\n|---|---|---|---|---|")

    def report(name, path, mpp, **options):
        plain, ours, unpacking = compare(path, mpp, **options)
        ceiling = "" if "2000" in name else f"{unpacking / plain:.1f}×"
        print(f"| {name} | {plain:,.0f} | {ours:,.0f} | {ours / plain:.1f}× | {ceiling} |", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        for codec in ("jpeg-ycbcr", "jpeg-rgb", "jpeg2000-ycbcr", "jpeg2000-rgb"):
            for tile in (240, 512):
                texture, size = real_texture(data, tile=tile), (100 * 512, 4 * 512)
                path = write_slide(Path(folder, "a.svs"), texture, size=size, tile=tile, codec=codec)
                report(f"synthetic 40×, {codec}, {tile} px tiles", path, 0.25)
        for name, path in other_layouts(Path(folder), data).items():
            report(f"synthetic 40×, {name}", path, 0.25)
    report("CMU-1-Small-Region, 20×, JPEG", data / "slides" / "CMU-1-Small-Region.svs", 0.499)
    for level, flat in [("level 0", True), ("its stored half level", False)]:
        path = data / "slides" / "tcga-cr-7395-01a-01-ts1.svs"
        report(f"TCGA-CR-7395, JPEG 2000, taken as 40×, from {level}", path, 0.25, flat=flat)


if __name__ == "__main__":
    main()
