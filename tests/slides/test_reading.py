"""Our pixels against OpenSlide's, or against the picture that was written."""

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.slides import CODECS, write_slide
from slidelake.errors import SlideError
from slidelake.slides.page import Page
from slidelake.slides.plan import PatchReader, plan_patches
from slidelake.slides.readers.with_openslide import RegionLayer
from slidelake.slides.recipe import Tiling
from slidelake.slides.slide import open_slide
from slidelake.slides.tiles import TileLayer
from tests.slides.mirax import mirax_slide
from tests.slides.pictures import damage, leica_slide, small_slide, tissue

PICTURE = tissue(1100, 790)
EVERYTHING = Tiling(tissue="none")


def read(path, mpp, tiling=EVERYTHING):
    with open_slide(path) as slide:
        plan = plan_patches(slide, mpp, tiling)
        return plan, PatchReader(plan)(slice(None))


def by_openslide(path, corners, extent):
    with openslide.OpenSlide(path) as slide:
        return np.stack([slide.read_region(corner, 0, (extent, extent)).convert("RGB") for corner in corners.tolist()])


def crops(picture, corners, extent):
    return np.stack([picture[y : y + extent, x : x + extent] for x, y in corners])


def error(ours, reference):
    """In grey levels, once the reference is averaged down to our size."""
    reduced = [cv2.resize(patch, ours.shape[1:3], interpolation=cv2.INTER_AREA) for patch in reference]
    return np.abs(ours.astype(float) - reduced).mean()


@pytest.mark.parametrize("tile", [240, 512])
@pytest.mark.parametrize("codec", CODECS)
def test_full_and_reduced_tiles_match_openslide(tmp_path, codec, tile):
    path = write_slide(tmp_path / "a.svs", PICTURE, codec=codec, tile=tile, levels=(1, 4))
    plan, chunk = read(path, 0.5)
    assert isinstance(plan.layer, TileLayer)
    assert len(chunk.corners) == 4 * 3
    assert error(chunk.pixels, by_openslide(path, chunk.corners, 256)) <= 0.5 * (codec == "jpeg2000-ycbcr")
    assert error(chunk.pixels, crops(PICTURE, chunk.corners, 256)) < 5

    plan, chunk = read(path, 0.25)
    assert (plan.extent, plan.side) == (512, 512 if codec == "deflate" else 256)
    assert error(chunk.pixels, by_openslide(path, chunk.corners, 512)) < 1.5


@pytest.mark.parametrize(("mpp", "tolerance"), [(0.5, 2), (0.25, 2.5)])  # a reduced decode also sharpens
def test_jpeg2000_with_subsampled_colours_as_aperio_scanners_write_it(tmp_path, mpp, tolerance):
    # tissue(64, 64) in YCbCr, through `opj_compress -F 64,64,3,8,u@1x1:2x1:2x1 -mct 0 -I -n 4 -r 4`
    tiles = iter(64 * [Path(__file__).with_name("synthetic-422.j2k").read_bytes()])
    layout = {"shape": (512, 512, 3), "dtype": "uint8", "tile": (64, 64), "compression": 33003, "photometric": "rgb"}
    tifffile.imwrite(tmp_path / "a.svs", tiles, **layout, description="Aperio", metadata=None)
    plan, chunk = read(tmp_path / "a.svs", mpp)
    assert error(chunk.pixels, by_openslide(tmp_path / "a.svs", chunk.corners, plan.extent)) < tolerance


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs"])
def test_real_slides_match_openslide(real_data, name):
    path = real_data / "slides" / name
    with open_slide(path) as slide:
        corners = np.array([[1000, 1000], [1200, 1896], [slide.width - 256, slide.height - 256]])
        layer = slide.layers_for(1)[0]
        pixels, intact = layer.cutter(corners, 256)(slice(None))
        reduced = [it for it in slide.layers if it.downsample in (2, 4, 8)]
        smaller = [it.cutter(corners[:2], round(256 / it.downsample))(slice(None))[0] for it in reduced]
    reference = by_openslide(path, corners, 256)
    assert isinstance(layer, TileLayer)
    assert intact.all()
    assert error(pixels, reference) < 0.6
    assert smaller
    for patches in smaller:
        assert np.abs(patches.mean(axis=(1, 2)) - reference[:2].mean(axis=(1, 2))).max() < 2


@pytest.fixture(scope="module")
def lossless(tmp_path_factory):
    path = write_slide(tmp_path_factory.mktemp("slides") / "a.svs", PICTURE, codec="deflate", tile=112, levels=(1,))
    with open_slide(path) as slide:
        yield slide.layers[0]


@given(st.lists(st.tuples(st.integers(0, 1099), st.integers(0, 789)), min_size=1, max_size=8), st.integers(1, 300))
def test_any_squares_are_cut_exactly_and_white_beyond_the_edge(lossless, corners, side):
    cut = lossless.cutter(np.array(corners), side)
    with ThreadPoolExecutor(3) as pool:
        squares = [pixels[0] for pixels, _ in pool.map(cut, [slice(at, at + 1) for at in range(len(corners))])]
    padded = np.pad(PICTURE, [(0, side), (0, side), (0, 0)], constant_values=255)
    np.testing.assert_array_equal(squares, crops(padded, corners, side))


@pytest.mark.parametrize("codec", ["jpeg-ycbcr", "jpeg-rgb"])
def test_overlapping_patches_decode_each_tile_once(tmp_path, monkeypatch, codec):
    decoded, read_tiles = [], Page.read
    with open_slide(small_slide(tmp_path / "a.svs", codec=codec)) as slide:
        plan = plan_patches(slide, 0.5, Tiling(overlap=0.75))
        monkeypatch.setattr(Page, "read", lambda self, tiles: decoded.extend(tiles) or read_tiles(self, tiles))
        reader = PatchReader(plan)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(reader, [slice(at, at + 2) for at in range(0, len(plan.corners), 2)]))
    assert len(plan.corners) == 9 * 5
    assert sorted(decoded) == list(range(4 * 3))


@pytest.mark.parametrize(
    ("layout", "tolerance"),
    [
        ({"tile": (256, 256), "compression": "jpeg"}, 3),
        ({"tile": (256, 256), "compression": "jpeg2000", "compressionargs": {"reversible": True}}, 0),
        ({"tile": (128, 256), "compression": "lzw"}, 0),
        ({"tile": (256, 256), "compression": "zlib", "planarconfig": "separate"}, 0),
        ({"rowsperstrip": 100, "compression": "zlib"}, 0),
        ({"rowsperstrip": 208, "compression": "jpeg"}, 3),
        ({"rowsperstrip": 100, "planarconfig": "separate"}, 0),
        ({}, 0),
    ],
)
def test_ome_tiff_in_any_layout(tmp_path, layout, tolerance):
    path = tmp_path / "a.ome.tif"
    stored = PICTURE.transpose(2, 0, 1) if "planarconfig" in layout else PICTURE
    scale = {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}
    tifffile.imwrite(path, stored, photometric="rgb", metadata=scale, **layout)
    with open_slide(path) as slide:
        assert slide.stated_mpp == (0.5, 0.5)
    _, chunk = read(path, 0.5)
    assert len(chunk.corners) == 4 * 3
    assert error(chunk.pixels, crops(PICTURE, chunk.corners, 256)) <= tolerance


def test_an_ome_pyramid_is_read_from_its_nearest_level(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tiff") as tiff:
        tiff.write(PICTURE, tile=(256, 256), photometric="rgb", subifds=1)
        tiff.write(PICTURE[::2, ::2], tile=(256, 256), photometric="rgb", subfiletype=1)
    _, chunk = read(tmp_path / "a.ome.tiff", 0.25)
    np.testing.assert_array_equal(chunk.pixels, crops(PICTURE[::2, ::2], chunk.corners // 2, 256))


def test_the_real_ome_tiff_that_openslide_refuses(real_data):
    path = real_data / "slides" / "OS-1-detail.ome.tif"
    with open_slide(path) as slide:
        assert slide.stated_mpp == pytest.approx((0.227, 0.227), abs=1e-3)
    _, chunk = read(path, 0.5)
    assert len(chunk.corners) == 16
    assert error(chunk.pixels, crops(tifffile.imread(path), chunk.corners, 256)) < 0.5


def test_a_dicom_folder_is_one_slide(real_data):
    folder = real_data / "slides" / "dicom_camelyon_jpeg"
    with open_slide(folder) as slide:
        assert slide.stated_mpp[0] == pytest.approx(29, abs=1)
    _, chunk = read(folder, 0.5)
    np.testing.assert_array_equal(chunk.pixels, by_openslide(next(folder.iterdir()), chunk.corners, 256))


def test_a_dicom_folder_of_two_slides_is_refused(real_data, tmp_path):
    original = next((real_data / "slides" / "dicom_camelyon_jpeg").iterdir())
    with openslide.OpenSlide(original) as slide:
        series = slide.properties["dicom.SeriesInstanceUID"].encode()
    shutil.copyfile(original, tmp_path / "a.dcm")
    (tmp_path / "b.dcm").write_bytes(original.read_bytes().replace(series, b"2" + series[1:]))
    with pytest.raises(SlideError, match=r"2 slides.*folder of its own"), open_slide(tmp_path, verify=True):
        pass


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_plain_pictures_are_white_where_transparent(tmp_path, name):
    picture = np.dstack([PICTURE, np.full(PICTURE.shape[:2], 255, np.uint8)])[:300, :600]
    picture[:, 400:] = 0
    Image.fromarray(picture).save(tmp_path / name, compress_level=1)
    _, chunk = read(tmp_path / name, 0.5)
    np.testing.assert_array_equal(chunk.pixels[0], PICTURE[:256, :256])
    assert (chunk.pixels[1][:, 400 - 256 :] == 255).all()


def test_only_the_scanned_area_of_a_leica_slide_is_cut(tmp_path):
    leica_slide(tmp_path / "a.scn", PICTURE)
    plan, chunk = read(tmp_path / "a.scn", 0.5)
    assert isinstance(plan.layer, RegionLayer)
    assert chunk.corners[0].tolist() == [700, 300]
    np.testing.assert_array_equal(chunk.pixels, crops(PICTURE, chunk.corners - [700, 300], 256))
    unscanned, _ = plan.layer.cutter(np.array([[0, 0]]), 64)(slice(None))
    assert (unscanned == 255).all()


@pytest.mark.parametrize(("mpp", "level"), [(0.5, 1), (0.25, 2)])
def test_only_the_scanned_area_of_a_mirax_slide_is_cut(tmp_path, mpp, level):
    picture = tissue(1024, 1024)
    with open_slide(mirax_slide(tmp_path / "a.mrxs", picture, mpp=mpp), verify=True) as slide:
        assert slide.stated_mpp == (mpp, mpp)
    plan, chunk = read(tmp_path / "a.mrxs", mpp, Tiling())
    assert (plan.layer.downsample, len(chunk.corners)) == (level, (4 // level) ** 2)
    assert error(chunk.pixels, crops(picture, chunk.corners - 1024, plan.extent)) < 2.5
    unscanned, _ = plan.layer.cutter(np.array([[0, 0]]), 64)(slice(None))
    assert (unscanned == 255).all()


def test_tiles_that_were_never_scanned_are_white(tmp_path):
    tile = imagecodecs.zlib_encode(PICTURE[:256, :256].copy())
    layout = {"shape": (256, 768, 3), "dtype": "uint8", "tile": (256, 256), "compression": "zlib"}
    tifffile.imwrite(tmp_path / "a.tif", iter([tile, b"", tile]), **layout)
    _, chunk = read(tmp_path / "a.tif", 0.5)
    np.testing.assert_array_equal(chunk.pixels[:2], [PICTURE[:256, :256], np.full((256, 256, 3), 255)])


@pytest.mark.parametrize("codec", ["jpeg-ycbcr", "jpeg-rgb", "jpeg2000-rgb", "deflate"])
def test_a_bad_tile_costs_the_patches_that_it_touches(tmp_path, codec):
    path = damage(write_slide(tmp_path / "a.svs", PICTURE, codec=codec, levels=(1,)), 2)  # x 480-720, y 0-240
    plan, chunk = read(path, 0.5, Tiling())
    assert chunk.unreadable == 2
    assert {*map(tuple, plan.corners.tolist())} - {*map(tuple, chunk.corners.tolist())} == {(256, 0), (512, 0)}
    _, intact = RegionLayer(functools.partial(openslide.OpenSlide, path), 0, 1).cutter(plan.corners, 256)(slice(None))
    np.testing.assert_array_equal(plan.corners[intact], chunk.corners)  # a spoilt OpenSlide handle is replaced


def test_a_damaged_coarse_level_costs_nothing(tmp_path):
    path = damage(write_slide(tmp_path / "a.svs", PICTURE, levels=(1, 4)), 0, level=1)
    plan, chunk = read(path, 0.5, Tiling())
    assert not plan.overview.unreadable.any()
    assert (len(chunk.corners), chunk.unreadable) == (12, 0)


@pytest.mark.parametrize("name", ["a.svs", "a.ome.tif", "a.png", "a.jpg"])
@pytest.mark.parametrize("share", [0, 0.001, 0.5])
def test_a_truncated_file_is_refused_or_counted(tmp_path, name, share):
    path = tmp_path / name
    if name == "a.svs":
        small_slide(path)
    else:
        (tifffile.imwrite if "tif" in name else cv2.imwrite)(str(path), PICTURE[:300, :300])
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    try:
        lost = read(path, 0.5)[1].unreadable
    except SlideError as refusal:
        lost = "again" in str(refusal)
    assert lost


def test_fluorescence_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.ome.tif", np.zeros((4, 64, 64), np.uint16), photometric="minisblack")
    with pytest.raises(SlideError, match="8-bit RGB"):
        read(tmp_path / "a.ome.tif", 0.5)
