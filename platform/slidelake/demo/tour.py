"""The demo's steps: draw slides, embed them, run a study, query it and score a new slide."""

import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from slidelake._util.console import log
from slidelake._util.outputs import replacing
from slidelake.errors import InputError
from slidelake.lake import Lake
from slidelake.slides.synthetic import draw_slide, write_slide

_PATIENTS = 40
_SIDE_PX = 1536
_NEW_SIDE_PX = 3584
_NEW_SHARE = 0.4
_MARKER_FILE = ".slidelake-demo"
_STUDY = """\
name: demo
patients: SELECT cohort, patient, tumour_percent AS target FROM labels
task: {kind: regression}  # with `thresholds: [">50"]`, it is scored as two classes too
grid:
  extractor: resnet18
  model: attmil
  epochs: 30
  learning_rate: 0.001
folds: 5
"""


def run_demo(lake: Lake, folder: Path) -> Iterator[Any]:
    """Run the demo in `folder`, and yield each table that it shows."""
    if folder.is_file() or (any(folder.glob("*")) and not (folder / _MARKER_FILE).exists()):
        raise InputError(f"{folder} is in use for something else. Give the demo a folder of its own.")
    log.info("1. Drawing %d synthetic slides, each with a known share of tumour, in %s.", _PATIENTS, folder)
    _generate(folder)
    lake.add_slides("demo", folder / "slides", patient_regex=r"P\d+")
    lake.add_labels("demo", folder / "labels.csv")
    log.info("2. Embedding them with a pretrained ResNet-18, and cross-validating attMIL.")
    yield lake.run(folder / "study.yaml").summary
    log.info("3. Asking the lake, in SQL, where the model was most wrong.")
    yield lake.sql("""SELECT patient, patches, target, round(prediction, 1) AS prediction
        FROM predictions JOIN embedded USING (cohort, patient, extractor)
        WHERE study = 'demo' AND model = 'attmil' ORDER BY abs(predictions.prediction - target) DESC LIMIT 3""")
    log.info("4. Scoring a new slide, which is %.0f%% tumour.", 100 * _NEW_SHARE)
    scores = lake.predict("demo", folder / "new.svs", out=folder / "predictions", configuration="resnet18 attmil")
    (row,) = scores.to_pylist()
    interval = f"{row['low']:.1f} to {row['high']:.1f}" if "low" in row else ""
    yield pa.table(
        {"patient": [row["patient"]], "prediction": [f"{row['prediction']:.1f}"], "90% interval": [interval]}
    )


def _generate(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER_FILE).touch()
    percents = np.random.default_rng(0).permutation(np.linspace(2, 98, _PATIENTS).round())
    patients = {f"P{number:02}": percent for number, percent in enumerate(percents, 1)}
    slides = {folder / "slides" / f"{name}-HE.svs": (percent / 100, _SIDE_PX) for name, percent in patients.items()}
    slides[folder / "new.svs"] = (_NEW_SHARE, _NEW_SIDE_PX)

    def draw(seed: int, path: Path) -> None:
        tumour_share, side = slides[path]
        if not path.exists():
            with replacing(path) as draft:
                write_slide(draft, draw_slide(np.random.default_rng(seed), tumour_share, side))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(draw, range(len(slides)), slides))
    rows = "".join(f"{name},{percent:g}\n" for name, percent in patients.items())
    for name, text in {"labels.csv": f"patient,tumour_percent\n{rows}", "study.yaml": _STUDY}.items():
        if not (folder / name).exists():  # the user may have edited it
            (folder / name).write_text(text)


def next_steps(folder: Path) -> str:
    """Say which pages to open and which commands to try after the demo."""
    command = f"slidelake --lake {shlex.quote(str(folder / 'lake'))}"
    return f"""Open in a browser:
  {folder / "lake/reports/demo.html"}
  {folder / "predictions/new/index.html"}
Then try:
  {command} ui
  {command} query leaderboard study=demo metric=rmse
  {command} similar demo P01-HE 10 --extractor resnet18 --sheet hits.png
For your own slides, start with `slidelake add-slides COHORT FOLDER`, and copy {folder / "study.yaml"}."""
