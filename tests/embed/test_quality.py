"""What is measured of patches and slides, from the pixels to SQL and the preview's page."""

import re
from urllib.parse import unquote

import cv2
import numpy as np
import pytest

from benchmarks.slides import write_slide
from slidelake.data.sql.session import Session
from slidelake.data.store.store import Store, StoredExtractor
from slidelake.errors import InputError, PartlyFailedError
from slidelake.slides.quality import BLURRED, measure_sharpness
from slidelake.workflows.study.population import resolve_populations
from slidelake.workflows.study.study_data import assemble_study_data
from slidelake.workflows.study.study_file import load_study
from tests.slides.pictures import tissue
from tests.store.filling import DIM, METHOD, add_labels, enter, rows_of, vectors_of

SOUND = {"filter_version": 2, "tissue_mm2": 100.0, "ink_mm2": 0.0, "blur": 0.0, "red": 200, "green": 120, "blue": 180}


def store_measures(lake, slides, *, method="stained", stain="none"):
    """Slides that differ from a sound one by the given measures."""
    store = Store(lake.uri)
    record = METHOD | {"extractor": METHOD["extractor"] | {"recipe": {"tissue": method, "stain": stain}}}
    store.register(StoredExtractor("e", DIM, False, record))
    enter(store, slides, mpp=0.25)
    table = store.vectors(store.extractor("e"))
    rows = [rows_of(slide, vectors_of(slide), **SOUND | measures) for slide, measures in slides.items()]
    table.commit([table.stage(rows[:1]), table.stage(rows[1:])])  # alone in a fragment, and gathered
    return store


def test_sharpness_falls_with_blur_whatever_the_stain():
    def sharpness(strength, sigma):
        patch = cv2.resize(tissue(512, 512, strength=strength), (256, 256), interpolation=cv2.INTER_AREA)
        return measure_sharpness(cv2.GaussianBlur(patch, (0, 0), sigma)[None], 256)[0]

    strong, faded = ([sharpness(strength, sigma) for sigma in (0.1, 1, 4)] for strength in (1, 0.3))
    assert strong[0] > strong[1] > BLURRED > strong[2]
    assert faded == pytest.approx(strong, abs=0.05)
    assert sharpness(0.3, 20) < BLURRED  # rounding to grey levels is no detail
    assert measure_sharpness(np.full((1, 16, 16, 3), 240, np.uint8), 16).tolist() == [0]


def test_embedding_records_each_patchs_and_slides_measures(lake, tiny, tmp_path):
    picture = np.full((512, 1024, 3), 243, np.uint8)
    picture[:, :640] = cv2.resize(tissue(1280, 1024), (640, 512), interpolation=cv2.INTER_AREA)
    picture[:, :256] = cv2.GaussianBlur(picture[:, :256], (0, 0), 4)
    lake.add_slides("c", write_slide(tmp_path / "a.svs", picture, mpp=0.5))
    lake.embed("c", tiny)
    columns = lake.sql(f"SELECT avg(tissue), bool_and(sharpness < {BLURRED}) FROM patches GROUP BY x ORDER BY x")
    assert columns.fetchall() == [(1, True), (1, False), (pytest.approx(0.5, abs=0.13), False)]
    (slide,) = lake.sql("FROM embedded").to_arrow_table().to_pylist()
    assert (slide["filter_version"], slide["ink_mm2"]) == (2, 0)
    assert slide["tissue_mm2"] == pytest.approx(0.32 * 0.256, rel=0.06)
    assert slide["blur"] == pytest.approx(0.4, abs=0.03)
    expected = np.median(picture[:, :640], axis=(0, 1)) * 255 / 243
    assert [slide["red"], slide["green"], slide["blue"]] == pytest.approx(expected, abs=15)


def test_the_slides_to_look_at_come_worst_first_with_their_reasons(lake):
    odd = {
        "scant": {"tissue_mm2": 0.1},
        "inked": {"ink_mm2": 100.0, "blur": 0.3},
        "damaged": {"unreadable": 5},
        "faded": {"red": 250, "green": 243, "blue": 248},
        "brown": {"red": 150, "green": 110, "blue": 70},
        "excluded": {"blur": 1.0},
    }
    store = store_measures(lake, odd | {name: {} for name in ("coarse", "a", "b", "c")})
    enter(store, ["coarse"], mpp=1.0)
    lake.exclude("c", "excluded")
    assert lake.query("slides_to_review").select("slide, reasons").fetchall() == [
        ("damaged", "50% of the patches are unreadable"),
        ("scant", "only 0.10 mm² of tissue"),
        ("inked", "50% is ink; 30% of the tissue is blurred"),
        ("faded", "the stain is very pale; its colour is unlike the cohort's"),
        ("brown", "its colour is unlike the cohort's"),
        ("coarse", "1 µm/px, in a cohort of 0.25"),
    ]
    assert len(lake.query("slides_to_review", cohort="c", extractor="e", least="0").fetchall()) == 9


def assemble_study(lake, tmp_path, **settings):
    add_labels(lake, tmp_path, "patient,y\n" + "".join(f"p{number},{number}\n" for number in range(12)))
    study = {"name": "s", "patients": "SELECT cohort, patient, y AS target FROM labels", "task": {"kind": "regression"}}
    study = load_study(study | settings | {"folds": 2, "grid": {"extractor": "e", "model": "linear"}})
    session = Session(store := Store(lake.uri))
    (population,) = resolve_populations(session, study)
    return assemble_study_data(store, session, study, population)


@pytest.mark.parametrize(
    ("recipe", "first", "noted"),
    [({}, None, 1), ({}, 2, 0), ({"method": "otsu"}, None, 0), ({"method": "none", "stain": "macenko"}, None, 1)],
)
def test_a_study_says_when_it_mixes_versions_of_the_filter(lake, tmp_path, recipe, first, noted):
    slides = {f"p{number}": {"filter_version": first if number < 3 else 2} for number in range(12)}
    store_measures(lake, slides, **recipe)
    notes = assemble_study(lake, tmp_path).notes
    assert sum("3 slides by version 1, 9 slides by version 2" in note for note in notes) == noted == len(notes)


def test_a_study_blames_its_condition_when_no_patch_has_the_measure(lake, tmp_path):
    store_measures(lake, {f"p{number}": {} for number in range(12)})
    with pytest.raises(InputError, match="12: the `patches` condition is false or NULL for every patch of e"):
        assemble_study(lake, tmp_path, patches="sharpness >= 0.2")


def test_a_slide_that_is_smaller_than_a_patch_is_not_called_blank(lake, tiny, tmp_path):
    lake.add_slides("c", write_slide(tmp_path / "a.svs", tissue(512, 512), mpp=0.5))
    with pytest.raises(PartlyFailedError, match=r"mm² of tissue give no patch.*use smaller patches"):
        lake.embed("c", tiny, recipe="patch_px=1024")


def test_the_previews_index_puts_the_worst_first_and_keeps_names_as_text(lake, tmp_path):
    sound = cv2.resize(tissue(768, 768), (192, 192), interpolation=cv2.INTER_AREA)
    inked = cv2.line(sound.copy(), (96, 0), (96, 192), (30, 120, 70), 50)
    pictures = {"a sound": sound, "b <b>inked #1 100%": inked, "c blank": np.full_like(sound, 240), "d gone": sound[1:]}
    for name, picture in pictures.items():
        lake.add_slides("c", write_slide(tmp_path / f"{name}.svs", picture, mpp=8, codec="deflate", levels=(1,)))
    (tmp_path / "d gone.svs").unlink()
    with pytest.raises(PartlyFailedError, match="d gone"):
        lake.preview("c", tmp_path / "out", recipe="mpp=8,patch_px=16")
    page = (tmp_path / "out" / "index.html").read_text(encoding="utf-8")
    assert list(dict.fromkeys(re.findall("sound|inked|blank|gone", page.partition("<table>")[2]))) == [
        "blank",
        "gone",
        "inked",
        "sound",
    ]
    assert "Slides to look at: 3 of 4" in page
    assert "<b>" not in page
    links = [unquote(link) for link in re.findall('href="([^"]+)"', page)]
    assert [(tmp_path / "out" / link).is_file() for link in links] == [True] * 3
