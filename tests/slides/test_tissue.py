"""The default filter, on a synthetic instance of each kind of slide and of each kind of dirt."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from slidelake.slides.appearance import measure_appearance
from slidelake.slides.recipe import Tiling
from slidelake.slides.tissue import segment
from tests.slides.overviews import SHAPE, STAINS, disc, fat, film, line, noise, scan, section

SECTION = disc(190, 192, 160)
STROKE = line((150, 120), (590, 260), 44)  # across the section, and on over the glass
PENS = {
    "green": (40, 140, 90),
    "blue": (30, 70, 190),
    "light blue": (70, 150, 230),
    "red": (215, 30, 40),
    "black": (25, 25, 30),
    "orange": (240, 130, 30),
    "yellow": (240, 220, 50),
    "purple": (110, 40, 150),
    "pink": (235, 60, 150),
    "brown": (110, 65, 35),
}


def near(mask, pixels=8):
    return cv2.dilate(mask.view(np.uint8), np.ones((2 * pixels + 1,) * 2, np.uint8)).view(bool)


def assert_finds(overview, tissue, *, but=None):
    """Nearly all of the tissue, and less than one patch's worth of anything else. Borders are not judged."""
    but = np.zeros(SHAPE, bool) if but is None else but
    found = segment(overview, Tiling())
    assert found.kept[~near(~tissue, 2) & ~near(but, 12)].mean() > 0.97
    assert np.count_nonzero(found.kept & (~near(tissue) | ~near(~but, 1))) < 16**2
    return found


@pytest.mark.parametrize("strength", [0.2, pytest.param(1, marks=pytest.mark.long), 2.5])
@pytest.mark.parametrize("stain", STAINS)
def test_any_stain_is_tissue_and_not_ink_however_faded_or_dark(stain, strength):
    assert not assert_finds(scan(strength * section(SECTION, stain)), SECTION).ink.any()


@pytest.mark.parametrize("glass", [(255, 255, 255), (200, 200, 203), (228, 222, 208), (218, 230, 245)])
def test_a_pale_section_is_found_beside_a_dark_one_on_any_glass(glass):
    pale = disc(500, 192, 110)
    assert_finds(scan(2 * section(SECTION) + 0.4 * section(pale, "negative IHC"), glass), SECTION | pale)


def test_noise_shade_and_unscanned_areas_are_not_tissue():
    overview = scan(section(SECTION) + np.linspace(0, 0.12, SHAPE[1])[:, None])
    overview[:100, 400:] = 255
    overview[-100:, 400:] = 0
    assert_finds(overview, SECTION)
    assert_finds(scan(section(SECTION), grey_levels=5), SECTION)


def test_white_padding_that_cuts_through_a_section_is_not_taken_for_the_glass():
    overview = scan(section(disc(60, 60, 50)), (236, 236, 236), grey_levels=0.3)[:96, :96]
    overview[80:] = overview[:, 80:] = 255
    assert measure_appearance(overview).glass == pytest.approx([236] * 3, abs=2)


def test_a_faint_section_is_not_taken_for_the_glass_where_that_is_clipped_to_white():
    overview = scan(0.09 * section(SECTION, "negative IHC"), (255, 255, 255), grey_levels=0.1)
    assert measure_appearance(overview).glass == pytest.approx([255] * 3)


def test_pale_tissue_that_fills_the_picture_is_not_taken_for_the_glass():
    everywhere = np.ones(SHAPE, bool)
    airy = 0.2 * section(everywhere, "negative IHC") * np.maximum(1 + noise(1, 7), 0)[..., None] ** 1.5
    assert_finds(scan(airy), everywhere)


@pytest.mark.parametrize("lobule", [disc(440, 192, 150) & ~SECTION, disc(510, 192, 110)], ids=["attached", "apart"])
def test_fat_is_kept(lobule):
    assert_finds(scan(section(SECTION) + fat(lobule)), SECTION | lobule)


@pytest.mark.parametrize("stain", ["H&E", "negative IHC"])
def test_every_core_of_a_microarray_is_found_and_so_is_a_crumb(stain):
    cores = [disc(x, y, 38) for x in range(60, 560, 110) for y in range(70, 380, 120)]
    strengths = np.geomspace(0.4, 2.5, len(cores))
    density = section(np.ones(SHAPE), stain) * np.tensordot(strengths, cores, 1)[..., None]
    kept = assert_finds(scan(density), np.any(cores, axis=0)).kept
    assert min(kept[core].mean() for core in cores) > 0.9
    assert_finds(scan(section(crumb := disc(300, 200, 12), stain)), crumb)


@pytest.mark.parametrize("radius", [50, 160])
def test_a_section_that_is_out_of_focus_is_not_ink(radius):
    where = disc(190, 192, radius)
    assert not assert_finds(cv2.GaussianBlur(scan(section(where)), (0, 0), 3), where).ink.any()


@pytest.mark.parametrize("colour", [(190, 130, 175), (170, 105, 150)], ids=["pale", "dark"])
def test_a_needle_biopsy_that_is_even_or_out_of_focus_is_not_a_stroke(colour):
    core = line((60, 80), (580, 80), 70)
    sharp = disc(300, 280, 70)
    assert not assert_finds(scan(film(core, colour, blur=2) + section(sharp)), core | sharp).ink.any()


@pytest.mark.parametrize("colour", [(145, 105, 145), (240, 115, 145), (170, 120, 85)], ids=["lymphoid", "scar", "DAB"])
def test_a_dark_and_even_part_of_a_section_is_tissue(colour):
    even = disc(190, 192, 70)
    assert not assert_finds(scan(section(SECTION & ~even) + film(even, colour, blur=0.5)), SECTION).ink.any()


@pytest.mark.parametrize("stain", ["H&E", pytest.param("positive IHC", marks=pytest.mark.long)])
@pytest.mark.parametrize("pen", PENS)
def test_pen_of_any_colour_is_dropped_on_tissue_and_on_glass(pen, stain):
    found = assert_finds(scan(section(SECTION, stain) + film(STROKE, PENS[pen])), SECTION, but=STROKE)
    assert found.ink.sum() == pytest.approx(STROKE.sum(), rel=0.4)


@pytest.mark.parametrize("pen", PENS)
def test_pen_alone_is_no_tissue(pen):
    assert not segment(scan(film(STROKE, PENS[pen])), Tiling()).kept.any()


def test_the_tissue_inside_and_between_rings_is_kept():
    rings = [disc(130, 192, 55, rim=20), disc(270, 192, 55, rim=20)]
    density = section(SECTION) + film(rings[0], (45, 25, 40), blur=2) + film(rings[1], PENS["green"], blur=2)
    assert_finds(scan(density), SECTION, but=rings[0] | rings[1])


@pytest.mark.parametrize(("pen", "thickness"), [("black", 0.3), ("green", 0.4), ("blue", 0.7), ("red", 0.5)])
def test_a_stroke_is_followed_where_its_ink_runs_thin(pen, thickness):
    thinning = np.interp(np.arange(SHAPE[1]), [300, 420], [thickness, 1])[:, None]
    assert_finds(scan(section(SECTION) + thinning * film(STROKE, PENS[pen])), SECTION, but=STROKE)


def test_blood_and_colloid_are_not_ink():
    blood = disc(130, 150, 35)[..., None] * np.exp(0.15 * noise(1, 5))[..., None] * np.float32([0.15, 1.3, 1.0])
    colloid = disc(240, 240, 50)
    density = section(SECTION & ~colloid) + film(colloid, (240, 165, 210), blur=0.5) + blood
    assert not assert_finds(scan(density), SECTION).ink.any()


@pytest.mark.parametrize("stain", ["H&E", "negative IHC"])
@pytest.mark.parametrize("lean", [0, 15, 130])
def test_a_coverslips_edge_and_its_yellowed_glue_are_dropped(stain, lean):
    def band(x, width):
        return line((x, -50), (x + lean, 430), width)

    lines = film(band(430, 2) | band(438, 1) | band(480, 4), (110, 108, 100), blur=0.8)
    assert_finds(scan(section(SECTION, stain) + lines + film(band(460, 40), (240, 225, 190))), SECTION)


@pytest.mark.parametrize("stain", ["H&E", "negative IHC"])
def test_bubbles_and_dust_are_dropped(stain):
    bubbles = [(470, 100, 70), (420, 300, 30), (560, 290, 14), (590, 220, 7)]
    rims = np.any([disc(*bubble, rim=3) for bubble in bubbles], axis=0)
    air = np.any([disc(*bubble) for bubble in bubbles], axis=0)
    dust = film(noise(3, 9) > 2.9, (90, 88, 85), blur=1)
    density = section(SECTION, stain) + film(rims, (70, 70, 75), blur=1) + film(air, (240, 240, 238)) + dust
    assert_finds(scan(density), SECTION)


@given(arrays(np.uint8, st.tuples(st.integers(1, 9), st.integers(1, 9), st.just(3))), st.integers(1, 9))
def test_any_picture_gives_masks_of_its_size(pixels, zoom):
    overview = pixels.repeat(zoom, axis=0).repeat(zoom, axis=1)
    with np.errstate(all="raise"):
        found = segment(overview, Tiling())
    assert found.kept.shape == found.ink.shape == overview.shape[:2]
    assert not (found.kept & found.ink).any()
    assert (found.colour is None) == (not found.kept.any())
