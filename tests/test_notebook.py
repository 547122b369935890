"""What the Python interface returns, and how a notebook shows it."""

import inspect
from types import SimpleNamespace

import duckdb
import pyarrow as pa
import pytest

import slidelake
from slidelake.errors import InputError
from slidelake.lake import Lake
from tests.store.filling import fill
from tests.study.cohorts import add_cohort


@pytest.fixture
def filled(lake):
    fill(lake.uri, ["p1_a", "p2_<script>"])
    return lake


@pytest.fixture
def formatter(monkeypatch):
    """IPython's own formatter. A whole shell would take over this process's `__main__`."""
    formatter = pytest.importorskip("IPython.core.formatters").DisplayFormatter()
    monkeypatch.setattr("IPython.get_ipython", lambda: SimpleNamespace(display_formatter=formatter))
    return formatter


def shown(formatter, result):
    return formatter.format(result)[0]["text/html"]


def test_sql_named_queries_searches_and_status_give_arrow_tables(filled, tmp_path):
    (file := tmp_path / "my query.sql").write_text("SELECT slide FROM slides WHERE patient = $who")
    for query in (file.read_text(), str(file), file):
        assert filled.table(query, who="p1") == pa.table({"slide": ["p1_a"]})
    means = filled.table("mean-embeddings", cohort="c", extractor="e")
    assert sorted(means["patient"].to_pylist()) == ["p1", "p2"]
    results = [means, filled.similar("c", "p1_a", 0, extractor="e"), *filled.status().values()]
    assert {type(result) for result in results} == {pa.Table}
    with pytest.raises(InputError, match="p1"):
        filled.table("SELECT patient::INT FROM slides WHERE patient = 'p1'")


def test_a_relation_s_name_or_a_missing_file_gets_its_remedy(filled, tmp_path):
    with pytest.raises(InputError, match="write SQL such as `FROM slides`"):
        filled.table("labels")
    with pytest.raises(InputError, match=r"There is no file .*absent\.sql"):
        filled.query(tmp_path / "absent.sql")


def test_sql_and_query_still_give_relations_as_in_the_first_release(filled):
    assert {type(filled.sql("FROM slides")), type(filled.query("overview"))} == {duckdb.DuckDBPyRelation}


def test_a_notebook_shows_tables_as_html(formatter, filled):
    page = shown(formatter, filled.table("SELECT slide, if(patient = 'p1', 7, NULL) AS count FROM slides"))
    assert "<td>p2_&lt;script&gt;</td>" in page
    assert "<td>7</td>" in page
    assert "<td>3e-07</td>" in shown(formatter, pa.table({"p": [3e-7]}))
    large = shown(formatter, filled.table("SELECT range(1000)::FLOAT[] AS vector FROM range(2000)"))
    assert "first 50 of 2,000 rows" in large
    assert len(large) < 10_000
    assert len(shown(formatter, filled.table("SELECT repeat('x', 100000) AS record"))) < 1000
    status = shown(formatter, filled.status())
    assert "<h4>Cohorts</h4><table" in status
    assert "Failed slides" not in status


def test_a_user_s_own_formatter_is_kept(formatter, tmp_path):
    formatter.formatters["text/html"].for_type(pa.Table, lambda table: "mine")
    slidelake.open(tmp_path)
    assert shown(formatter, pa.table({"a": [1]})) == "mine"


def test_the_leaderboard_has_the_stored_numbers_beside_the_console_s_text(lake, tmp_path, monkeypatch):
    monkeypatch.setattr("slidelake.workflows.study.publish.publish", lambda *_: None)  # MLflow takes seconds to start
    add_cohort(lake, tmp_path, "c", count=20)
    study = {"name": "s", "patients": "SELECT cohort, patient, HRD AS target FROM labels", "task": "regression"}
    results = lake.run(study | {"grid": {"extractor": "a", "width": 8, "epochs": 1}, "folds": 2, "resamples": 100})
    numbers = ["configuration", "metric", "value", "low", "high"]
    assert (
        results.leaderboard.select(numbers).to_pylist()
        == lake.table("leaderboard", study="s").select(numbers).to_pylist()
    )
    rows = {row["configuration"]: row for row in results.leaderboard.to_pylist()}
    attmil = rows["a attmil"]
    assert attmil["over_linear"] == pytest.approx(attmil["value"] - rows["a linear"]["value"])
    assert attmil["over_linear_low"] < attmil["over_linear"] < attmil["over_linear_high"]
    assert rows["a linear"]["over_linear"] is None
    assert results.summary.column_names == ["patients", "configuration", "pearson (95% interval)", "over linear"]
    assert "<th>value</th>" in results._repr_html_()
    assert "interval" not in results._repr_html_()


def test_open_and_remove_show_their_arguments():
    assert inspect.signature(Lake.remove).parameters == inspect.signature(Lake.removal).parameters
    assert inspect.signature(slidelake.open).parameters.keys() == inspect.signature(Lake).parameters.keys()
    assert "memory_gb" in inspect.signature(slidelake.open).parameters
