"""Tiles that are decoded together must keep the pixels that each has alone."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from slidelake.slides import jpeg
from slidelake.slides.layer import UNREADABLE
from slidelake.slides.slide import open_slide
from slidelake.slides.strips import StripReader
from tests.slides.pictures import tissue

TILE, COUNT = 48, 11  # restart markers count to eight, and then start again
NOISE = np.random.default_rng(0).integers(256, size=(COUNT, TILE, TILE, 3), dtype=np.uint8)


def encoded(pixels, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), "jpeg", **options)
    return file.getvalue()


def row_of(path, tiles):
    layout = {"shape": (TILE, TILE * len(tiles), 3), "dtype": "uint8", "tile": (TILE, TILE), "compression": "jpeg"}
    tifffile.imwrite(path, iter(tiles), **layout)
    return path


def cut(path, factor):
    side = TILE // factor
    with open_slide(path) as slide:
        layer = next(layer for layer in slide.layers if layer.downsample == factor)
        return layer.cutter(np.array([[x, 0] for x in range(0, slide.width, TILE)]), side)(slice(None))


def by_pillow(tile, factor):
    picture = Image.open(io.BytesIO(tile))
    picture.draft("RGB", (TILE // factor, TILE // factor))
    return np.asarray(picture)


@pytest.fixture
def decoded_alone(monkeypatch):
    found, decode = [], StripReader._decode_one
    monkeypatch.setattr(StripReader, "_decode_one", lambda self, index: found.append(index) or decode(self, index))
    return found


@pytest.mark.parametrize("factor", [1, 2, 4, 8])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_joined_tiles_keep_their_exact_pixels(tmp_path, decoded_alone, subsampling, factor):
    tiles = [encoded(pixels, subsampling=subsampling) for pixels in NOISE]
    pixels, intact = cut(row_of(tmp_path / "a.tif", tiles), factor)
    np.testing.assert_array_equal(pixels, [by_pillow(tile, factor) for tile in tiles])
    assert intact.all()
    assert len(decoded_alone) == (COUNT if (subsampling, factor) == ("4:2:0", 1) else 0)


def test_tiles_that_are_padded_as_in_dicom_are_joined(tmp_path, decoded_alone):
    tiles = [encoded(pixels) for pixels in NOISE]
    pixels, _ = cut(row_of(tmp_path / "a.tif", [tile + bytes(len(tile) % 2) for tile in tiles]), 2)
    np.testing.assert_array_equal(pixels, [by_pillow(tile, 2) for tile in tiles])
    assert not decoded_alone


@pytest.mark.parametrize(
    "options", [{"progressive": True}, {"restart_marker_blocks": 2}, {"optimize": True}, {"quality": 30}]
)
@pytest.mark.parametrize("odd_ones", [[0], [4], range(COUNT)])
def test_tiles_that_are_coded_otherwise_are_still_read(tmp_path, options, odd_ones):
    tiles = [encoded(pixels, **options if number in odd_ones else {}) for number, pixels in enumerate(NOISE)]
    pixels, intact = cut(row_of(tmp_path / "a.tif", tiles), 2)
    np.testing.assert_array_equal(pixels, [by_pillow(tile, 2) for tile in tiles])
    assert intact.all()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tile: tile[:-200] + tile[-2:],
        lambda tile: tile[:-200],
        lambda tile: tile[:-200] + b"\xff\xd4" + tile[-200:],
        lambda tile: bytes(len(tile)),
        lambda tile: tile[:30],
    ],
)
def test_a_damaged_tile_does_not_spoil_those_it_is_joined_to(tmp_path, spoil):
    tiles = [encoded(pixels) for pixels in NOISE]
    pixels, intact = cut(row_of(tmp_path / "a.tif", [*tiles[:4], spoil(tiles[4]), *tiles[5:]]), 2)
    assert np.flatnonzero(~intact).tolist() == [4]
    assert (pixels[4] == UNREADABLE).all()
    np.testing.assert_array_equal(pixels[intact], [by_pillow(tile, 2) for tile in tiles[:4] + tiles[5:]])


def test_a_tile_that_was_never_scanned_is_white_among_joined_ones(tmp_path):
    tiles = [encoded(NOISE[0]), b"", encoded(NOISE[1])]
    pixels, intact = cut(row_of(tmp_path / "a.tif", tiles), 2)
    assert intact.all()
    assert (pixels[1] == 255).all()
    np.testing.assert_array_equal(pixels[2], by_pillow(tiles[2], 2))


def test_any_start_of_a_tile_can_be_asked_about():
    tile = encoded(tissue(TILE, TILE))
    answers = [jpeg.can_join(tile[:length], 2) for length in range(len(tile))]
    assert answers.index(True) == tile.index(b"\xff\xda") + 14
    assert not jpeg.can_join(encoded(tissue(40, 48)), 2)  # its last coded units are part empty


def test_the_real_aperio_slide_is_decoded_in_strips(real_data, decoded_alone):
    with open_slide(real_data / "slides" / "CMU-1-Small-Region.svs") as slide:
        _, intact = slide.layers_for(1)[0].cutter(np.array([[0, 0], [900, 1000]]), 1024)(slice(None))
    assert intact.all()
    assert not decoded_alone
