"""Patches are prepared as each encoder's makers prepare them, and extractors of earlier releases stay as they were."""

import pytest
import timm
import torch
from PIL import Image
from torchvision.transforms import CenterCrop, Compose, InterpolationMode, PILToTensor, Resize

from slidelake.encoders.catalogue import ENCODERS
from slidelake.encoders.extractor import Extractor
from slidelake.encoders.inference.runner import Runner
from slidelake.encoders.weights import random_weights
from slidelake.errors import InputError
from slidelake.slides.recipe import Recipe
from slidelake.workflows.embed.request import Request, as_extractor, resolve
from tests.slides.pictures import small_slide, tissue

BICUBIC = InterpolationMode.BICUBIC
MAKERS = {
    "retccl": (1.0, 256, [Resize(256)]),
    "ctranspath": (1.0, 256, [Resize(224)]),
    "gpfm": (0.5, 256, [Resize(224, BICUBIC)]),
    "conch-v1.5": (0.5, 512, [Resize(448)]),
    "virchow": (0.5, 224, [Resize(224, BICUBIC)]),
    "virchow2-cls": (0.5, 224, [Resize(224, BICUBIC)]),
    "midnight-cls": (0.5, 224, [Resize(224)]),
    "prov-gigapath": (0.5, 256, [Resize(256, BICUBIC), CenterCrop(224)]),
}
"""The scale and the side of a patch, and how it is then resized."""
SMALL_RESNET = {"architecture": "test_resnet", "dim": None}


@pytest.mark.parametrize("name", MAKERS)
def test_a_patch_is_cut_and_resized_as_the_makers_do(lake, name):
    mpp, side, steps = MAKERS[name]
    wanted = resolve(Request(encoder=name), lake._store)
    assert (wanted.recipe.mpp, wanted.recipe.patch_px) == (mpp, side)
    encoder = wanted.encoder.model_copy(update=SMALL_RESNET | {"options": {}, "layout": "timm", "pooling": "model"})
    weights = random_weights(encoder)
    extractor = Extractor(name=name, encoder=encoder, weights_digest="", dim=weights.dim, recipe=Recipe())
    patch = Image.fromarray(tissue(2 * side, 2 * side))  # as it is read from a scan of twice the resolution
    prepared = Runner(extractor, weights.arrays, torch.device("cpu")).prepare(PILToTensor()(patch)[None], None)
    assert (prepared[0].int() - Compose([*steps, PILToTensor()])(patch)).abs().max() <= 2


def sizes(lake, name):
    extractor = as_extractor(lake._store.extractor(name))
    return round(extractor.recipe.mpp, 2), extractor.recipe.patch_px, extractor.encoder.input_px


@pytest.fixture
def embed(lake, tmp_path, monkeypatch):
    """Embeds a cohort of one slide with a shrunken RetCCL: that of this release, or that of 0.1.0."""
    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet", num_classes=0).state_dict(), tmp_path / "best_ckpt.pth")
    present = ENCODERS["retccl"].model_copy(update=SMALL_RESNET)
    first = present.model_copy(update={"mpp": 0.5, "input_px": 224, "input_sizes": ()})
    for seed, cohort in enumerate("ab"):
        small_slide(tmp_path / cohort / f"{cohort}.svs", seed=seed)
        lake.add_slides(cohort, tmp_path / cohort)

    def embed(cohort, *, as_released=False, **options):
        monkeypatch.setitem(ENCODERS, "retccl", first if as_released else present)
        return lake.embed(cohort, "retccl", weights=tmp_path / "best_ckpt.pth", **options)

    return embed


def test_retccl_takes_256_px_except_under_the_hrd_papers_recipe(lake, embed):
    embed("a", recipe="hrd-paper")
    embed("a", recipe="default", name="makers")
    embed("a", recipe="mpp=0.5,patch_px=128", name="small")
    assert sizes(lake, "retccl") == (1.14, 224, 224)
    assert sizes(lake, "makers") == (1, 256, 256)
    assert sizes(lake, "small") == (0.5, 128, 256)


@pytest.mark.parametrize("options", [{}, {"name": "dense", "recipe": "overlap=0.5"}])
def test_an_extractor_of_an_earlier_release_keeps_its_settings(lake, embed, options):
    name = options.get("name", "retccl")
    embed("a", as_released=True, **options)
    if options:
        embed("a")
        assert sizes(lake, "retccl") == (1, 256, 256)
    assert embed("b", **options).slides == 1
    assert sizes(lake, name) == (0.5, 256, 224)
    found = lake.sql(f"SELECT cohort, count(*) FROM patches WHERE extractor = '{name}' GROUP BY ALL").fetchall()
    assert dict(found)["b"] == dict(found)["a"]
    with pytest.raises(InputError, match=r"made in another way \(mpp is 0.5, not 1.0\)"):
        embed("b", name=name, recipe=f"{options.get('recipe', '')},mpp=1")
