"""Predicting into a folder that has been used."""

import os
import re
import shutil

import pytest

from slidelake.errors import InputError
from slidelake.workflows.predict.scorer import Scorer
from tests.predict.cohort import new_slide

PATIENT = {"patient_regex": r"p\d"}


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def first(world, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("used")
    for seed, slide in enumerate(["p1-a", "p1-b", "p2-a"]):
        new_slide(folder / "slides" / f"{slide}.svs", 1000 + seed)
    world.lake.predict(model, folder / "slides", out=folder / "out", **PATIENT)
    return folder


@pytest.fixture
def out(first, tmp_path):
    return shutil.copytree(first / "out", tmp_path / "scores [1]")


@pytest.fixture
def again(world, model, first, out):
    return lambda **options: world.lake.predict(model, first / "slides" / "p1-a.svs", out=out, **PATIENT, **options)


def test_pages_and_pictures_that_the_new_table_does_not_cover_are_removed(again, out, caplog):
    with caplog.at_level("INFO", "slidelake"):
        again()
    pictures = {f"p1/p1-a.{ending}" for ending in ("heatmap.png", "top.png", "geojson")}
    assert contents(out).keys() == {"predictions.csv", "p1/index.html", *pictures}
    assert "pages of 1 patient: p2" in caplog.text
    again(heatmaps=False)
    assert [file.name for file in out.iterdir()] == ["predictions.csv"]


@pytest.mark.parametrize("signed", [True, False], ids=["today's", "the first release's"])
def test_the_user_s_own_files_stay(again, out, tmp_path, signed):
    for page in [] if signed else out.glob("*/index.html"):
        page.write_text(re.sub("<!--.*\n", "", page.read_text()))
    shutil.copytree(out / "p2", out / "p2 as it was")
    (out / "p9").symlink_to(shutil.copytree(out / "p2", tmp_path / "archive" / "p2"))
    own = ["notes.txt", "p2/drawn.geojson", "p2/p2-a.geojson", "site/index.html"]
    for name in own:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("mine")
        os.utime(out / name, (2**32, 2**32))
    kept = {name: content for name, content in contents(out).items() if name in own or "as it was" in name}
    again(heatmaps=False)
    assert {name: content for name, content in contents(out).items() if name != "predictions.csv"} == kept
    assert len(contents(tmp_path / "archive")) == 4


@pytest.mark.parametrize("name", ["predictions.csv", "p1/p1-a.geojson", "p1/index.html"])
def test_an_edited_file_is_not_replaced(again, out, name, monkeypatch):
    (out / name).write_bytes((out / name).read_bytes().replace(b"\n", b",checked\n", 1) + b"\n")
    before = contents(out)
    monkeypatch.setattr(Scorer, "predict", lambda *_: pytest.fail("it was refused only after the work"))
    with pytest.raises(InputError, match=f"would replace .*{name}.*another folder"):
        again()
    assert contents(out) == before


def test_an_interrupted_prediction_leaves_the_earlier_one_whole(world, model, first, out, monkeypatch):
    before, predict, calls = contents(out), Scorer.predict, []

    def once(*arguments):
        if calls:
            raise KeyboardInterrupt
        calls.append(predict(*arguments))
        return calls[0]

    monkeypatch.setattr(Scorer, "predict", once)
    with pytest.raises(KeyboardInterrupt):
        world.lake.predict(model, *(first / "slides").glob("*-a.svs"), out=out, **PATIENT)
    assert contents(out) == before
