"""A real embed and a real fit on one device, each compared with the CPU's."""

import itertools
import math
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from slidelake._util.devices import CPU
from slidelake.encoders.extractor import Extractor
from slidelake.encoders.inference.engine import Engine
from slidelake.encoders.inference.job import Job, Outcome
from slidelake.encoders.inference.runner import Tuning
from slidelake.encoders.record import Encoder
from slidelake.encoders.weights import random_weights
from slidelake.errors import SlidelakeError
from slidelake.models.bag import Patches
from slidelake.slides.recipe import Recipe
from slidelake.slides.synthetic import draw_texture, write_slide
from slidelake.tasks.regression import Regression
from slidelake.training.bags.pool import Pool, Tier
from slidelake.training.configuration import configure
from slidelake.training.fits import train
from slidelake.training.splits import Split

_COMPARED_PATCHES = 4
_LEAST_COSINE = 0.999
_MPP = 0.25
_TILE = 240
_SLIDE_TILES = {"cpu": 9, "cuda": 96}  # 16 and 2,025 patches of the usual size
_TIMED_S = 3.0
_LARGEST_DIFFERENCE = 0.02


def try_embedding(encoder: Encoder, device: torch.device, threads: int) -> tuple[float, float, float]:
    """Embed a synthetic slide with random weights, which cost the same as the real ones and need no download.

    Return the least cosine to float32 on the CPU, the patches a second, and the share of time spent waiting for pixels.
    """
    weights = random_weights(encoder)
    recipe = Recipe(mpp=encoder.mpp, patch_px=encoder.patch_px)
    extractor = Extractor(
        name=encoder.name, encoder=encoder, weights_digest=weights.digest, dim=weights.dim, recipe=recipe
    )
    arguments = [extractor], {weights.digest: weights.arrays}
    with tempfile.TemporaryDirectory(prefix="slidelake-doctor-") as folder:
        tiles = max(_SLIDE_TILES[device.type], math.ceil(recipe.patch_px * recipe.mpp / _MPP / 100))  # 2 × 2 patches
        path = str(Path(folder, "synthetic.svs"))
        write_slide(Path(path), draw_texture(8 * _TILE), _MPP, tile=_TILE, side=tiles * _TILE, quality=80)
        whole = Job(path, _MPP, (encoder.name,))
        few = Job(path, _MPP, (encoder.name,), sample=_COMPARED_PATCHES)
        (expected,) = Engine(*arguments, CPU, threads=threads, tuning=Tuning(torch.float32)).embed([few])
        engine = Engine(*arguments, device, threads=threads)
        (found,) = engine.embed([few])
        cosine = _compare(found, expected, encoder.name)

        started = time.perf_counter()
        jobs = itertools.takewhile(lambda _: time.perf_counter() - started < _TIMED_S, itertools.repeat(whole))
        timed = list(engine.embed(jobs))
        seconds = time.perf_counter() - started
    _require_success(*timed)
    patches = sum(len(outcome.corners) for outcome in timed)
    return cosine, patches / seconds, sum(outcome.waited_s for outcome in timed) / seconds


def _require_success(*outcomes: Outcome) -> None:
    if failures := [outcome.failure for outcome in outcomes if outcome.failure]:
        raise SlidelakeError(f"The synthetic slide failed: {failures[0]}.")


def _compare(found: Outcome, expected: Outcome, name: str) -> float:
    _require_success(found, expected)
    ours, reference = (torch.from_numpy(outcome.vectors[name]).double() for outcome in (found, expected))
    cosine = torch.cosine_similarity(ours, reference).min().item()
    # Random weights give all patches similar vectors, so each must also be nearest to its own.
    in_order = torch.equal(torch.cdist(ours, reference).argmin(1), torch.arange(len(ours)))
    if not (cosine >= _LEAST_COSINE and in_order):
        raise SlidelakeError(
            f"The vectors of {name} differ from those in float32 on the CPU (cosine {cosine:.4f}). "
            "Do not embed on this device; try another PyTorch or driver."
        )
    return cosine


def try_training(device: torch.device) -> float | None:
    """Fit attMIL to a planted signal. Return the largest difference from the CPU's outputs, unless this is the CPU."""
    random = np.random.default_rng(0)
    severity = random.random((48, 1))
    patients = [Patches((random.normal(size=(64, 32)) + 2 * own).astype(np.float16)) for own in severity]
    everyone = np.arange(len(patients))
    task = Regression()
    splits = [Split(0, fold, everyone[fold:32], everyone[32:40], everyone[40:], everyone) for fold in range(2)]
    settings = {"extractor": "synthetic", "epochs": 3, "batch_size": 4, "learning_rate": 1e-3}

    def outputs(device: torch.device, tier: Tier) -> np.ndarray:
        pool = Pool(patients, [64] * len(patients), 32, device, tier)
        fits = train(splits, configure(settings, task, "doctor"), task, pool, severity)
        return np.stack([fit.outputs[:, 0] for fit in fits])

    expected = outputs(CPU, "memory")
    if not np.corrcoef(expected[0], severity[:, 0])[0, 1] > 0.9:
        raise SlidelakeError("attMIL does not learn a planted signal on this CPU. Install PyTorch again.")
    if device == CPU:
        return None
    difference = float(np.abs([outputs(device, "device") - expected, outputs(device, "memory") - expected]).max())
    if not difference <= _LARGEST_DIFFERENCE:
        raise SlidelakeError(
            f"attMIL's outputs differ from the CPU's by {difference:.3f}. "
            "Do not train on this device; try another PyTorch or driver."
        )
    return difference
