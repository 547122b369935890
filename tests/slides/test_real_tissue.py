"""The default filter on real overviews, which are taken to be at 8 µm/px."""

import cv2
import numpy as np
import pytest
from PIL import Image

from slidelake.slides.plan import plan_patches
from slidelake.slides.recipe import Tiling
from slidelake.slides.slide import open_slide

SIDE = 16


@pytest.fixture(scope="module")
def cases(real_data):
    if not (folder := real_data.parent / "cases").is_dir():
        pytest.skip("no real overviews beside the real data")
    return folder


def shares(mask):
    rows, columns = mask.shape[0] // SIDE, mask.shape[1] // SIDE
    return mask[: rows * SIDE, : columns * SIDE].reshape(rows, SIDE, columns, SIDE).mean(axis=(1, 3))


def cut(cases, name):
    """The picture, and which squares of its grid are kept."""
    with open_slide(cases / "tissue" / f"{name}.png") as slide:
        plan = plan_patches(slide, 8, Tiling(mpp=8, patch_px=SIDE))
    kept = np.zeros_like(shares(plan.tissue), bool)
    kept[plan.corners[:, 1] // SIDE, plan.corners[:, 0] // SIDE] = True
    return plan.overview.pixels, kept


def test_pale_ihc_gives_about_as_many_patches_as_the_next_section(cases):
    assert cut(cases, "lung_ihc")[1].sum() >= 0.75 * cut(cases, "lung_he")[1].sum() > 250


def test_solid_ihc_tissue_is_kept_and_the_glass_around_it_is_not(cases):
    pixels, kept = cut(cases, "kidney_ck")
    tinted = shares(cv2.blur(pixels.min(axis=2), (5, 5)) < np.median(pixels[:20, :20]) - 10)
    assert kept[tinted > 0.9].mean() >= 0.97
    assert kept[tinted == 0].mean() < 0.05


def test_streaky_red_pen_is_dropped(cases):
    _, kept = cut(cases, "pen_red")
    with Image.open(cases / "pen_red_mask.png") as mask:
        ink = shares(np.asarray(mask.convert("L")) > 0) > 0.5
    assert ink.sum() == 110
    assert kept[ink].sum() <= 5
    assert kept[15:45, 15:42].mean() > 0.98  # the middle of the section


def test_the_tissue_between_rings_is_kept_without_them(cases):
    pixels, kept = cut(cases, "pen_rings")
    hue, saturation, value = cv2.split(cv2.cvtColor(cv2.blur(pixels, (3, 3)), cv2.COLOR_RGB2HSV))
    mauve = (hue > 140) & (hue < 170) & (saturation > 25) & (saturation < 110) & (value > 150)
    assert kept[shares(mauve) > 0.95].mean() > 0.9
    assert not kept[shares((value < 110) | (saturation > 150)) > 0.25].any()


def test_a_coverslips_edge_is_dropped_and_both_pieces_are_kept(cases):
    _, kept = cut(cases, "coverslip_ihc")
    assert not kept[:7].any()
    assert not kept[:, :33].any()
    assert kept[18:22, 46:53].all()
    assert kept[15:18, 63:71].all()
