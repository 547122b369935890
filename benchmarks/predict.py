"""How well predictions, intervals, flags and heatmaps hold on held-out data, and how long `predict` takes."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

import slidelake
from slidelake.slides.synthetic import draw_slide, write_slide

TILE_PX, TILE_MPP, ACROSS = 256, 0.62, 4
TRAINING_SLIDES, TEST_SLIDES = 40, 20
COMPOSED = {
    "name": "composed",
    "patients": "SELECT cohort, patient, share AS target FROM labels",
    "task": "regression",
    "extractors": {"resnet18": {"encoder": "resnet18", "recipe": {"mpp": TILE_MPP}}},  # a patch is then one tile
    "grid": {"extractor": "resnet18", "model": "attmil", "epochs": 30, "learning_rate": 0.001, "batch_size": 4},
}
HRD = {
    "name": "hrd",
    "patients": "SELECT cohort, patient, HRD AS target FROM labels WHERE cohort = 'brca'",
    "task": {"kind": "regression", "thresholds": [">42"]},
    "grid": {"extractor": "hipt", "model": "linear"},
    "resamples": 100,
}


def compose_slides(data, folder):
    """Grids of real tiles, in `train` and `test`, which share no source image. Returns where each is malignant."""
    with (data / "tiles" / "index.csv").open() as file:
        tiles = list(csv.DictReader(file))
    random, truth = np.random.default_rng(0), {}
    sources = random.permutation(sorted({tile["source_image"] for tile in tiles}))
    sides = {"test": (sources[::3], TEST_SLIDES), "train": (np.setdiff1d(sources, sources[::3]), TRAINING_SLIDES)}
    for side, (own, count) in sides.items():
        (folder / side).mkdir(parents=True)
        pools = [[it["path"] for it in tiles if it["source_image"] in own and it["tumour"] == kind] for kind in "01"]
        for number, share in enumerate(np.linspace(0, 1, count)):
            malignant = random.permutation(ACROSS**2) < round(share * ACROSS**2)
            pictures = [Image.open(data / "tiles" / random.choice(pools[int(it)])) for it in malignant]
            pixels = np.vstack([np.hstack(pictures[at : at + ACROSS]) for at in range(0, ACROSS**2, ACROSS)])
            write_slide(folder / side / f"{side}{number:02}.svs", pixels, TILE_MPP)
            truth[f"{side}{number:02}"] = malignant.reshape(ACROSS, ACROSS)
    rows = "".join(f"{name},{100 * it.mean()}\n" for name, it in truth.items() if name.startswith("train"))
    (folder / "labels.csv").write_text(f"patient,share\n{rows}")
    return truth


def train_on_composed(lake, folder):
    lake.add_slides("train", folder / "train")
    lake.add_labels("train", folder / "labels.csv")
    lake.run(COMPOSED)


def judge_composed(scores, out, truth):
    """From the table of scores, and from the GeoJSON files that a user would open."""
    shares = np.array([100 * truth[name].mean() for name in scores["patient"].to_pylist()])
    malignant, measured = [], []
    for name in scores["patient"].to_pylist():
        for tile in json.loads((out / name / f"{name}.geojson").read_text())["features"]:
            x, y = np.mean(tile["geometry"]["coordinates"][0][:4], axis=0) // TILE_PX
            malignant.append(truth[name][int(y), int(x)])
            measured.append(tile["properties"]["measurements"])
    return {
        "r": np.corrcoef(shares, scores["prediction"])[0, 1],
        "patches": len(measured),
        "score_auroc": roc_auc_score(malignant, [it["score"] for it in measured]),
        "attention_auroc": roc_auc_score(malignant, [it["attention"] for it in measured]),
        "coverage": coverage(scores, shares),
        "flagged": flagged(scores),
    }


def coverage(scores, targets):
    return np.mean((scores["low"].to_numpy() <= targets) & (targets <= scores["high"].to_numpy()))


def flagged(scores):
    return np.mean(scores["unfamiliar"].to_pylist())


def composed(data, folder):
    lake, truth = slidelake.open(folder / "lake", ray=False), compose_slides(data, folder)
    train_on_composed(lake, folder)
    lake.add_slides("test", folder / "test")
    for model in ("attmil", "linear"):
        scores = lake.predict("composed", cohort="test", configuration=f"resnet18 {model}", out=folder / model)
        show(model, judge_composed(scores, folder / model, truth))

    (folder / "recoloured").mkdir()
    (folder / "synthetic").mkdir()
    for number, path in enumerate(sorted((folder / "test").iterdir())[::4]):
        write_slide(folder / "recoloured" / path.name, np.asarray(Image.open(path))[..., ::-1].copy(), TILE_MPP)
        write_slide(folder / "synthetic" / path.name, draw_slide(np.random.default_rng(number), 0.5, 1024), TILE_MPP)
    for path in (folder / "recoloured", folder / "synthetic", data / "slides" / "CMU-1-Small-Region.svs"):
        scores = lake.predict("composed", path)
        show(path.name, {"slides": scores.num_rows, "flagged": flagged(scores)})


def import_tcga(lake, data, folder, name):
    """Every third patient goes to the cohort `NAME-held-out`, and the others to `NAME`."""
    arrays = dict(np.load(next((data / "features").glob(f"tcga_{name}_*.npz"))))
    held_out = set(np.random.default_rng(0).permutation(np.unique(arrays["patient_id"]))[::3])
    bags = np.split(arrays["features"], arrays["offsets"][1:-1])
    for slide, patient, vectors in zip(arrays["slide_id"], arrays["patient_id"], bags, strict=True):
        (cohort := folder / (f"{name}-held-out" if patient in held_out else name)).mkdir(parents=True, exist_ok=True)
        with h5py.File(cohort / f"{slide}.h5", "w") as file:
            file["feats"] = vectors
    for cohort in [name] * (name == "brca") + [f"{name}-held-out"]:
        lake.import_features(cohort, folder / cohort, extractor="hipt")
        lake.add_labels(cohort, data / "labels" / "TCGA.HRD_withSampleID.txt")


def judge_tcga(lake, cohort):
    scores = lake.predict("hrd", cohort=cohort)
    labels = lake.sql("SELECT patient, HRD FROM labels WHERE cohort = $cohort AND HRD IS NOT NULL", cohort=cohort)
    known = scores.join(labels.to_arrow_table(), "patient", join_type="inner")
    positive, called = known["HRD"].to_numpy() > 42, known["class_gt42"].to_numpy() == "positive"
    return {
        "patients": scores.num_rows,
        "flagged": flagged(scores),
        "labelled": known.num_rows,
        "coverage": coverage(known, known["HRD"].to_numpy()),
        "width": np.mean(scores["high"].to_numpy() - scores["low"].to_numpy()),
        "auroc": roc_auc_score(positive, known["prediction"]),
        "recall": called[positive].mean(),
        "specificity": 1 - called[~positive].mean(),
    }


def tcga(data, folder):
    lake = slidelake.open(folder / "lake", ray=False)
    for name in ("brca", "luad", "ucec"):
        import_tcga(lake, data, folder, name)
    lake.run(HRD)
    for name in ("brca", "luad", "ucec"):
        show(name, judge_tcga(lake, f"{name}-held-out"))


def timed(title, *arguments):
    started = time.monotonic()
    ended = subprocess.run([sys.executable, "-m", "slidelake", *map(str, arguments)], capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    embedded = [line for line in ended.stderr.splitlines() if line.startswith("Embedded")]
    print(f"{title}: {time.monotonic() - started:.1f} s.", *embedded, flush=True)


def commands(data, folder, model):
    def draw(seed):
        write_slide(folder / "slides" / f"{seed}.svs", draw_slide(np.random.default_rng(seed), 0.5, 1536))

    (folder / "slides").mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(draw, range(1000, 1100)))
    real = data / "slides" / "CMU-1-Small-Region.svs"
    timed("one real slide", "predict", model, real, "--out", folder / "one")
    timed("100 synthetic slides", "predict", model, folder / "slides", "--out", folder / "hundred")


def show(title, figures):
    print(f"{title}:", ", ".join(f"{name} {value:.3g}" for name, value in figures.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["composed", "tcga", "commands"])
    parser.add_argument("data", type=Path, help="the folder of real data")
    parser.add_argument("--model", type=Path, help="for `commands`: the demo's model, exported")
    given = parser.parse_args()
    if (given.part == "commands") != bool(given.model):
        parser.error("--model goes with `commands`")
    parts = {"composed": composed, "tcga": tcga, "commands": lambda *it: commands(*it, given.model)}
    with tempfile.TemporaryDirectory() as folder:
        parts[given.part](given.data, Path(folder))


if __name__ == "__main__":
    main()
