"""What becomes of a study's results when the lake changes, or the study is run again."""

import shutil

import numpy as np
import pytest

import slidelake
from tests.predict.cohort import train
from tests.store.filling import add_labels
from tests.study.cohorts import add_cohort, write_vectors

QUERY = "SELECT * EXCLUDE (HRD), HRD AS target FROM labels WHERE cohort = 'home';"
STUDY = {"name": "s", "patients": QUERY, "task": "regression", "grid": {"extractor": "a", "model": "linear"}}
STUDY |= {"folds": 2, "resamples": 100, "group_by": "ward"}


def wards(first):
    return f"patient,ward\nhome-00,{first}\n" + "".join(f"home-{number:02},w{number}\n" for number in range(1, 12))


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("freshness")
    lake = slidelake.open(folder / "lake", ray=False)
    add_cohort(lake, folder, "home", count=12, extractors=("a", "b"))
    add_labels(lake, folder, wards("w0"), cohort="home", file="wards.csv")
    train(lake, STUDY)
    return folder


@pytest.fixture
def lake(template, tmp_path):
    return slidelake.open(shutil.copytree(template / "lake", tmp_path / "lake"), ray=False)


def state(lake):
    (study,) = lake.status()["Studies"].to_pylist()
    return study["state"]


def relabel(lake, folder):
    lake.remove("home", labels="wards.csv")
    add_labels(lake, folder, wards("w1"), cohort="home", file="wards.csv")


def new_vectors(lake, folder):
    write_vectors(folder / "new" / "home-05.parquet", np.ones((3, 8), np.float16))
    lake.import_features("home", folder / "new", extractor="a", replace=True)


@pytest.mark.parametrize(
    ("change", "what"),
    [
        (lambda lake, folder: add_labels(lake, folder, "patient,HRD\nhome-03,999\n", cohort="home"), "labels"),
        pytest.param(relabel, "labels", marks=pytest.mark.long),
        pytest.param(lambda lake, _: lake.exclude("home", "home-02"), "slides, vectors", marks=pytest.mark.long),
        pytest.param(new_vectors, "vectors", marks=pytest.mark.long),
    ],
)
def test_a_change_that_a_study_depends_on_shows_until_it_is_run_again(lake, tmp_path, change, what):
    change(lake, tmp_path)
    assert state(lake) == f"out of date: {what} changed"
    train(lake, STUDY)
    assert state(lake) == "up to date"


def test_other_changes_leave_it_up_to_date(lake, tmp_path):
    add_cohort(lake, tmp_path, "away", count=3, seed=1)
    add_labels(lake, tmp_path, "patient,age\nhome-03,50\n", cohort="home")
    lake.remove(extractor="b")
    lake.remove("away", patients=["away-01"], purge=True)
    lake.compact(now=True)
    assert state(lake) == "up to date"


def test_patch_scores_end_with_the_model_that_gave_them(lake, caplog):
    def scored():
        return lake.sql("SELECT count(DISTINCT slide) FROM patch_scores").fetchall()[0][0]

    lake.predict("s", cohort="home", keep_scores=True)
    train(lake, STUDY)
    assert scored() == 12
    train(lake, STUDY | {"seeds": [1]})
    assert scored() == 0
    assert "--keep-scores" in caplog.text
    lake.predict("s", cohort="home", keep_scores=True)
    assert scored() == 12
    lake.remove(study="s")
    assert scored() == 0


@pytest.mark.long
def test_a_query_that_no_longer_runs_does_not_stop_status(lake):
    lake.remove("home", labels="home.parquet")
    assert state(lake) == "out of date: its queries now fail"


@pytest.mark.long
def test_status_runs_no_query_that_reads_vectors(lake):
    train(lake, STUDY | {"patients": QUERY.replace(";", " AND patient IN (SELECT patient FROM embeddings_a)")})
    assert state(lake) == "up to date"
    lake.remove("home", labels="home.parquet")  # the query would now fail
    assert state(lake).startswith("unknown: its queries read vectors")
