import itertools

import numpy as np
import pytest

from slidelake.errors import InputError
from tests.store.filling import add_labels, assert_holds, fill

SLIDES = ["p1_a", "p1_b", "p2_a"]


@pytest.mark.parametrize(
    ("arguments", "slides", "vectors", "labelled"),
    [
        (["c", "--slide", "p1_a"], 3, ["p1_b", "p2_a", "q1_a"], 2),
        (["c", "--patient", "p1"], 2, ["p2_a", "q1_a"], 1),
        (["c", "--patient", "p1", "--extractor", "e"], 4, ["p2_a", "q1_a"], 2),
        (["c", "--labels", "labels.csv"], 4, [*SLIDES, "q1_a"], 0),
        (["c"], 1, ["q1_a"], 0),
    ],
)
def test_removal_takes_just_what_is_named(lake, cli, tmp_path, arguments, slides, vectors, labelled):
    fill(lake.uri, SLIDES, gathered=True)
    fill(lake.uri, ["q1_a"], cohort="d")
    add_labels(lake, tmp_path, "patient,age\np1,50\np2,60\n")
    assert cli("remove", *arguments, "--yes").status == 0
    assert_holds(lake, vectors)
    assert lake.sql("SELECT (SELECT count(*) FROM slides), count(*) FROM labels").fetchall() == [(slides, labelled)]


def test_nothing_is_removed_unasked_or_by_a_wrong_name(lake, cli):
    fill(lake.uri, SLIDES)
    assert "2 slides of 1 patient in c" in cli("remove", "c", "--patient", "p1").err
    for wrong in ([], ["x"], ["c", "--patient", "p"], ["c", "--slide", "p1"], ["--extractor", "x"], ["--study", "x"]):
        assert cli("remove", *wrong, "--yes").status == 2
    assert_holds(lake, SLIDES)


@pytest.mark.parametrize(
    "arguments",
    [
        ["c", "--extractor", ""],
        ["c", "--labels", ""],
        ["c", "--study", ""],
        ["c", "--patient", "", "--purge"],
        ["c", "--slide", " ", "--purge"],
        ["c", "--patient", "p1", "--extractor", ""],
        ["", "--extractor", "e"],
    ],
)
def test_an_empty_name_is_refused(lake, cli, arguments):
    fill(lake.uri, SLIDES)
    status, _, messages = cli("remove", *arguments, "--yes")
    assert (status, "is empty" in messages) == (2, True)
    assert_holds(lake, SLIDES)


def test_an_empty_list_is_not_the_whole_cohort(lake):
    fill(lake.uri, SLIDES)
    for empty in ([], (), set(), None, iter([]), np.array([])):
        for kind, others in itertools.product(["patients", "slides"], [{}, {"purge": True}, {"extractor": "e"}]):
            with pytest.raises(InputError, match="is empty"):
                lake.remove("c", **{kind: empty}, **others)
    assert_holds(lake, SLIDES)
    lake.remove("c", patients=[], slides=np.array(["p1_a", "p2_a"]))
    assert_holds(lake, ["p1_b"])


def test_a_patient_takes_along_the_labels_of_a_slide_that_was_removed_before(lake, tmp_path):
    fill(lake.uri, SLIDES)
    add_labels(lake, tmp_path, "slide,grade\np1_a,1\np1_b,1\np2_a,3\n")
    lake.remove("c", slides=["p1_a"])
    lake.compact(now=True)
    lake.remove("c", patients=["p1"])
    assert lake.sql("SELECT patient, grade FROM labels").fetchall() == [("p2", 3)]


def test_a_study_takes_along_its_patch_scores_even_without_a_run(lake):
    table = fill(lake.uri, SLIDES)["patch_scores"]
    table.append(table.rows({"study": study, "cohort": "c"} for study in ["it's", "x' OR 'a' = 'a", "kept"]))
    lake.remove(study="x' OR 'a' = 'a")
    assert table.read()["study"].to_pylist() == ["it's", "kept"]
