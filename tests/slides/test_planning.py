import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.slides import write_slide
from slidelake.errors import InputError, SlideError
from slidelake.slides.plan import PatchReader, plan_patches
from slidelake.slides.recipe import Tiling, choose_recipe
from slidelake.slides.slide import open_slide
from tests.slides.pictures import tissue

COARSE = {"mpp": 8, "patch_px": 16}  # the default patch's 128 µm, on a picture at 8 µm/px


def kept(tmp_path, picture, **settings):
    with open_slide(write_slide(tmp_path / "a.svs", picture, codec="deflate", levels=(1,))) as slide:
        return {*map(tuple, (plan_patches(slide, 8, Tiling(**COARSE, **settings)).corners // 16).tolist())}


def glass(colour=(243, 243, 243)):
    return np.clip(np.random.default_rng(0).normal(colour, 1, (320, 480, 3)), 0, 255).astype(np.uint8)


def section(side, **options):
    return cv2.resize(tissue(4 * side, 4 * side, **options), (side, side), interpolation=cv2.INTER_AREA)


def square(left, top, side):
    return {(x, y) for x in range(left, left + side) for y in range(top, top + side)}


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    path = write_slide(tmp_path_factory.mktemp("slides") / "a.svs", tissue(480, 480), size=(3001, 2503))
    with open_slide(path) as opened:
        yield opened


@given(st.floats(0.2, 0.74), st.sampled_from([0.5, 1.143, 2]), st.sampled_from([0, 0.25, 0.5]))
def test_patches_are_cut_in_micrometres(slide, mpp, patch_mpp, overlap):
    plan = plan_patches(slide, mpp, Tiling(mpp=patch_mpp, patch_px=224, overlap=overlap, tissue="none"))
    assert plan.extent * mpp == pytest.approx(224 * patch_mpp, rel=0.004)
    assert plan.side * 1.07 >= min(224, plan.extent)
    assert (plan.corners + plan.extent <= [3001 + 1, 2503 + 1]).all()
    assert np.diff(np.unique(plan.corners[:, 0])) == pytest.approx(plan.extent * (1 - overlap), rel=0.01)
    assert plan.corners[:, 0].max() + 2 * plan.extent > 3001


@pytest.mark.parametrize(
    ("mpp", "patch_mpp", "decoded_at"), [(0.25, 0.5, 0.5), (0.5, 1.143, 0.5), (0.25, 1, 0.5), (0.5, 2, 1)]
)
def test_a_reduced_decode_skips_only_what_the_lens_or_the_resize_blurs(tmp_path, mpp, patch_mpp, decoded_at):
    with open_slide(write_slide(tmp_path / "a.svs", tissue(240, 240), levels=(1,))) as flat:
        assert plan_patches(flat, mpp, Tiling(mpp=patch_mpp, patch_px=32)).layer.downsample * mpp == decoded_at


def test_a_coarse_scan_is_not_enlarged(slide):
    with pytest.raises(SlideError, match="too coarse"):
        plan_patches(slide, 1.0, Tiling())


@pytest.mark.parametrize("method", ["stained", "otsu"])
@pytest.mark.parametrize("colour", [(255, 255, 255), (243, 243, 243), (200, 200, 203), (0, 0, 0)])
def test_a_blank_slide_has_no_patches(tmp_path, method, colour):
    assert not kept(tmp_path, glass(colour), tissue=method)


@pytest.mark.parametrize("method", ["stained", "otsu"])
def test_a_slide_that_is_all_tissue_is_kept_whole(tmp_path, method):
    assert kept(tmp_path, section(160), tissue=method) == square(0, 0, 10)


@pytest.mark.parametrize("colour", [(243, 243, 243), (205, 205, 205), (226, 220, 212)])
def test_pale_tissue_is_kept_beside_dark_and_grey_glass_is_not(tmp_path, colour):
    picture = glass(colour)
    picture[32:160, 32:160] = section(128, strength=2) * (np.array(colour) / 245)
    picture[160:288, 320:448] = section(128, strength=0.18) * (np.array(colour) / 245)
    assert kept(tmp_path, picture) == square(2, 2, 8) | square(20, 10, 8)


@pytest.mark.parametrize("ink", [(40, 140, 90), (30, 90, 190), (215, 30, 40), (25, 25, 30), (150, 150, 150)])
def test_pen_and_a_coverslips_edge_are_not_tissue(tmp_path, ink):
    picture = glass()
    picture[32:160, 32:160] = section(128)
    cv2.line(picture, (300, 20), (400, 300), ink, 40)
    assert kept(tmp_path, picture) == square(2, 2, 8)


@pytest.mark.parametrize("method", ["stained", "otsu"])
def test_large_holes_are_left_out_and_small_ones_filled(tmp_path, method):
    picture = glass()
    picture[32:224, 32:224] = section(192)
    picture[64:128, 64:128] = picture[160:176, 160:176] = 243
    assert kept(tmp_path, picture, tissue=method) == square(2, 2, 12) - square(4, 4, 4)


@pytest.mark.parametrize(("name", "mpp"), [("no-tissue-red-pen", 2), ("wsi-blue-pen", 32), ("tcga-green-pen", 4)])
def test_real_pen_is_rejected(real_data, tmp_path, name, mpp):
    # These pictures state no scale. At the one given, their strokes are 0.3 to 1 mm wide, as a pen's are.
    with Image.open(real_data / "slides" / "pen" / f"{name}.png") as original:
        original.resize([side * mpp // 8 for side in original.size]).save(tmp_path / "a.png", compress_level=1)
    with open_slide(tmp_path / "a.png") as picture:
        ours, otsu = (plan_patches(picture, 8, Tiling(**COARSE, tissue=it)) for it in ("stained", "otsu"))
    red, green, _ = ours.overview.pixels.astype(int).transpose(2, 0, 1)
    ink = otsu.tissue if "red" in name else green > red + 20  # no H&E is greener than it is red
    assert (otsu.tissue & ink).sum() > 0.3 * ink.sum() > 0
    assert (ours.tissue & ink).sum() < 0.02 * ink.sum()
    assert (len(ours.corners) == 0) == ("red" in name)


def test_the_hrd_recipe_rejects_patches_without_edges(tmp_path):
    picture = np.full((224, 672, 3), 240, np.uint8)
    picture[:, 224:448], picture[:, 448:] = tissue(224, 224), (220, 120, 200)
    with open_slide(write_slide(tmp_path / "a.svs", picture, levels=(1,))) as opened:
        chunk = PatchReader(plan_patches(opened, 256 / 224, choose_recipe("hrd-paper", {}).tiling))(slice(None))
    assert (chunk.corners.tolist(), chunk.background) == ([[224, 0]], 2)


def test_a_recipe_is_a_preset_and_changes():
    recipe = choose_recipe("hrd-paper, overlap=0.5,stain=none", {"patch_px": 512})
    assert (recipe.mpp * recipe.patch_px, recipe.overlap, recipe.stain) == (256, 0.5, "none")
    assert recipe == choose_recipe({"preset": "hrd-paper", "overlap": 0.5, "stain": "none"}, {})
    assert choose_recipe(None, {"patch_px": 512}).patch_px == 512


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hrd_paper", "Did you mean 'hrd-paper'"),
        ("overlap=1", "overlap"),
        ("mp=1", "not a setting"),
        ("mpp=nan", "mpp"),
    ],
)
def test_a_wrong_recipe_is_named(text, message):
    with pytest.raises(InputError, match=message):
        choose_recipe(text, {})
