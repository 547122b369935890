"""The studies behind docs/results.md, on public TCGA features. Each `run` is timed as a whole command."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import yaml

import slidelake
from benchmarks.real_data import add_cohort


def hrd(cohort):
    return f"SELECT cohort, patient, HRD AS target FROM labels WHERE cohort = 'tcga-{cohort}'"


BRCA = {"patients": hrd("brca"), "task": {"kind": "regression", "thresholds": [">42", "median", "tertiles"]}}
SURVIVAL = """SELECT cohort, patient, OS_MONTHS AS time, OS_STATUS = '1:DECEASED' AS event
    FROM labels WHERE cohort = 'tcga-brca'"""
BATCHED = {"batch_size": 8, "learning_rate": 3e-4, "epochs": 15}
REFIT = {"folds": 0, "final": "refit", "seeds": [0, 1, 2, 3, 4]}
STUDIES = {
    "five-fits": BRCA | {"grid": {}},
    "twenty-five-fits": BRCA | {"grid": {}, "seeds": [1, 2, 3, 4, 5]},
    "upsampling": BRCA | {"grid": {"upsampling": [False, True]}},
    "selection": BRCA | {"grid": BATCHED | {"width": [32, 128], "dropout": [0, 0.5], "loss": ["mse", "unbounded_mse"]}},
    "luad-to-ucec": BRCA | REFIT | {"patients": hrd("luad"), "external": {"ucec": hrd("ucec")}, "grid": {}},
    "ucec-to-luad": BRCA | REFIT | {"patients": hrd("ucec"), "external": {"luad": hrd("luad")}, "grid": {}},
    "five-years": {"patients": SURVIVAL, "task": {"kind": "survival", "horizon": 60}, "grid": BATCHED | {"width": 64}},
    "survival": {
        "patients": SURVIVAL,
        "task": {"kind": "survival", "times": [36, 60]},
        "grid": BATCHED
        | {"model": ["attmil", "tangle", "pathohr"], "width": 64, "merge_width": 64, "positions": False},
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds features/ and labels/")
    parser.add_argument("folder", type=Path, help="for the lake, which is kept; time each study in a new one")
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    given = parser.parse_args()
    lake = slidelake.open(given.folder / "lake")
    if not Path(lake.uri).exists():
        for cohort in ("brca", "luad", "ucec"):
            add_cohort(lake, given.data, cohort, given.folder)
        lake.add_labels("tcga-brca", given.data / "labels" / "data_clinical_patient.txt")
    for name in given.studies:
        study = STUDIES[name] | {"name": name, "grid": {"extractor": "hipt"} | STUDIES[name]["grid"]}
        (path := given.folder / f"{name}.yaml").write_text(yaml.safe_dump(study))
        for attempt in ("first", "again"):
            started = time.perf_counter()
            command = [sys.executable, "-m", "slidelake", "--lake", lake.uri, "run", path]
            subprocess.run(command, check=True, capture_output=attempt == "again")
            print(f"{name}, {attempt}: {time.perf_counter() - started:.1f} s", flush=True)


if __name__ == "__main__":
    main()
