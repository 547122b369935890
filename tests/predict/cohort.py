"""A small synthetic cohort whose slides are grids of dark and pale patches, and a tiny encoder to embed it."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import h5py
import numpy as np
import safetensors.torch
import tifffile
import timm
import torch
import yaml

import slidelake
from slidelake.data.store.store import Store
from slidelake.lake import Lake
from slidelake.runtime.connection import Resources
from slidelake.slides.synthetic import write_slide
from slidelake.workflows.study.run_study import run_study
from slidelake.workflows.study.study_file import load_study

PATCH_PX, MPP, GRID = 32, 1.0, (4, 6)
RECIPE = "tissue=none"
SMALL = {"width": 16, "merge_width": 16, "window": 8, "heads": 1, "depth": 2, "epochs": 2, "batch_size": 4}
_DARK, _PALE = np.array([110, 70, 150]), np.array([230, 160, 200])
_NETWORK = {"img_size": 32, "patch_size": 16, "embed_dim": 24, "depth": 1, "num_heads": 2}


def write_encoder(folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    network = timm.create_model("vit_tiny_patch16_224", num_classes=0, **_NETWORK)
    safetensors.torch.save_file(network.state_dict(), folder / "tiny.safetensors")
    record = {"name": "tiny", "architecture": "vit_tiny_patch16_224", "options": _NETWORK, "input_px": 32}
    record |= {"weights": "tiny.safetensors", "mpp": MPP, "patch_px": PATCH_PX}
    (folder / "tiny.yaml").write_text(yaml.safe_dump(record))
    return folder / "tiny.yaml"


def dark_patches(seed, share=0.4):
    return (np.random.default_rng(seed).permutation(np.prod(GRID)) < round(share * np.prod(GRID))).reshape(GRID)


def paint(dark, seed=0, mpp=MPP):
    random = np.random.default_rng(seed)
    colours = np.where(dark[..., None], _DARK, _PALE) + random.normal(0, 5, (*dark.shape, 3))
    pixels = colours.repeat(PATCH_PX, 0).repeat(PATCH_PX, 1)
    pixels = (pixels + random.normal(0, 6, (*pixels.shape[:2], 1))).clip(0, 255).astype(np.uint8)
    return cv2.resize(pixels, None, fx=MPP / mpp, fy=MPP / mpp, interpolation=cv2.INTER_NEAREST)


def new_slide(path, seed=1000, share=0.4, mpp=MPP):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_slide(path, paint(dark_patches(seed, share), seed, mpp), mpp)
    return path


def write_offset_slide(path, pixels, origin):
    """A Leica SCN file, whose scanned area starts at `origin` in a larger, empty level 0."""
    (down, across), nm = pixels.shape[:2], round(MPP * 1000)
    description = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection name="c" sizeX="{(across + 2 * origin[0]) * nm}" sizeY="{(down + 2 * origin[1]) * nm}"><image name="i">
    <pixels sizeX="{across}" sizeY="{down}"><dimension sizeX="{across}" sizeY="{down}" r="0" ifd="0"/></pixels>
    <view sizeX="{across * nm}" sizeY="{down * nm}" offsetX="{origin[0] * nm}" offsetY="{origin[1] * nm}"/>
    <scanSettings><objectiveSettings><objective>10</objective></objectiveSettings>
    <illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings>
    </scanSettings></image></collection></scn>"""
    scale = {"resolution": (1e4 / MPP, 1e4 / MPP), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(path, pixels, tile=(64, 64), compression="zlib", description=description, metadata=None, **scale)
    return path


def write_features(path, vectors, *, encoder="other", coordinates=True):
    """As STAMP writes them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["feats"] = vectors.astype(np.float16)
        if coordinates:
            file["coords"] = 256.0 * np.column_stack(np.divmod(np.arange(len(vectors)), 4))
        file.attrs.update({"extractor": encoder, "unit": "um", "feat_type": "tile", "tile_size_um": 256})
    return path


def study(name, *, task=None, target="share AS target", **changes):
    query = f"SELECT cohort, patient, {target} FROM labels WHERE cohort = "
    return {
        "name": name,
        "patients": query + "'own'",
        "external": {"outside": query + "'outside'"},
        "task": task or {"kind": "regression", "thresholds": [">50", "median"]},
        "grid": {"extractor": "tiny", "model": "linear"},
        "folds": 2,
        "resamples": 100,
    } | changes


def train(lake, described):
    """Without the report and MLflow, which take seconds."""
    return run_study(Store(lake.uri), load_study(described), Resources(ray=False), skip_failed=False)


@dataclass(frozen=True)
class Cohorts:
    lake: Lake
    folder: Path


def cohorts(folder):
    """`own`, of 24 patients, and `outside`, of 4 with two slides each."""
    lake, encoder = slidelake.open(folder / "a lake", ray=False), write_encoder(folder / "encoder")
    for seed, (cohort, count, slides) in enumerate([("own", 24, "a"), ("outside", 4, "ab")]):
        rows = ["patient,share,side,grade,time,event"]
        for number, share in enumerate(np.linspace(0.05, 0.95, count)):
            patient = f"{cohort}{number:02}"
            for at, letter in enumerate(slides):
                new_slide(folder / cohort / f"{patient}-{letter}.svs", 100 * seed + 2 * number + at, share)
            side, grade = ("pale", "dark")[int(share * 2)], "ABC"[int(share * 3)]
            rows.append(f"{patient},{100 * share:.0f},{side},{grade},{110 - 100 * share:.0f},{int(number % 5 != 2)}")
        (folder / f"{cohort}.csv").write_text("\n".join(rows))
        lake.add_slides(cohort, folder / cohort, patient_regex=r"[a-z]+\d+")
        lake.add_labels(cohort, folder / f"{cohort}.csv")
        lake.embed(cohort, str(encoder), recipe=RECIPE)
    return Cohorts(lake, folder)
