"""Tiles whose tags misstate their colours, and ICC profiles."""

import functools

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms
from pydicom import Dataset, uid

from benchmarks.slide_formats import write_dicom
from benchmarks.slides import CODECS
from slidelake.errors import SlideError
from slidelake.slides import colour
from slidelake.slides.plan import PatchReader, plan_patches
from slidelake.slides.recipe import Tiling
from slidelake.slides.slide import open_slide
from tests.slides.layouts import as_ycbcr, difference, read_whole, section, write_tiles
from tests.slides.pictures import tissue

SCAN = section(256, 256)
J2K = functools.partial(imagecodecs.jpeg2k_encode, level=45, codecformat="j2k", reversible=False, mct=False)
ENCODE = {name: encode for name, (encode, _) in CODECS.items()} | {
    "jpeg-ycbcr-444": functools.partial(imagecodecs.jpeg8_encode, level=90, subsampling="444"),
    "jpeg2000-raw-rgb": J2K,
    "jp2": functools.partial(J2K, codecformat="jp2"),
}
RGB_JPEG, YCBCR_JPEG = CODECS["jpeg-rgb"][1], CODECS["jpeg-ycbcr"][1]
APERIO = {"description": "Aperio Image Library|MPP = 0.5", "metadata": None}


@pytest.mark.parametrize(
    ("name", "stream", "tags", "truth"),
    [
        ("a.tif", "jpeg-ycbcr", RGB_JPEG, "YCbCr"),
        ("a.tif", "jpeg-ycbcr-444", RGB_JPEG, "YCbCr"),
        ("a.svs", "jpeg-ycbcr", RGB_JPEG | APERIO, "YCbCr"),
        ("a.tif", "jpeg-rgb", YCBCR_JPEG, "RGB"),
        ("a.ome.tif", "jpeg2000-raw-rgb", {"compression": 33003}, "RGB"),
        ("a.ome.tif", "jpeg2000-ycbcr", {"compression": 33003}, None),
        ("a.ome.tif", "jp2", {"compression": 33003}, None),
        ("a.svs", "jpeg2000-rgb", {"compression": 33003} | APERIO, "RGB"),
    ],
)
def test_mistagged_tiff_tiles_are_read_in_their_true_colours(tmp_path, name, stream, tags, truth):
    slide, pixels = read_whole(write_tiles(tmp_path / name, SCAN, ENCODE[stream], **tags))
    assert difference(pixels, SCAN) < 4
    assert slide.notes == ([f"tiles read as {truth}, despite their tags"] if truth else [])


@pytest.mark.parametrize(
    ("stream", "photometric"),
    [
        ("jpeg-ycbcr", "RGB"),
        ("jpeg-ycbcr-444", "RGB"),
        ("jpeg-rgb", "YBR_FULL_422"),
        ("jpeg2000-ycbcr", "YBR_ICT"),
        ("jpeg2000-raw-rgb", "YBR_ICT"),
        ("jpeg2000-rgb", "YBR_ICT"),
    ],
)
def test_mistagged_dicom_frames_are_read_in_their_true_colours(tmp_path, stream, photometric):
    syntax = uid.JPEG2000 if "2000" in stream else uid.JPEGBaseline8Bit
    write_dicom(tmp_path / "0.dcm", [SCAN], encode=ENCODE[stream], syntax=syntax, PhotometricInterpretation=photometric)
    assert difference(read_whole(tmp_path)[1], SCAN) < 4


@pytest.mark.parametrize(
    ("pixels", "encode", "compression", "glass"),
    [
        (as_ycbcr(SCAN), imagecodecs.zlib_encode, "zlib", "salmon"),
        (np.pad(as_ycbcr(SCAN), [(0, 128), (0, 0), (0, 0)]), imagecodecs.zlib_encode, "zlib", "salmon"),
        (as_ycbcr(SCAN), J2K, 33005, "salmon"),
        (SCAN, J2K, 33003, "magenta"),
        (255 - SCAN, imagecodecs.zlib_encode, "zlib", "black"),
        ((243 - SCAN.clip(0, 243)) * np.uint8([0, 1, 1]), imagecodecs.zlib_encode, "zlib", "black"),
    ],
)
def test_where_the_stream_does_not_tell_false_colours_are_refused(tmp_path, pixels, encode, compression, glass):
    with pytest.raises(SlideError, match=f"is {glass}"):
        read_whole(write_tiles(tmp_path / "a.svs", pixels, encode, compression=compression, **APERIO))


def test_true_colours_are_not_refused_even_where_there_is_no_glass(real_data):
    pictures = [np.asarray(Image.open(file)) for file in sorted((real_data / "tiles").rglob("*.jpg"))[::10]]
    assert pictures
    for picture in [*pictures, *(tissue(64, 64, strength=strength) for strength in (0.1, 1, 2))]:
        pixels = picture[::4, ::4].reshape(-1, 3)
        assert not colour.looks_ycbcr(pixels)
        assert not colour.looks_converted_twice(pixels)
        assert not colour.looks_dark(pixels)


def test_tissue_in_a_red_stain_is_not_taken_for_salmon_glass(tmp_path):
    stain = np.random.default_rng(0).uniform(0.9, 1.6, (256, 256, 1))
    sirius_red = (243 * np.exp(-stain * [0.15, 0.7, 0.66])).astype(np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", sirius_red)
    np.testing.assert_array_equal(read_whole(tmp_path / "a.tif")[1], sirius_red)


@pytest.mark.parametrize(("border", "exposure", "black"), [(128, 0.6, 0), (1500, 1.0, 0), (1500, 1.0, 16)])
def test_black_unscanned_areas_are_not_taken_for_fluorescence(tmp_path, border, exposure, black):
    borders = [(border // 3, border), (border // 3, border), (0, 0)]
    picture = np.pad((SCAN * exposure).astype(np.uint8), borders, constant_values=black)
    tifffile.imwrite(tmp_path / "a.tif", picture, tile=(128, 128))
    with open_slide(tmp_path / "a.tif", verify=True) as slide:
        assert slide.is_plain


def swapping_profile():
    """sRGB, but for a scanner whose red and blue are exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")


def patch_of(path, *, icc):
    with open_slide(path) as slide:
        return PatchReader(plan_patches(slide, 0.5, Tiling(tissue="none", icc=icc)))(slice(None)).pixels[0]


@pytest.mark.parametrize("name", ["a.svs", "a.ome.tif", "a.png", "a.dcm"])
def test_an_icc_profile_is_applied_only_if_the_recipe_asks(tmp_path, name):
    path = tmp_path / name
    profile = swapping_profile()
    if name == "a.dcm":
        (optics := Dataset()).ICCProfile = profile
        write_dicom(path, [SCAN], OpticalPathSequence=[optics])
    elif name == "a.png":
        Image.fromarray(SCAN).save(path, icc_profile=profile)
    else:
        tifffile.imwrite(path, SCAN, tile=(128, 128), iccprofile=profile, **(APERIO if name == "a.svs" else {}))
    stored = patch_of(path, icc=False)
    assert difference(stored, SCAN) < 4
    assert difference(patch_of(path, icc=True), stored[..., ::-1]) < 0.5


def test_a_slide_without_a_profile_is_srgb_and_a_broken_profile_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", SCAN)
    np.testing.assert_array_equal(patch_of(tmp_path / "a.tif", icc=True), SCAN)
    tifffile.imwrite(tmp_path / "a.tif", SCAN, iccprofile=swapping_profile()[:100])
    with pytest.raises(SlideError, match="ICC profile cannot be used"):
        patch_of(tmp_path / "a.tif", icc=True)
