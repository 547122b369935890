"""A lake and a model that the first release wrote must go on working. `make_format_1.py` says what they hold."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import lance
import pytest

import slidelake
from slidelake.data.sql.bag_rows import assemble_bags
from slidelake.data.sql.session import Session
from slidelake.data.sql.status import study_states
from slidelake.data.store.store import Store
from slidelake.workflows.predict.saved_model import Model

ARCHIVE = Path(__file__).with_name("format-1.tar.xz")


@pytest.fixture
def folder(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def lake(folder):
    return slidelake.open(folder / "lake", ray=False)


@pytest.fixture
def recorded(folder):
    return json.loads((folder / "recorded.json").read_text())


def assert_gives(lake, relations):
    """A relation may gain columns, but keeps its rows and the columns that it had."""
    for name, expected in relations.items():
        rows = lake.sql(f"FROM {name}").to_arrow_table().to_pylist()
        if expected:
            rows = [{column: row[column] for column in expected[0]} for row in rows]
        assert sorted(json.dumps(row, default=str) for row in rows) == sorted(map(json.dumps, expected)), name


def assert_scores(table, expected):
    for row, old in zip(table.to_pylist(), expected, strict=True):
        for column, value in old.items():
            assert row[column] == (pytest.approx(value, abs=0.01) if isinstance(value, float) else value), column


def holders(lake, text):
    return [path for path in Path(lake.uri).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_it_opens_whole_and_gives_the_same_rows(lake, recorded):
    assert lake.check() == []
    assert_gives(lake, recorded["relations"])
    assert_gives(lake.at("share"), recorded["snapshot"])
    assert any(table.num_rows for table in lake.status().values())


def test_its_run_says_how_it_was_scored(lake):
    assert lake.sql("SELECT scoring FROM runs").fetchall() == [("pooled over folds",)]
    assert study_states(Store(lake.uri))["share"].startswith("out of date")


def test_compacting_changes_no_row(lake, recorded):
    lake.compact(now=True)
    assert lake.check() == []
    assert_gives(lake, recorded["relations"])
    assert_gives(lake.at("share"), recorded["snapshot"])
    assert lance.dataset(f"{lake.uri}/embeddings_tiny.lance").count_rows("slide = 'scan12a'") == 0  # it was rescaled


def test_removing_its_study_leaves_no_patch_scores(lake):
    lake.remove(study="share")
    assert lance.dataset(f"{lake.uri}/patch_scores.lance").count_rows() == 0


def test_its_model_and_its_study_give_the_same_predictions(lake, folder, recorded):
    weights = folder / "tiny.safetensors"
    assert_scores(lake.predict(folder / "model", folder / "new", weights=weights), recorded["new_slides"])
    lake.export_model("share", folder / "again", configuration="tiny attmil")
    assert_scores(lake.predict(folder / "again", folder / "new", weights=weights), recorded["new_slides"])


def test_its_model_knows_the_slides_that_it_was_trained_on(lake, folder):
    copy = (folder / "slides" / "scan05a.svs").rename(folder / "renamed.svs")
    scores = lake.predict(folder / "model", copy, weights=folder / "tiny.safetensors")
    assert scores["trained_on"].to_pylist() == [True]


def test_its_model_says_when_a_newer_filter_cuts_the_slides(lake, folder, caplog):
    assert Model.load(folder / "model").card.filter_versions == (1,)
    card = folder / "model" / "model.json"
    card.write_text(card.read_text().replace('"tissue": "none"', '"tissue": "stained"'))
    lake.predict(folder / "model", folder / "new", weights=folder / "tiny.safetensors")
    assert "new-dark, new-pale and the model's training slides were cut by different versions" in caplog.text


def test_its_inputs_are_recognised_where_they_now_lie(lake, folder, recorded):
    assert lake.add_slides("scanned", *(folder / "slides").glob("scan0*")) == {"moved": 12}
    again = lake.import_features("imported", folder / "features", extractor="other", patient_regex=r"donor\d+")
    assert again == {"there already": 12}
    lake.add_labels("scanned", folder / "clinical.csv")
    kept = ("embedded", "embeddings_tiny", "embeddings_other", "disputes")
    assert_gives(lake, {name: recorded["relations"][name] for name in kept})


def test_its_slides_were_cut_by_the_first_filter_and_have_no_measures(lake):
    versions = lake.sql("SELECT DISTINCT extractor, filter_version, tissue_mm2 FROM embedded ORDER BY ALL")
    assert versions.fetchall() == [("other", None, None), ("tiny", 1, None)]
    assert lake.sql("SELECT count(tissue), count(sharpness) FROM patches").fetchall() == [(0, 0)]
    assert lake.sql("FROM patches WHERE sharpness > 0.2").fetchall() == []
    unknown = lake.sql("SELECT x FROM patches WHERE tissue IS NULL AND x > 0").fetchall()
    assert len(unknown) == len(lake.sql("SELECT x FROM patches WHERE x > 0").fetchall()) > 0
    assert lake.query("slides_to_review").fetchall() == []


def test_it_can_be_embedded_into(lake, folder, recorded):
    def notes():
        fragments = lance.dataset(f"{lake.uri}/embeddings_tiny.lance").get_fragments()
        return {fragment.fragment_id: fragment.metadata.metadata for fragment in fragments}

    before = notes()
    lake.add_slides("scanned", folder / "slides" / "scan12a.svs", folder / "new")
    assert lake.embed("scanned", "tiny", weights=folder / "tiny.safetensors").slides == 3  # one had been rescaled
    patches = dict(lake.sql("SELECT slide, patches FROM embedded WHERE extractor = 'tiny'").fetchall())
    assert len(patches) == 17
    assert (patches["new-dark"], patches["scan12a"]) == (12, 2)
    assert lake.check() == []
    assert sum(before.get(number) == own for number, own in notes().items()) == len(before) - 1  # with the checksums
    assert_gives(lake.at("share"), recorded["snapshot"])
    measured = """SELECT filter_version, count(DISTINCT slide), bool_and(sharpness > 0), count(tissue_mm2) > 0
        FROM patches JOIN embedded USING (cohort, slide, extractor) WHERE extractor = 'tiny' GROUP BY 1 ORDER BY 1"""
    assert lake.sql(measured).fetchall() == [(1, 14, None, False), (2, 3, True, True)]
    lake.compact(now=True)
    assert lake.sql(measured).fetchall() == [(1, 14, None, False), (2, 3, True, True)]


@pytest.mark.long
def test_scores_and_fits_are_not_carried_over_to_patches_that_a_newer_filter_cut(lake, folder):
    scored = "SELECT count(*) > 0 FROM patch_scores WHERE slide = 'scan03a'"
    weights = folder / "tiny.safetensors"
    before = assemble_bags(Session(Store(lake.uri)), "tiny", [("scanned", "case-03")])
    assert lake.sql(scored).fetchall() == [(True,)]
    lake.add_slides("scanned", folder / "slides" / "scan03a.svs", folder / "slides" / "scan12a.svs")
    lake.remove("scanned", slides=["scan03a"], extractor="tiny")
    lake.embed("scanned", "tiny", weights=weights)
    (old,) = before["scanned", "case-03"]
    (new,) = assemble_bags(Session(Store(lake.uri)), "tiny", [("scanned", "case-03")])["scanned", "case-03"]
    assert old.identity() == [new.revision, None] != new.identity()
    assert lake.sql(scored).fetchall() == [(False,)]
    lake.predict(folder / "model", cohort="scanned", keep_scores=True, weights=weights)
    assert lake.sql(scored).fetchall() == [(True,)]


def test_it_can_be_trained_on_and_logs_beside_its_earlier_runs(lake, recorded):
    study = recorded["study"] | {"grid": {"extractor": "tiny", "model": "linear"}}
    lake.run(study | {"patients": study["patients"] + " AND patient < 'case-12'"})
    assert lake.sql("SELECT count(DISTINCT patient) FROM predictions").fetchall() == [(12,)]
    assert lake.sql("SELECT scoring FROM runs WHERE latest").fetchall() == [("ranked within folds",)]
    runs = {run for (run,) in lake.sql("SELECT run FROM runs").fetchall()}
    with closing(sqlite3.connect(Path(lake.uri, "mlflow", "mlflow.db"))) as database:
        logged = {run for (run,) in database.execute("SELECT value FROM tags WHERE key = 'slidelake.run'")}
    assert len(runs) == 2
    assert logged == runs


@pytest.mark.parametrize(
    ("patient", "slide"), [("case-03", "scan03a"), ("case-13", "scan13a")], ids=["kept", "removed"]
)
def test_a_patient_can_be_purged_from_it(lake, recorded, patient, slide):
    assert holders(lake, patient)
    assert holders(lake, slide)
    lake.remove("scanned", patients=[patient], purge=True)
    assert holders(lake, patient) + holders(lake, slide) == []
    assert lake.check() == []
    kept = ("slides", "labels", "embeddings_tiny", "embeddings_other")
    others = {name: [row for row in recorded["relations"][name] if row["patient"] != patient] for name in kept}
    assert_gives(lake, others | {"runs": [], "predictions": []})
