"""Each format against the picture that was written, and against OpenSlide where that reads it."""

import sys

import imagecodecs
import numpy as np
import openslide
import pydicom
import pytest
import tifffile
from pydicom import uid

from benchmarks.slide_formats import cut_tiles, pad, reduce, write_dicom, write_ndpi, write_philips
from slidelake.errors import SlideError
from slidelake.slides.pyramid import downsample_if_padded
from slidelake.slides.slide import open_slide
from slidelake.slides.tiles import TileLayer
from tests.slides.layouts import (
    blurred,
    difference,
    pixels_of,
    read_whole,
    resolution,
    section,
    write_czi,
    write_vsi,
    write_zarr,
)
from tests.slides.pictures import damage

SCAN = section()
OTHER = section(256, 256, seed=1)


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("a.btf", {"bigtiff": True, "compression": "zstd"}, 0),
        ("a.ome.tf8", {"bigtiff": True}, 0),
        ("a.tif", {"compression": "webp", "compressionargs": {"level": 90, "lossless": False, "method": 0}}, 4),
        ("a.tif", {"compression": "jpegxl", "compressionargs": {"lossless": True, "effort": 1}}, 0),
        ("a.tif", {"compression": "jpeg2000", "compressionargs": {"reversible": True}}, 0),
        ("a.tif", {"tile": None, "rowsperstrip": 50}, 0),
        ("a.svs", {"description": "Aperio Image Library|AppMag = 40", "metadata": None}, 0),
    ],
)
def test_tiff_of_any_codec_with_its_scale_in_the_resolution_tags(tmp_path, name, options, tolerance):
    tifffile.imwrite(tmp_path / name, OTHER, **{"tile": (128, 128)} | resolution(0.5) | options)
    slide, pixels = read_whole(tmp_path / name)
    assert difference(pixels, OTHER) <= tolerance
    assert (slide.stated_mpp, slide.notes) == ((0.5, 0.5), [])


def test_qptiff_is_read_without_its_thumbnail_overview_and_label(tmp_path):
    pages = {"FullResolution": SCAN, "Thumbnail": reduce(SCAN, 8), "ReducedResolution": reduce(SCAN, 2)}
    with tifffile.TiffWriter(tmp_path / "a.qptiff") as tiff:
        for kind, pixels in (pages | {"Overview": section(200, 400), "Label": OTHER}).items():
            description = f"<PerkinElmer-QPI-ImageDescription><ImageType>{kind}</ImageType>"
            options = {"tile": (128, 128) if "Resolution" in kind else None, "software": "PerkinElmer-QPI"}
            tiff.write(pixels, description=description, metadata=None, **options, **resolution(256 / pixels.shape[1]))
    with open_slide(tmp_path / "a.qptiff") as slide:
        assert (slide.stated_mpp, slide.notes) == ((0.5, 0.5), [])
        np.testing.assert_array_equal(pixels_of(slide), SCAN)
        np.testing.assert_array_equal(pixels_of(slide, downsample=2), reduce(SCAN, 2))


def write_channels(path, picture, names):
    metadata = {"axes": "CYX"} | ({"Channel": {"Name": names}} if names else {})
    tifffile.imwrite(path, picture.transpose(2, 0, 1), tile=(128, 128), photometric="minisblack", metadata=metadata)
    return path


@pytest.mark.parametrize(("names", "order"), [(None, [0, 1, 2]), (["BF_Blue", "R", "green channel"], [2, 0, 1])])
def test_three_channels_are_red_green_and_blue(tmp_path, names, order):
    np.testing.assert_array_equal(read_whole(write_channels(tmp_path / "a.ome.tif", SCAN[..., order], names))[1], SCAN)


def test_a_16_bit_tiff_keeps_its_scale(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", OTHER.astype(np.uint16) * 257, **resolution(0.5))
    slide, pixels = read_whole(tmp_path / "a.tif")
    np.testing.assert_array_equal(pixels, OTHER)
    assert slide.stated_mpp == (0.5, 0.5)


def test_three_fluorescent_channels_are_refused(tmp_path):
    with pytest.raises(SlideError, match="8-bit RGB"):
        read_whole(write_channels(tmp_path / "a.ome.tif", SCAN, ["DAPI", "CD8", "CK"]))


def test_rgba_is_white_where_transparent(tmp_path):
    rgba = np.dstack([SCAN, np.full(SCAN.shape[:2], 255, np.uint8)])
    rgba[:, 400:] = 0
    tifffile.imwrite(tmp_path / "a.ome.tif", rgba, tile=(128, 128), photometric="rgb")
    pixels = read_whole(tmp_path / "a.ome.tif")[1]
    np.testing.assert_array_equal(pixels[:, :400], SCAN[:, :400])
    assert (pixels[:, 400:] == 255).all()


def dicom_pyramid(folder, picture, *, padded=False):
    for level in (1, 2, 4, 8):
        pixels = reduce(picture, level)
        write_dicom(folder / f"{level}.dcm", [pad(pixels, 128) if padded else pixels], mpp=0.5 * level)
    return write_dicom(folder / "label.dcm", [OTHER], ImageType=["ORIGINAL", "PRIMARY", "LABEL", "NONE"])


def padded_tiff(path, picture):
    """Its last two levels are of one size: a single tile."""
    with tifffile.TiffWriter(path) as tiff:
        for level in (1, 2, 4, 8, 16):
            options = {"tile": (64, 64), "subfiletype": int(level > 1), "metadata": None}
            tiff.write(pad(reduce(picture, level), 64), **options, **resolution(0.5))
    return path


FAST = {
    "dicom": lambda folder: dicom_pyramid(folder, SCAN) / "1.dcm",
    "philips": lambda folder: write_philips(folder / "a.tiff", SCAN),
    "ndpi": lambda folder: write_ndpi(folder / "a.ndpi", {0: SCAN}),
}


@pytest.mark.parametrize("layout", FAST)
def test_tiles_that_we_decode_match_openslide(tmp_path, layout):
    path = FAST[layout](tmp_path)
    with open_slide(tmp_path if layout == "dicom" else path) as slide, openslide.OpenSlide(path) as reference:
        assert all(isinstance(layer, TileLayer) for layer in slide.layers)
        assert slide.stated_mpp[0] == pytest.approx(float(reference.properties["openslide.mpp-x"]))
        for downsample in (1, 4):
            level = reference.get_best_level_for_downsample(downsample)
            expected = reference.read_region((0, 0), level, reference.level_dimensions[level]).convert("RGB")
            np.testing.assert_array_equal(pixels_of(slide, downsample=downsample), expected)


PADDED = {
    "dicom": lambda folder: dicom_pyramid(folder, SCAN, padded=True),
    "philips": FAST["philips"],
    "tiff": lambda folder: padded_tiff(folder / "a.tif", SCAN),
}


@pytest.mark.parametrize("layout", PADDED)
def test_padded_levels_lie_on_the_full_image(tmp_path, layout):
    with open_slide(PADDED[layout](tmp_path)) as slide:
        assert len(slide.scenes) == 1
        assert sorted(layer.downsample for layer in slide.layers if not layer.reduced) == [1, 2, 4, 8]
        assert difference(pixels_of(slide, downsample=8), reduce(SCAN, 8)) < 8


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.ExplicitVRLittleEndian, np.ndarray.tobytes),
        (uid.ImplicitVRLittleEndian, np.ndarray.tobytes),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    ],
)
def test_sparse_dicom_frames_go_to_their_places(tmp_path, syntax, encode):
    scanned = list(cut_tiles(SCAN, 128))[:-1][::-1]
    write_dicom(
        tmp_path / "a.dcm", [SCAN], sparse=scanned, syntax=syntax, encode=encode, PhotometricInterpretation="RGB"
    )
    expected = SCAN.copy()
    expected[256:, 384:] = 255
    np.testing.assert_array_equal(read_whole(tmp_path)[1], expected)


def test_sparse_dicom_planes_with_an_extended_offset_table_and_sequences_of_no_stated_length(tmp_path):
    write_dicom(path := tmp_path / "a.dcm", [blurred(SCAN), SCAN], sparse=list(cut_tiles(SCAN, 128)))
    dataset = pydicom.dcmread(path)
    frames = list(pydicom.encaps.generate_frames(dataset.PixelData, number_of_frames=24))
    order = np.random.default_rng(0).permutation(24)
    dataset.PerFrameFunctionalGroupsSequence = [dataset.PerFrameFunctionalGroupsSequence[at] for at in order]
    dataset["PerFrameFunctionalGroupsSequence"].is_undefined_length = True
    encapsulated = pydicom.encaps.encapsulate_extended([frames[at] for at in order])
    dataset.PixelData, dataset.ExtendedOffsetTable, dataset.ExtendedOffsetTableLengths = encapsulated
    dataset.save_as(path)
    slide, pixels = read_whole(tmp_path)
    assert slide.notes == ["read focal plane 2 of 2, the sharpest"]
    assert difference(pixels, SCAN) < 4


def test_a_dicom_level_may_be_split_among_files(tmp_path):
    corners = list(cut_tiles(SCAN, 128))
    for number, part in [(2, corners[5:]), (1, corners[:5])]:
        tags = {"ConcatenationUID": "1.2", "InConcatenationNumber": number, "InConcatenationTotalNumber": 2}
        write_dicom(tmp_path / f"{3 - number}.dcm", [SCAN], sparse=part, **tags)
    assert difference(read_whole(tmp_path)[1], SCAN) < 4
    (tmp_path / "1.dcm").unlink()
    with pytest.raises(SlideError, match="only 1 of its 2 DICOM files"):
        read_whole(tmp_path)


def test_a_dicom_file_that_is_cut_short_is_refused(tmp_path):
    write_dicom(path := tmp_path / "a.dcm", [SCAN])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(SlideError, match="cut short"):
        read_whole(tmp_path)


def test_an_empty_aperio_tile_is_white_and_the_coarser_tile_over_it_is_made_anew(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.svs") as tiff:
        for level in (1, 2):
            pixels = reduce(SCAN, level)
            tiles = [imagecodecs.jpeg8_encode(tile, 95) for tile in cut_tiles(pixels, 128).values()]
            tiles[5:6] = [b""] * len(tiles[5:6])  # only level 0 has so many
            options = {"tile": (128, 128), "compression": "jpeg", "description": "Aperio |MPP = 0.5", "metadata": None}
            tiff.write(iter(tiles), shape=pixels.shape, dtype="uint8", **options)
    expected = SCAN.copy()
    expected[128:256, 128:256] = 255
    with open_slide(damage(path, 0, level=1)) as slide:
        assert all(isinstance(layer, TileLayer) for layer in slide.layers)
        assert slide.notes == ["1 empty tile read as white"]
        assert difference(pixels_of(slide), expected) < 3
        assert difference(pixels_of(slide, downsample=2), reduce(expected, 2)) < 4


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_is_white_where_chunks_were_not_stored(tmp_path, version):
    stored = OTHER[..., ::-1].copy()
    stored[128:, 128:] = 0
    slide, pixels = read_whole(write_zarr(tmp_path / "a.ome.zarr", stored, version=version, labels="BGR"))
    assert (slide.stated_mpp, [layer.downsample for layer in slide.layers]) == ((0.5, 0.5), [1, 4])
    np.testing.assert_array_equal(pixels[:128], OTHER[:128])
    assert (pixels[128:, 128:] == 255).all()


@pytest.mark.parametrize("codec", ["zlib", "gzip", "lzma", "zstd"])
def test_a_damaged_zarr_chunk_costs_only_its_patches(tmp_path, codec):
    path = write_zarr(tmp_path / "a.zarr", section(640, 128), version=2, compressors={"id": codec})
    (path / "s1" / "0.0.0.0.4").write_bytes(b"damaged")
    with open_slide(path, verify=True) as slide:
        _, intact = slide.layers_for(1)[0].cutter(np.array([[0, 0], [512, 0]]), 128)(slice(None))
    assert intact.tolist() == [True, False]


def test_a_blosc_chunk_that_is_cut_short_is_not_read_past_its_end(tmp_path):
    path = write_zarr(tmp_path / "a.zarr", section(640, 128), version=2, compressors={"id": "blosc", "clevel": 0})
    chunk = path / "s1" / "0.0.0.0.4"
    chunk.write_bytes(chunk.read_bytes()[:-100])
    with open_slide(path, verify=True) as slide:
        _, intact = slide.layers_for(1)[0].cutter(np.array([[0, 0], [512, 0]]), 128)(slice(None))
    assert intact.tolist() == [True, False]


def test_empty_pixels_with_an_undeclared_alpha_are_white(tmp_path):
    rgba = np.dstack([OTHER, np.zeros(OTHER.shape[:2], np.uint8)])
    rgba[:50] = 0
    tifffile.imwrite(tmp_path / "a.tif", rgba, photometric="rgb", extrasamples=["unspecified"], tile=(128, 128))
    pixels = read_whole(tmp_path / "a.tif")[1]
    assert (pixels[:50] == 255).all()
    np.testing.assert_array_equal(pixels[50:], OTHER[50:])


def test_a_downsample_that_is_nearly_whole_is_not_taken_for_padding():
    assert downsample_if_padded((100_000, 80_000), (1416, 1133), 70.6) is None
    assert downsample_if_padded((100_000, 80_000), (1792, 1280), 64.02) == 64


@pytest.mark.parametrize("codec", ["pickle", "base64"])
def test_only_zarr_codecs_that_are_known_to_run_no_code_are_read(tmp_path, codec):
    path = write_zarr(tmp_path / "a.zarr", OTHER, version=2, chunk=256, compressors={"id": codec})
    with pytest.raises(SlideError, match=codec):
        read_whole(path)


def test_each_scene_of_a_czi_file_is_read_at_its_sharp_plane(tmp_path):
    with open_slide(write_czi(tmp_path / "a.czi", [blurred(SCAN), SCAN], [OTHER, blurred(OTHER)])) as slide:
        assert slide.stated_mpp == pytest.approx((0.5, 0.5))
        for scene, expected in zip(slide.scenes, [SCAN, OTHER], strict=True):
            np.testing.assert_array_equal(pixels_of(slide, scene.bounds), expected)


def test_the_regions_of_a_vsi_slide_are_read_without_its_navigator(tmp_path):
    path = write_vsi(tmp_path / "a.vsi", {1: section(640, 512, seed=2), 10001: SCAN, 10002: OTHER})
    with open_slide(path, verify=True) as slide:
        assert slide.notes[-1] == "left out 'navigator'"
        for scene, expected in zip(slide.scenes, [SCAN, OTHER], strict=True):
            assert difference(pixels_of(slide, scene.bounds), expected) < 3
            assert difference(pixels_of(slide, scene.bounds, downsample=2), reduce(expected, 2)) < 5
    (tmp_path / "_a_").rename(tmp_path / "elsewhere")
    with pytest.raises(SlideError, match="a folder, _a_, which is not beside it"):
        read_whole(path)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("a.kfb", "KFBIO slide.*Export it as SVS"), ("a.isyntax", "iSyntax slide.*export it as OME-TIFF")],
)
def test_what_cannot_be_read_is_named_with_what_would_work(tmp_path, name, advice):
    (tmp_path / name).write_bytes(bytes(1000))
    with pytest.raises(SlideError, match=advice):
        read_whole(tmp_path / name)


@pytest.mark.parametrize(("name", "module"), [("a.isyntax", "fastslide"), ("a.zarr", "zarr")])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / name).touch()
    with pytest.raises(SlideError, match=r"pip install '\.\[formats\]'"):
        read_whole(tmp_path / name)
