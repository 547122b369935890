"""Which of a file's images, and which focal plane, is read."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.slide_formats import pad, reduce, write_dicom, write_ndpi
from slidelake.errors import SlideError
from slidelake.slides import mosaic, samples
from slidelake.slides.plan import PatchReader, plan_patches
from slidelake.slides.recipe import Tiling
from slidelake.slides.slide import open_slide
from tests.slides.layouts import blurred, difference, pixels_of, read_whole, resolution, section, write_ome

SCAN = section()
OTHER = section(300, 260, seed=1)
LABEL = section(640, 400, seed=2)  # larger than the scan


@pytest.mark.parametrize(
    "first",
    [
        ("label", None, LABEL),
        ("a.vsi - macro image", 0.5, LABEL),
        ("Label Image (RGB)", 0.5, LABEL),
        ("overview", 2.0, LABEL),
        (None, 2.0, LABEL),
        (None, None, LABEL),
        ("mask", 0.5, SCAN),
        ("ScanOverview", 0.5, LABEL),
    ],
    ids=lambda image: f"{image[0]}-{image[1]}",
)
def test_a_label_or_an_overview_is_left_out_and_named(tmp_path, first):
    slide, pixels = read_whole(write_ome(tmp_path / "a.ome.tif", first, ("macrophages 20x", 0.5, SCAN)))
    np.testing.assert_array_equal(pixels, SCAN)
    assert slide.stated_mpp == (0.5, 0.5)
    assert slide.notes[0] == "read 'macrophages 20x'"
    assert slide.notes[1].startswith(f"left out '{first[0] or 'Image0'}'")


@pytest.mark.parametrize("mpp", [0.5, None])
def test_a_scan_may_be_named_after_a_file_with_any_name(tmp_path, mpp):
    path = write_ome(tmp_path / "a.ome.tif", ("liver_macro.czi #1", mpp, SCAN), ("label image", None, LABEL))
    np.testing.assert_array_equal(read_whole(path)[1], SCAN)


@pytest.mark.parametrize(
    ("name", "mpp", "other"),
    [
        ("MAP2 IHC", None, (None, None)),
        ("double label CD3", 0.5, (None, 4.0)),
        ("liver macro.ndpi #1", None, (None, None)),
        ("liver_macro", 0.5, ("liver_macro - label", 0.5)),
    ],
)
def test_a_word_in_a_scans_name_does_not_make_it_lose_to_its_label(tmp_path, name, mpp, other):
    slide, pixels = read_whole(write_ome(tmp_path / "a.ome.tif", (name, mpp, SCAN), (*other, OTHER)))
    np.testing.assert_array_equal(pixels, SCAN)
    assert slide.is_plain


@pytest.mark.parametrize("description", ["Case 17\nLabel: S21-1234", "Macro-dissected tumour"])
def test_a_scans_description_may_mention_a_label(tmp_path, description):
    tifffile.imwrite(tmp_path / "a.tif", SCAN, tile=(128, 128), description=description, metadata=None)
    np.testing.assert_array_equal(read_whole(tmp_path / "a.tif")[1], SCAN)


def test_an_unnamed_macro_image_that_is_larger_than_the_scan_is_no_scene(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.svs") as tiff:
        tiff.write(SCAN, tile=(128, 128), description="Aperio GT450|MPP = 0.5", metadata=None)
        tiff.write(LABEL, metadata=None)
    np.testing.assert_array_equal(read_whole(tmp_path / "a.svs")[1], SCAN)


def test_a_label_with_the_scans_resolution_tags_is_no_scene(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(SCAN, metadata={"PhysicalSizeX": 0.5}, **resolution(0.5))
        tiff.write(LABEL, **resolution(0.5))
    np.testing.assert_array_equal(read_whole(tmp_path / "a.ome.tif")[1], SCAN)


def test_a_file_that_holds_only_a_label_is_refused(tmp_path):
    with pytest.raises(SlideError, match="no scan, only label"):
        read_whole(write_ome(tmp_path / "a.ome.tif", ("label", None, LABEL)))


def test_the_label_of_a_fluorescence_scan_is_not_taken_for_the_scan(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(OTHER, photometric="rgb")
        tiff.write(np.zeros((2, 400, 400), np.uint16), metadata={"axes": "CYX", "PhysicalSizeX": 0.5})
    with pytest.raises(SlideError, match="8-bit RGB"):
        read_whole(tmp_path / "a.ome.tif")


@pytest.mark.parametrize("second", [OTHER, section(seed=3)], ids=["smaller", "as large"])
def test_every_scene_is_cut_on_a_grid_of_its_own(tmp_path, second):
    path = write_ome(tmp_path / "a.ome.tif", ("A", 0.5, second), ("label", None, LABEL), ("B", 0.5, SCAN))
    with open_slide(path) as slide:
        plan = plan_patches(slide, 0.5, Tiling(tissue="none", patch_px=100))
        patches = PatchReader(plan)(slice(None)).pixels
    expected = [
        scene[y : y + 100, x : x + 100]
        for scene in (second, SCAN)
        for y in range(0, scene.shape[0] - 99, 100)
        for x in range(0, scene.shape[1] - 99, 100)
    ]
    np.testing.assert_array_equal(patches, expected)
    assert slide.notes == ["read 'A' at x 0, y 0", "read 'B' at x 1024, y 0", "left out 'label'"]


@pytest.mark.parametrize("lost_bytes", [100, 300_000])
def test_a_file_that_is_cut_short_does_not_pass_for_one_with_fewer_scenes(tmp_path, lost_bytes):
    path = write_ome(tmp_path / "a.ome.tif", ("A", 0.5, SCAN), ("B", 0.5, OTHER))
    path.write_bytes(path.read_bytes()[:-lost_bytes])
    with pytest.raises(SlideError, match="cut short"):
        read_whole(path)


def test_no_more_of_a_small_scene_is_cut_than_it_has():
    sides = []

    def cutter(corners, side):
        sides.append(side)
        return lambda run: (np.zeros((1, side, side, 3), np.uint8), [True])

    fine = SimpleNamespace(downsample=1, reduced=False, cutter=cutter)
    layer = mosaic.MosaicLayer([((1024, 0, 300, 200), [fine])], 100, reduced=False)
    (square,), _ = layer.cutter(np.array([[0, 0]]), 30)(slice(None))
    assert sides == [300]
    assert np.argwhere(square[..., 0] == 0).tolist() == [[y, x] for y in (0, 1) for x in (10, 11, 12)]


def test_many_pages_of_one_size_are_not_all_compared_with_each_other(tmp_path, monkeypatch):
    likeness = Mock(wraps=samples.likeness)
    monkeypatch.setattr(samples, "likeness", likeness)
    pages = [(section(64, 64, seed=seed)[16:, 16:], False) for seed in range(12)]
    with open_slide(write_pages(tmp_path / "a.tif", *pages)) as slide:
        assert len(slide.scenes) == 12
    assert likeness.call_count < 4 * 12


@given(st.lists(st.tuples(st.integers(1, 200_000), st.integers(1, 200_000)), min_size=1, max_size=12))
def test_scenes_never_touch(sizes):
    places = np.array(mosaic.arrange(sizes))
    starts, ends = places[:, :2], places[:, :2] + places[:, 2:]
    touch = ((starts[:, None] <= ends) & (starts <= ends[:, None])).all(axis=2)
    np.testing.assert_array_equal(places[:, 2:], sizes)
    np.testing.assert_array_equal(touch, np.eye(len(sizes)))


def test_levels_that_are_stored_as_images_of_their_own_are_not_scenes(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for level in (1, 2, 4):  # nothing marks them as reduced, and all state the same scale
            tiff.write(reduce(SCAN, level), tile=(64, 64), metadata=None, **resolution(0.5))
    with open_slide(tmp_path / "a.tif") as slide:
        assert (slide.width, slide.notes) == (512, [])
        np.testing.assert_array_equal(pixels_of(slide, downsample=4), reduce(SCAN, 4))


@pytest.mark.parametrize(("picture", "levels"), [(np.full_like(SCAN, 243), (1, 2)), (SCAN, (1, 8, 128))])
def test_a_level_with_too_little_to_compare_is_no_scene(tmp_path, picture, levels):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for level in levels:
            tiff.write(picture[::level, ::level], tile=(64, 64), metadata=None, **resolution(0.5))
    with open_slide(tmp_path / "a.tif") as slide:
        assert (slide.width, slide.notes) == (512, [])


def write_pages(path, *pages):
    """Each is its pixels, and whether it is marked as a level. All state the same scale."""
    with tifffile.TiffWriter(path) as tiff:
        for pixels, marked in pages:
            tiff.write(pixels, tile=(64, 64), subfiletype=int(marked), metadata=None, **resolution(0.5))
    return path


def test_padded_levels_that_are_not_marked_are_not_scenes(tmp_path):
    scan = section(600, 420)
    levels = [(pad(reduce(scan, level), 64), False) for level in (2, 4)]
    with open_slide(write_pages(tmp_path / "a.tif", (scan, False), *levels)) as slide:
        assert (slide.width, slide.notes) == (600, [])
        np.testing.assert_array_equal(pixels_of(slide, downsample=4), reduce(scan, 4))


@pytest.mark.parametrize(
    "others",
    [[(reduce(SCAN, 4), True), (LABEL, False)], [(reduce(SCAN, 32), False)]],
    ids=["beside a pyramid", "far smaller"],
)
def test_a_nameless_page_with_the_scans_tags_is_no_scene(tmp_path, others):
    slide, pixels = read_whole(write_pages(tmp_path / "a.tif", (SCAN, False), *others))
    np.testing.assert_array_equal(pixels, SCAN)
    assert slide.notes == ["read 'image 1'", "left out 'image 2' (0.5 µm/px)"]
    assert slide.is_plain


def test_the_first_and_largest_page_is_no_label_though_only_another_has_levels(tmp_path):
    path = write_pages(tmp_path / "a.tif", (SCAN, False), (OTHER, False), (reduce(OTHER, 2), True))
    with open_slide(path) as slide:
        assert len(slide.scenes) == 2


def test_a_label_that_is_marked_as_a_level_is_not_read_as_one(tmp_path):
    slide, _ = read_whole(write_pages(tmp_path / "a.tif", (SCAN, False), (LABEL[:128, 200:328], True)))
    assert [layer.downsample for layer in slide.layers] == [1]
    assert slide.notes == ["left out a pyramid level that does not match the scan"]


def test_a_pixel_spacing_that_was_rounded_does_not_pass_for_padding(tmp_path):
    write_dicom(tmp_path / "0.dcm", [SCAN], mpp=0.5)
    write_dicom(tmp_path / "1.dcm", [reduce(SCAN, 2)], mpp=1.03)
    slide, _ = read_whole(tmp_path)
    assert (slide.layers_for(2)[0].downsample, slide.notes) == (2, [])


def aperio_stack(path, planes):
    with tifffile.TiffWriter(path := path.with_suffix(".svs")) as tiff:
        for level in (1, 4):
            for plane in planes:
                tiff.write(reduce(plane, level), tile=(64, 64), description="Aperio GT450|MPP = 0.5", metadata=None)
    return path


def dicom_file_for_each(path, planes):
    for number, plane in enumerate(planes):
        write_dicom(path / f"{number}.dcm", [plane])
    return path


STACKS = {
    "ome": lambda path, planes: write_ome(path.with_suffix(".ome.tif"), ("scan", 0.5, np.stack(planes))),
    "aperio": aperio_stack,
    "dicom": lambda path, planes: write_dicom(path / "0.dcm", planes),
    "dicom files": dicom_file_for_each,
    "ndpi": lambda path, planes: write_ndpi(path.with_suffix(".ndpi"), dict(zip((0, 1, 2), planes, strict=True))),
}


@pytest.mark.parametrize(("layout", "sharp"), [*((layout, 1) for layout in STACKS), ("ome", 0), ("ome", 2)])
def test_the_sharp_focal_plane_is_read(tmp_path, layout, sharp):
    planes = [blurred(SCAN, 8), blurred(SCAN, 1)]
    planes.insert(sharp, SCAN)
    slide, pixels = read_whole(STACKS[layout](tmp_path / "a", planes))
    assert slide.notes == [f"read focal plane {sharp + 1} of 3, the sharpest"]
    assert np.argmin([difference(pixels, plane) for plane in planes]) == sharp
