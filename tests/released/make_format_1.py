"""Writes format-1.tar.xz: a small synthetic lake and a model, with what that release read and predicted from them.

The archive stands for what users have on disk, so it is made by the released code and is never made again:

    git worktree add ../released c63cd91
    PYTHONPATH=../released/platform python tests/released/make_format_1.py
"""

import json
import os
import shutil
import tarfile
from pathlib import Path

import h5py
import numpy as np
import safetensors.torch
import timm
import torch
import yaml

import slidelake
from slidelake.slides.synthetic import write_slide

ROOT = Path("/tmp/format-1")  # the lake records where its files were
ARCHIVE = Path(__file__).with_name("format-1.tar.xz")
RELATIONS = ["slides", "labels", "disputes", "extractors", "embedded", "patches", "failures", "clusters", "runs"]
RELATIONS += ["predictions", "metrics", "patch_scores", "embeddings_tiny", "embeddings_other"]
STUDY = {
    "name": "share",
    "patients": "SELECT cohort, patient, share AS target FROM labels WHERE cohort = 'scanned'",
    "task": "regression",
    "grid": {"extractor": "tiny", "model": "attmil", "width": 8, "bag_size": 6, "clusters": 2, "epochs": 2},
    "folds": 2,
    "resamples": 100,
}


def write_encoder():
    options = {"img_size": 32, "patch_size": 8, "embed_dim": 12, "depth": 1, "num_heads": 2}
    torch.manual_seed(0)
    network = timm.create_model("vit_tiny_patch16_224", num_classes=0, **options)
    safetensors.torch.save_file(network.state_dict(), ROOT / "tiny.safetensors")
    record = {"name": "tiny", "architecture": "vit_tiny_patch16_224", "options": options, "input_px": 32}
    (ROOT / "tiny.yaml").write_text(yaml.safe_dump(record | {"weights": "tiny.safetensors", "mpp": 1, "patch_px": 32}))


def paint(path, random, share):
    """Twelve patches, of which this share is dark."""
    dark = (random.permutation(12) < 12 * share).reshape(3, 4, 1)
    colours = np.where(dark, (110, 70, 150), (230, 160, 200)) + random.normal(0, 5, (3, 4, 3))
    pixels = colours.repeat(32, 0).repeat(32, 1) + random.normal(0, 6, (96, 128, 1))
    path.parent.mkdir(exist_ok=True)
    write_slide(path, pixels.clip(0, 255).astype(np.uint8), 1.0, tile=128)


def write_inputs(random):
    manifest, clinical = ["slide,patient,scanner"], ["patient,share,stage"]
    for number, share in enumerate(np.linspace(0.05, 0.95, 14)):
        for letter in "ab" if number < 2 else "a":
            paint(ROOT / "slides" / f"scan{number:02}{letter}.svs", random, share)
            manifest.append(f"slides/scan{number:02}{letter}.svs,case-{number:02},{'XY'[number % 2]}")
        clinical.append(f"case-{number:02},{100 * share:.0f},{['I', 'II', 'III'][number % 3]}")
    (ROOT / "manifest.csv").write_text("\n".join(manifest))
    (ROOT / "clinical.csv").write_text("\n".join(clinical))
    (ROOT / "review.csv").write_text("slide,grade,stage\nscan00b,1,I\nscan03a,2,IV\nscan04a,3,II")
    for name, share in [("new-pale", 0.2), ("new-dark", 0.8)]:
        paint(ROOT / "new" / f"{name}.svs", random, share)
    (ROOT / "features").mkdir()
    outcomes = ["patient,score"]
    for number in range(12):
        with h5py.File(ROOT / "features" / f"donor{number:02}_1.h5", "w") as file:
            file["feats"] = (random.normal(size=(5, 6)) + number / 4).astype(np.float16)
            file["coords"] = 256.0 * np.column_stack(np.divmod(np.arange(5), 3))
            file.attrs.update({"extractor": "other", "unit": "um", "feat_type": "tile", "tile_size_um": 256})
        outcomes.append(f"donor{number:02},{number / 2}")
    (ROOT / "outcomes.csv").write_text("\n".join(outcomes))


def fill(lake):
    lake.add_slides("scanned", ROOT / "manifest.csv")
    lake.add_labels("scanned", ROOT / "clinical.csv")
    lake.add_labels("scanned", ROOT / "review.csv")
    lake.embed("scanned", str(ROOT / "tiny.yaml"), recipe="tissue=none")
    lake.import_features("imported", ROOT / "features", extractor="other", patient_regex=r"donor\d+")
    lake.add_labels("imported", ROOT / "outcomes.csv")
    lake.exclude("scanned", "scan01b", reason="folded")
    lake.run(STUDY)
    lake.export_model("share", ROOT / "model", configuration="tiny attmil")
    lake.predict(ROOT / "model", cohort="scanned", keep_scores=True)
    # After the run, so that its snapshot differs from the lake: a removed patient, and a slide with stale vectors.
    lake.remove("scanned", patients=["case-13"])
    (ROOT / "rescaled.csv").write_text("slide,mpp\nslides/scan12a.svs,0.5")
    lake.add_slides("scanned", ROOT / "rescaled.csv")


def rows(lake, relation):
    return lake.sql(f"FROM {relation}").to_arrow_table().to_pylist()


def record(lake):
    return {
        "study": STUDY,
        "relations": {name: rows(lake, name) for name in RELATIONS},
        "snapshot": {name: rows(lake.at("share"), name) for name in ("slides", "labels", "embedded")},
        "new_slides": lake.predict(ROOT / "model", ROOT / "new").to_pylist(),
    }


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    ROOT.mkdir()
    os.chdir(ROOT)  # MLflow records the working folder too
    write_encoder()
    write_inputs(np.random.default_rng(0))
    for path in ROOT.rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))  # whole seconds, which an archive keeps exactly
    lake = slidelake.open(ROOT / "lake", ray=False)
    fill(lake)
    (ROOT / "recorded.json").write_text(json.dumps(record(lake), default=str))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        archive.add(ROOT, ".", filter=anonymous)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
