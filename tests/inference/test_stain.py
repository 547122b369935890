"""Macenko normalisation against the published procedure, written out plainly in NumPy."""

import numpy as np
import pytest
import torch

from benchmarks.slides import write_slide
from slidelake.encoders.inference.stain import Colours, estimate_stains, fit_colours, normalise
from slidelake.errors import SlideError
from slidelake.slides.plan import PatchReader, plan_patches
from slidelake.slides.recipe import choose_recipe
from slidelake.slides.slide import open_slide
from tests.slides.pictures import STAINS, tissue

TARGET = np.array([[0.5059, 0.7688, 0.3912], [0.0847, 0.8375, 0.5399]])
TARGET_PEAKS = np.array([2.9991, 1.3778])


def density(image):
    return -np.log(np.maximum(image.reshape(-1, 3), 1) / 255)


def plain_stains(slide):
    od = density(np.clip(255.0 * slide / np.percentile(slide, 90), 0, 255))
    od = od[(od > 0.15).any(axis=1)]
    first, second = np.linalg.svd(od - od.mean(axis=0), full_matrices=False)[2][:2]
    first, second = first * np.sign(first[0]), second * np.sign(second[0])
    angles = np.percentile(np.arctan2(od @ second, od @ first), [1, 99])
    return np.array(sorted((np.cos(it) * first + np.sin(it) * second for it in angles), key=lambda stain: -stain[0]))


def plain_macenko(patch, stains, among):
    amounts, all_amounts = (np.linalg.lstsq(stains.T, density(image).T)[0].T for image in (patch, among))
    amounts *= TARGET_PEAKS / np.percentile(all_amounts, 99, axis=0)
    return np.clip(255 * np.exp(-amounts @ TARGET), 0, 255).astype(np.uint8).reshape(patch.shape)


def ours(patches, colours):
    return normalise(torch.from_numpy(patches).permute(0, 3, 1, 2), colours).permute(0, 2, 3, 1).numpy().astype(int)


def patches_and_colours(path, mpp, recipe):
    recipe = choose_recipe(recipe, {})
    with open_slide(path) as slide:
        plan = plan_patches(slide, mpp, recipe.tiling)
        whole = plan.layer.cutter(np.zeros((1, 2), int), round(max(slide.bounds) / plan.layer.downsample))
        shape = [slice(round(side / plan.layer.downsample)) for side in (slide.height, slide.width)]
        return whole(slice(None))[0][0][*shape], PatchReader(plan)(slice(None)).pixels, fit_colours(plan, recipe)


def test_a_batch_is_normalised_as_each_patch_would_be():
    patches = np.stack([tissue(64, 64, seed=seed, strength=0.5 + seed / 2) for seed in range(3)])
    expected = [plain_macenko(patch, STAINS, patch) for patch in patches]
    difference = np.abs(ours(patches, Colours(1.1, np.linalg.pinv(STAINS).T)) - expected)
    assert difference.max() <= 1
    assert difference.mean() < 0.01


def test_a_real_slide_is_normalised_as_published(real_data):
    slide, patches, colours = patches_and_colours(real_data / "slides" / "CMU-1-Small-Region.svs", 0.499, "hrd-paper")
    assert colours.gain == pytest.approx(255 / np.percentile(slide, 90), rel=0.01)
    stains = plain_stains(slide)
    expected = [plain_macenko(patch, stains, patch) for patch in patches[::3]]
    assert np.abs(ours(patches[::3], colours) - expected).mean() < 2  # we fit on a sample of the pixels
    assert np.abs(patches[::3].astype(int) - expected).mean() > 5


def test_slide_level_scaling_keeps_pale_patches_pale(tmp_path):
    picture = np.hstack([tissue(224, 224, strength=strength) for strength in (1, 0.4)])
    path = write_slide(tmp_path / "a.svs", picture, codec="deflate", levels=(1,))
    slide, patches, colours = patches_and_colours(path, 256 / 224, "hrd-paper,stain=macenko-slide,min_edges=0")
    stains = np.linalg.pinv(colours.unmixing).T
    assert np.abs(ours(patches, colours) - [plain_macenko(patch, stains, slide) for patch in patches]).mean() < 0.5


def test_known_stains_are_recovered():
    stains = STAINS / np.linalg.norm(STAINS, axis=1, keepdims=True)
    amounts = np.random.default_rng(0).uniform(-0.3, 1.5, (20_000, 2)).clip(0)
    np.testing.assert_allclose(estimate_stains(255 * np.exp(-amounts @ stains)), stains, atol=0.01)


def test_white_and_black_patches_survive():
    patches = np.stack([np.full((32, 32, 3), level, np.uint8) for level in (255, 0)])
    white, black = ours(patches, Colours(1.0, np.linalg.pinv(STAINS).T))
    assert (white == 255).all()
    assert black.max() < 200


def test_glass_has_no_stains():
    with pytest.raises(SlideError, match="too little stain"):
        estimate_stains(np.full((1000, 3), 250.0))


def test_brightness_alone():
    assert ours(np.array([[[[0, 100, 250]]]], np.uint8), Colours(1.25)).ravel().tolist() == [0, 125, 255]
