import base64
import io
import json
import re
from unittest import mock

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

from slidelake.reports import heatmap
from slidelake.reports.contact_sheet import SIDE
from tests.predict.cohort import (
    GRID,
    PATCH_PX,
    SMALL,
    dark_patches,
    new_slide,
    paint,
    study,
    train,
    write_offset_slide,
)
from tests.slides.layouts import write_ome

DARK = dark_patches(1000)


def read_tiles(path):
    """Each tile's corners, score and attention."""
    tiles = json.loads(path.read_text())["features"]
    measured = [tile["properties"]["measurements"] for tile in tiles]
    outlines = np.array([tile["geometry"]["coordinates"][0] for tile in tiles])
    return outlines, *(np.array([tile[name] for tile in measured]) for name in ("score", "attention"))


def read_panels(path):
    """The colour at the middle of each patch, in each picture that the PNG frames."""
    pixels = np.asarray(Image.open(path)).astype(int)
    frames = [
        box for box in ndimage.find_objects(ndimage.label(pixels.min(axis=2) < 250)[0]) if pixels[box].shape[0] > 99
    ]
    panels = [pixels[frame] for frame in sorted(frames, key=lambda frame: frame[1].start)]
    middles = [(np.arange(count) + 0.5) / count for count in GRID]
    return [
        panel[np.ix_(*((at * side).astype(int) for at, side in zip(middles, panel.shape, strict=False)))]
        for panel in panels
    ]


@pytest.fixture(scope="module")
def every_model(world):
    grid = SMALL | {"extractor": "tiny", "model": ["attmil", "sure", "tangle", "pathohr"], "learning_rate": 0.01}
    train(world.lake, study("models", grid=grid | {"bag_size": 20, "sampling": "random", "epochs": 6}))
    return world.lake


@pytest.mark.parametrize("name", ["attmil", "sure", "tangle", "pathohr", "linear"])
def test_every_model_gives_its_external_rows_and_maps_every_patch(every_model, tmp_path, name):
    query = "FROM predictions WHERE study = 'models' AND split = 'outside' AND model = $name ORDER BY patient"
    stored = every_model.sql(query, name=name).to_arrow_table()["prediction"].to_pylist()
    scores = every_model.predict("models", cohort="outside", configuration=f"tiny {name}")
    assert scores["prediction"].to_pylist() == pytest.approx(stored, abs=1e-2)
    every_model.predict("models", new_slide(tmp_path / "new.svs"), out=tmp_path, configuration=f"tiny {name}")
    _, scores, attention = read_tiles(tmp_path / "new" / "new.geojson")
    assert scores[DARK.ravel()].min() > scores[~DARK.ravel()].max()
    assert attention.min() > 0
    assert attention.mean() == pytest.approx(1, abs=1e-4)
    assert len(read_panels(tmp_path / "new" / "new.heatmap.png")) == (2 if name == "linear" else 3)


@pytest.mark.parametrize(
    ("task", "target", "called", "label", "high_where_dark"),
    [
        ("classification", "side AS target", "dark", "Probability of pale", False),
        ("classification", "grade AS target", "C", "Probability of C", True),
        ("survival", "time, event", "high risk", "Log hazard ratio", True),
    ],
)
def test_every_task_has_its_columns_and_its_map(world, tmp_path, task, target, called, label, high_where_dark):
    with mock.patch("slidelake.training.linear_head._STRENGTHS", np.array([0.1])):  # the search takes seconds
        train(world.lake, study(target, task=task, target=target))
    (row,) = world.lake.predict(target, new_slide(tmp_path / "new.svs", share=0.9), out=tmp_path).to_pylist()
    assert row["class"] == called
    chances = [value for name, value in row.items() if name.startswith("probability_")]
    assert sum(chances) == pytest.approx(1) if task == "classification" else chances == sorted(chances)
    assert f"<p>{label}<br>" in (tmp_path / "new" / "index.html").read_text()
    scores = read_tiles(tmp_path / "new" / "new.geojson")[1] * (1 if high_where_dark else -1)
    dark = dark_patches(1000, 0.9).ravel()
    assert scores[dark].min() > scores[~dark].max()
    bounded = {"prediction": ("low", "high")} if "low" in row else {}
    bounded |= {name: (f"low_{name}", f"high_{name}") for name in row if f"low_{name}" in row}
    assert len(bounded) == (1 if target.startswith("side") else 3)
    assert all(0 <= row[low] <= row[name] <= row[high] <= 1 for name, (low, high) in bounded.items())

    if task == "survival":  # colours do not stretch to the patient's own range
        world.lake.predict(target, new_slide(tmp_path / "pale.svs", share=0), out=tmp_path / "pale")
        scored = read_panels(tmp_path / "pale" / "pale" / "pale.heatmap.png")[1]
        assert (scored[..., 0] < scored[..., 2]).all()


def test_each_scene_has_its_own_geojson_in_its_own_pixels(model, lake, tmp_path):
    scenes = [DARK, ~DARK]
    path = write_ome(tmp_path / "s.ome.tif", *((None, 1.0, paint(dark)) for dark in scenes))
    lake.predict(model, path, out=tmp_path)
    for number, dark in enumerate(scenes, 1):
        outlines, scores, _ = read_tiles(tmp_path / "s" / f"s.scene-{number}.geojson")
        np.testing.assert_array_equal(outlines[:, 0], np.argwhere(np.ones(GRID))[:, ::-1] * PATCH_PX)
        np.testing.assert_array_equal(scores.reshape(GRID) > 50, dark)


@pytest.mark.parametrize(("mpp", "origin"), [(1.0, (0, 0)), (0.25, (0, 0)), (0.8, (0, 0)), (1.0, (300, 170))])
def test_the_map_lies_on_the_tissue(model, lake, tmp_path, mpp, origin):
    pixels = paint(DARK, 1000, mpp)
    path = (
        write_offset_slide(tmp_path / "s.scn", pixels, origin)
        if any(origin)
        else new_slide(tmp_path / "s.svs", mpp=mpp)
    )
    lake.predict(model, path, out=tmp_path)

    assert json.loads((tmp_path / "s" / "s.geojson").read_text())["origin"] == list(origin)
    outlines, scores, _ = read_tiles(tmp_path / "s" / "s.geojson")
    corners = np.argwhere(np.ones(GRID))[:, None, ::-1] + np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
    np.testing.assert_array_equal(outlines, corners * PATCH_PX / mpp)
    np.testing.assert_array_equal(scores.reshape(GRID) > 50, DARK)

    tissue, scored, _ = read_panels(tmp_path / "s" / "s.heatmap.png")
    np.testing.assert_array_equal(tissue[..., 0] < 170, DARK)
    np.testing.assert_array_equal(scored[..., 0] > scored[..., 2], DARK)

    below = np.asarray(Image.open(tmp_path / "s" / "s.heatmap.png"))[-100:, : heatmap.LONGEST_PX]
    bar_um = (below == 0).all(axis=2).sum(axis=1).max() / heatmap.LONGEST_PX * GRID[1] * PATCH_PX
    assert bar_um == pytest.approx(50, abs=0.5)

    sheet = np.asarray(Image.open(tmp_path / "s" / "s.top.png"))
    highest, lowest = (sheet[top + 4 : top + SIDE - 4, 4 : SIDE - 4, 0] for top in (0, len(sheet) // 3))
    assert highest.max() < 170 < lowest.min()


def test_a_slide_of_low_scores_shows_no_red(model, lake, tmp_path):
    lake.predict(model, new_slide(tmp_path / "s.svs", share=0), out=tmp_path)
    scored = read_panels(tmp_path / "s" / "s.heatmap.png")[1]
    assert (scored[..., 0] < scored[..., 2]).all()


def test_attention_that_is_all_but_even_shows_no_pattern():
    colours = heatmap.ATTENTION_SCALE.to_rgba(np.array([0.98, 1.02]))
    assert np.ptp(colours, axis=0).max() < 0.03


def test_overlapping_patches_are_averaged():
    layout = heatmap.Layout(np.array([[1000, 50], [1200, 50]]), 600, None)
    row = heatmap.rasterise(layout, np.array([0.0, 1.0]), heatmap.plain_canvas(layout))[0]
    np.testing.assert_array_equal(row, np.repeat([0, 0.5, 0.5, 1], len(row) // 4))


def test_no_output_shows_the_label_or_the_macro_image(model, lake, tmp_path):

    path = new_slide(tmp_path / "s.svs")
    for kind, subfile in (("label", 1), ("macro", 9)):
        green = np.full((300, 300, 3), (0, 255, 0), np.uint8)
        tifffile.imwrite(path, green, append=True, description=f"Aperio\n{kind} 300x300", subfiletype=subfile)
    with openslide.OpenSlide(path) as slide:
        assert {"label", "macro"} <= set(slide.associated_images)
    lake.predict(model, path, out=tmp_path / "out")
    page = (tmp_path / "out" / "s" / "index.html").read_text()
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert [source.startswith("data:image/") for source in sources] == [True, True]
    assert "For research only" in page
    inlined = [io.BytesIO(base64.b64decode(source.partition(",")[2])) for source in sources]
    for picture in [*inlined, *(tmp_path / "out").rglob("*.png")]:
        assert np.abs(np.asarray(Image.open(picture)) - np.array([0, 255, 0])).max(axis=2).min() > 50


def test_a_slide_that_has_gone_is_not_shown(model, lake, tmp_path):
    lake.add_slides("new", path := new_slide(tmp_path / "s.svs"))
    before = lake.predict(model, cohort="new")
    path.unlink()
    assert lake.predict(model, cohort="new", out=tmp_path) == before
    assert "The tissue is not shown" in (tmp_path / "s" / "index.html").read_text()
    assert len(read_tiles(tmp_path / "s" / "s.geojson")[0]) == np.prod(GRID)


def test_without_the_slide_the_first_picture_shows_where_the_patches_are():
    layout = heatmap.Layout(np.array([[0, 0], [200, 0]]), 100, None)
    first, gap, second = heatmap.plain_canvas(layout).pixels[50, [100, 320, 540], 0]
    assert first == second < gap == 255
