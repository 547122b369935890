"""Each file of queries/ against an answer worked out by hand."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

import slidelake
from slidelake.data.sql.named_queries import queries
from slidelake.data.store import runs
from slidelake.data.store.runs import write_clusters
from slidelake.data.store.store import revision_of
from slidelake.errors import InputError
from tests.store.filling import add_labels, enter, fill

VECTORS = {"p1_a": [[0, 0], [2, 0], [4, 0]], "p1_b": [[6, 4]], "p2_a": [[2, 1]], "p2_n": [[2, -3]], "p3_a": [[2, 0.5]]}
SCORES = "SELECT cohort, patient, score AS target FROM labels"


def add_run(store, run, day, predictions, metrics):
    named = {"run": run, "study": "s", "population": "all", "split": "test", "cohort": "c", "model": "m"}
    guesses = [dict(zip(["configuration", "patient", "target", "prediction"], it, strict=True)) for it in predictions]
    scores = [dict(zip(["configuration", "metric", "scope", "value"], it, strict=True)) for it in metrics]
    patient_sets = {"test": {"left_out": {"no target": [["c", f"{run} one"]]}}, "away": {"left_out": {}}}
    record = {"main_metric": "r", "populations": {'all "of" them': {"rolls": patient_sets}}}
    record["study"] = {"task": {"kind": "regression"}}
    runs.commit_run(
        store,
        runs.Run(run, "s", datetime.datetime(2020, 1, day, tzinfo=datetime.UTC), run, record),
        store["predictions"].rows(named | row for row in guesses),
        store["metrics"].rows(named | row for row in scores),
    )


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    folder = tmp_path_factory.mktemp("queries")
    store = fill(folder / "lake", {slide: np.float16(vectors) for slide, vectors in VECTORS.items()})
    enter(store, ["p1_a", "p1_b", "p2_a", "p2_n"], site="A", mpp=0.25)
    enter(store, ["p3_a", "p4_failed", "p4_missing"], site="B", mpp=0.5)
    enter(store, ["p2_n"], sample_type="normal")
    enter(store, ["p5_out"], excluded="blurred")
    lake = slidelake.open(folder / "lake")
    add_labels(lake, folder, "patient,score\np1,0\np2,0\np3,3\n")

    def of(slide):
        return {
            "cohort": "c",
            "patient": slide[:2],
            "slide": slide,
            "extractor": "e",
            "revision": revision_of("c", slide),
        }

    failures = [of(slide) | {"cause": "it is gone"} for slide in ("p4_failed", "p3_a")]  # the second was mended
    store["failures"].append(store["failures"].rows(failures))
    for name, first in [("earlier", [1, 1, 1]), ("later", [0, 0, 1])]:
        made = {"clustering": name, "k": 2}
        parts = {"p1_a": {"patch": [0, 1, 2], "cluster": first}, "p1_b": {"patch": [0], "cluster": [0]}}
        write_clusters(store, [of(slide) | made | part for slide, part in parts.items()])
    add_run(store, "old", 1, [("a", "p1", 0, 99)], [("a", "r", "pooled", 0.99)])
    guesses = [("a", "p1", 0, 1), ("a", "p1", 0, 2), ("a", "p2", 0, 0), ("a", "p3", 3, 1), ("b", "p1", 0, 5)]
    scores = [("a", "r", "pooled", 0.2), ("b", "r", "pooled", 0.6), ("a", "r", "fold", 0.9)]
    add_run(store, "new", 2, guesses, [*scores, ("a", "rmse", "pooled", 1), ("b", "rmse", "pooled", 4)])
    return lake


def targets(values):
    return f"SELECT unnest(range({len(values)})) AS patient, unnest({values}) AS target"


E = {"extractor": "e"}
ANSWERS = [
    ("overview", {}, "*", [("c", 5, 3, 8, 1, 1, 0.25, 0.5)]),
    ("coverage", {}, "*", [("c", "e", 5, 1, 1, 7, 0)]),
    ("bags", E, "slide, patches", [("p1_a", 3), ("p1_b", 1), ("p2_a", 1), ("p3_a", 1)]),
    ("bags", E | {"patients": f"{SCORES} WHERE score > 0"}, "slide", [("p3_a",)]),
    ("bags", E | {"slides": "sample_type = 'normal' -- only"}, "slide", [("p2_n",)]),
    ("bags", E | {"patches": "y > 0"}, "slide, patches, only_patches", [("p1_a", 2, [1, 2])]),
    ("class_balance", {"patients": SCORES}, "*", [("c", 0, 2, 2 / 3), ("c", 3, 1, 1 / 3)]),
    ("cluster_composition", E | {"k": "2"}, "*", [("c", "p1", 0, 3, 0.75, 2), ("c", "p1", 1, 1, 0.25, 1)]),
    (
        "label_distribution",
        {"patients": targets([0] * 100 + [3] * 60 + [4] * 20 + [10] * 5), "bins": "5"},
        "low, high, before, added",
        [(0, 2, 100, 0), (2, 4, 60, 10), (4, 6, 20, 20), (6, 8, 0, 0), (8, 10, 5, 23)],
    ),
    (  # the cap binds, and 0.25 × 10 rounds up
        "label_distribution",
        {"patients": targets([0] * 10 + [1]), "bins": 2, "alpha": 0.25, "beta": 1},
        "after, len(members)",
        [(10, 10), (4, 1)],
    ),
    ("label_distribution", {"patients": targets([5, 5]), "bins": 2}, "before, added", [(2, 0), (0, 0)]),
    ("leaderboard", {"study": "s"}, "configuration, value", [("b", 0.6), ("a", 0.2)]),
    ("leaderboard", {"study": "s", "metric": "rmse"}, "configuration, value", [("a", 1), ("b", 4)]),
    ("left_out", {"study": "s"}, "*", [('all "of" them', "test", "c", "new one", "no target")]),
    ("mean_embeddings", E | {"cohort": "c"}, "patient, embedding", [("p1", [3, 1]), ("p2", [2, 1]), ("p3", [2, 0.5])]),
    (
        "outlying_slides",
        E | {"cohort": "c", "top": 2},
        "slide, round(distance ** 2, 6), round(times_typical, 2)",
        [("p1_b", 28.25, 10.63), ("p2_n", 12.25, 7)],
    ),
    (
        "site_against_label",
        {"patients": SCORES},
        "site, patients, mean, round(z, 3)",
        [("B", 1, 3, 1.155), ("A", 2, 0, -0.816)],
    ),
    ("slides_to_review", {}, "slide, severity, reasons", [("p4_failed", float("inf"), "it is gone")]),
    (
        "worst_predictions",
        {"study": "s", "top": 2},
        "configuration, patient, error",
        [("a", "p3", 2), ("a", "p1", 1.5), ("b", "p1", 5)],
    ),
]


@pytest.mark.parametrize(("name", "arguments", "columns", "answer"), ANSWERS, ids=[it[0] for it in ANSWERS])
def test_known_answer(known, name, arguments, columns, answer):
    assert known.query(name, **arguments).select(columns).fetchall() == answer


def test_every_query_has_a_known_answer():
    assert {name for name, *_ in ANSWERS} == queries().keys()


def test_one_query_joins_vectors_labels_clusters_and_predictions(known):
    joined = known.sql("""SELECT DISTINCT score, cluster, embedding[1], prediction
        FROM embeddings_e JOIN labels USING (cohort, patient) JOIN clusters USING (cohort, patient, slide, patch)
        JOIN predictions USING (cohort, patient) WHERE configuration = 'b' AND cluster = 1""")
    assert joined.fetchall() == [(0, 1, 4, 5)]


@pytest.mark.parametrize(
    ("rows", "count"),
    [
        ("predictions WHERE probabilities IS NULL AND event IS DISTINCT FROM true", 5),
        ("predictions WHERE prediction < 'nan' AND target IN (3, 7.5)", 1),
        ("predictions WHERE configuration NOT IN ('b', 'it''s') AND patient LIKE 'p%'", 4),
        ("runs WHERE time > TIMESTAMPTZ '2020-01-01 12:00:00+00'", 1),
        ("metrics WHERE low <> 0 OR seed = 0", 0),
    ],
)
def test_filters_on_results(known, rows, count):
    assert known.sql(f"SELECT count(*) FROM {rows}").fetchall() == [(count,)]


def test_a_users_own_file(known, tmp_path):
    (file := tmp_path / "mine.sql").write_text("SELECT count(*) AS n FROM embeddings WHERE patient = $who")
    assert known.query(str(file), extractor="e", who="p1").to_arrow_table() == pa.table({"n": [4]})
    file.write_text("SELEC")
    with pytest.raises(InputError, match=r"mine\.sql failed"):
        known.query(str(file))
    file.write_text("SELECT 'Köln'", encoding="cp1252")
    with pytest.raises(InputError, match="not UTF-8"):
        known.query(str(file))


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("overveiw", {}, "Did you mean 'overview'"),
        ("leaderboard", {}, "needs study=VALUE"),
        ("leaderboard", {"study": "t"}, "no finished study 't'"),
        ("leaderboard", {"study": "s", "metrc": "r"}, "Did you mean 'metric'"),
        ("bags", {"extractor": "x"}, "no extractor 'x'"),
        ("slides_to_review", {"cohort": "cc"}, "no cohort 'cc'"),
    ],
)
def test_wrong_arguments_are_explained(known, name, arguments, cause):
    with pytest.raises(InputError, match=cause):
        known.query(name, **arguments)
