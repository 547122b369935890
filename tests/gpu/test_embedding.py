"""Every kind of encoder and recipe gives on a GPU what it gives on a CPU, and no batch waits for the device."""

import numpy as np
import pytest
import torch

from benchmarks.plain import cosines
from slidelake.encoders.catalogue import ENCODERS
from slidelake.encoders.extractor import Extractor
from slidelake.encoders.inference.engine import Engine
from slidelake.encoders.inference.fp8_check import check_fp8
from slidelake.encoders.inference.job import Job
from slidelake.encoders.inference.runner import Tuning
from slidelake.encoders.record import Encoder
from slidelake.encoders.weights import random_weights
from slidelake.slides.recipe import choose_recipe
from slidelake.workflows.doctor.trials import try_training
from tests.slides.pictures import small_slide

CPU = torch.device("cpu")
SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 2}


def shrunk(name, **options):
    """A listed encoder's kind of network, at a size that takes milliseconds."""
    encoder = ENCODERS[name]
    return encoder.model_copy(update={"options": encoder.options | SMALL | options, "input_px": 32})


KINDS = {
    "class token": shrunk("uni"),
    "gated, with registers": shrunk("uni2", mlp_ratio=4),
    "gated, of odd width, with the mean token": shrunk("virchow2", mlp_ratio=5.34375),
    "cropped": shrunk("prov-gigapath", mlp_ratio=4),
    "attention pooling": shrunk("conch"),
    "attention pooling without biases": shrunk("conch-v1.5"),
    "resnet": Encoder(name="resnet", architecture="test_resnet", input_px=64),
    "swin": ENCODERS["ctranspath"].model_copy(
        update={
            "options": {"img_size": (64, 64), "embed_dim": 16, "depths": (2, 2), "num_heads": (1, 2)},
            "input_px": 64,
        }
    ),
}


def describe(kind, *, recipe=None, precision="default"):
    weights = random_weights(KINDS[kind])
    settings = {"encoder": KINDS[kind], "recipe": choose_recipe(recipe, {}), "precision": precision}
    return Extractor(name="e", weights_digest="random", dim=weights.dim, **settings), weights.arrays


def embed(device, extractor, arrays, *slides, tuning=None):
    engine = Engine([extractor], {"random": arrays}, device, threads=2, tuning=tuning)
    outcomes = list(engine.embed(Job(str(slide), 0.5, ("e",)) for slide in slides))
    assert [outcome.failure for outcome in outcomes] == [None] * len(slides)
    return np.concatenate([outcome.vectors["e"] for outcome in outcomes]).astype(float)


def require_close(found, expected):
    assert cosines(found, expected).min() > 0.999
    nearest = np.linalg.norm(found[:, None] - expected, axis=-1).argmin(axis=1)
    np.testing.assert_array_equal(nearest, np.arange(len(expected)))


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    return small_slide(tmp_path_factory.mktemp("slides") / "a.svs")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("slidelake.encoders.inference.runner._LARGEST_GPU_BATCH", 4)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_encoder(gpu, slide, kind, caplog):
    described = describe(kind)
    with gpu.in_use():
        found = embed(gpu.device, *described, slide)
    require_close(found, embed(CPU, *described, slide, tuning=Tuning(torch.float32)))
    assert "uncompiled" not in caplog.text


@pytest.mark.parametrize("recipe", ["hrd-paper", "stain=macenko-slide", "brightness=true"])
def test_every_way_to_normalise_colours(gpu, slide, recipe):
    described = describe("class token", recipe=recipe)
    with gpu.in_use():
        found = embed(gpu.device, *described, slide)
    require_close(found, embed(CPU, *described, slide))


@pytest.mark.parametrize("kind", ["class token", "gated, of odd width, with the mean token"])
def test_fp8_passes_its_own_check(gpu, slide, kind, caplog):
    with gpu.in_use():
        mean, least = check_fp8(*describe(kind, precision="fp8"), [Job(str(slide), 0.5, ("e",))], gpu.device, 2)
    assert 0.999 < least <= mean < 1
    assert "uncompiled" not in caplog.text


def test_after_an_overflow_the_work_goes_on_in_bfloat16(gpu, slide, caplog):
    extractor, arrays = describe("class token")
    arrays["trunk.patch_embed.proj.weight"] *= 1e6
    with gpu.in_use():
        found = embed(gpu.device, extractor, arrays, slide)
    require_close(found, embed(CPU, extractor, arrays, slide))
    assert caplog.text.count("overflows in float16, so it goes on in bfloat16") == 1


def test_more_slides_bring_no_more_waits(gpu, slide):
    """But for the wait for each batch's vectors, by which time the next batch is queued."""
    waits, described = [], describe("class token", recipe="stain=macenko")
    for count in (1, 4):
        with gpu.in_use():
            embed(gpu.device, *described, *[slide] * count)
        waits.append(gpu.waits)
    assert 0 < waits[1] <= waits[0]


def test_the_doctors_fit_agrees_with_the_cpus(gpu):
    with gpu.in_use():
        assert try_training(gpu.device) < 0.01
