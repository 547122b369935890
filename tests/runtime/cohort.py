"""A tiny synthetic cohort, with its own encoder and study, and what an undisturbed run makes of it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

import slidelake

SLIDES = [f"P{number:02}" for number in range(16)]
_ENCODER = {"name": "tiny", "architecture": "test_resnet", "weights": "tiny.safetensors", "input_px": 32}
_STUDY = {
    "name": "tiny",
    "patients": "SELECT cohort, patient, tumour AS target FROM labels",
    "task": "regression",
    "extractors": {"tiny": {"encoder": "tiny.yaml"}},
    "grid": {"extractor": "tiny", "model": "attmil", "bag_size": 16, "batch_size": 4, "epochs": 4},
    "folds": 2,
    "resamples": 100,
}


@dataclass(frozen=True)
class Cohort:
    folder: Path

    @classmethod
    def generate(cls, folder):
        import safetensors.torch
        import timm
        import torch

        from slidelake.slides.synthetic import draw_slide, write_slide

        torch.manual_seed(0)
        network = timm.create_model(_ENCODER["architecture"], num_classes=0)
        safetensors.torch.save_file(network.state_dict(), folder / _ENCODER["weights"])
        (folder / "tiny.yaml").write_text(yaml.safe_dump(_ENCODER | {"patch_px": 64}))
        (folder / "study.yaml").write_text(yaml.safe_dump(_STUDY))
        (folder / "slides").mkdir()
        shares = dict(zip(SLIDES, np.linspace(0.1, 0.9, len(SLIDES)), strict=True))
        for seed, (name, share) in enumerate(shares.items()):
            pixels = draw_slide(np.random.default_rng(seed), share, 384 + 128 * (seed % 2))
            write_slide(folder / "slides" / f"{name}.svs", pixels)
        rows = "".join(f"{name},{share:.3f}\n" for name, share in shares.items())
        (folder / "labels.csv").write_text(f"patient,tumour\n{rows}")
        cls(folder).register(folder / "registered")
        return cls(folder)

    @property
    def encoder(self):
        return str(self.folder / "tiny.yaml")

    @property
    def study(self):
        return self.folder / "study.yaml"

    def register(self, uri, slides=None):
        lake = slidelake.open(uri, ray=False)
        lake.add_slides("c", slides or self.folder / "slides", patient_regex=r"P\d+")
        lake.add_labels("c", self.folder / "labels.csv")
        return lake

    def lake(self, place, **resources):
        """A new lake that has the slides and labels, and no vectors."""
        return slidelake.open(shutil.copytree(self.folder / "registered", place), **resources)

    def train(self, lake, **grid):
        """The study, without the seconds that its report and MLflow take."""
        from slidelake.workflows.study.run_study import run_study
        from slidelake.workflows.study.study_file import load_study

        study = _STUDY | {"extractors": {"tiny": {"encoder": self.encoder}}, "grid": _STUDY["grid"] | grid}
        run_study(lake._store, load_study(study), lake._resources, skip_failed=False)


def vectors(lake):
    """By slide: a row for each patch, of its corner and its vector. A slide stored twice would be twice as long."""
    if "tiny" not in lake._store.extractors():
        return {}
    rows = lake.sql(
        "SELECT slide, list([x, y]::FLOAT[] || embedding::FLOAT[] ORDER BY x, y) FROM embeddings_tiny GROUP BY 1"
    )
    return {slide: np.array(patches) for slide, patches in rows.fetchall()}


def predictions(lake):
    """Not `selected`: with two validation patients every correlation is ±1, and rounding breaks the tie."""
    rows = lake.sql("SELECT configuration, patient, prediction FROM predictions WHERE split = 'test'")
    return {(name, patient): value for name, patient, value in rows.fetchall() if name != "selected"}


def assert_whole(found, expected):
    """Each slide that is there is as an undisturbed run made it."""
    for slide, rows in found.items():
        np.testing.assert_allclose(rows, expected[slide], rtol=2e-3, atol=2e-3, err_msg=slide)


def assert_complete(lake, expected):
    found = vectors(lake)
    assert found.keys() == expected.keys()
    assert_whole(found, expected)
    assert lake.check() == []
