import csv
import io
import json
import signal
import threading

import pyarrow.parquet as pq
import pytest

from slidelake.data.sql.session import Session
from slidelake.data.store.vectors import VectorTable
from tests.store.filling import fill, vectors_of

ODD = "SELECT '=1+1' AS a, -2.5 AS b, 'nan'::DOUBLE AS c, NULL AS d, DATE '2020-01-02' AS e, 'x,\"' || chr(27) AS f"


@pytest.fixture(autouse=True)
def _filled(lake):
    fill(lake.uri, ["p1_a"])


def test_text_formats(cli):
    assert json.loads(cli("sql", ODD, "--format", "json").out) == [
        {"a": "=1+1", "b": -2.5, "c": None, "d": None, "e": "2020-01-02", "f": 'x,"\x1b'}
    ]
    rows = list(csv.reader(io.StringIO(cli("sql", ODD, "--format", "csv").out)))
    assert rows == [list("abcdef"), ["'=1+1", "-2.5", "nan", "", "2020-01-02", 'x,"\x1b']]
    assert "\x1b" not in cli("sql", ODD).out


def test_json_keeps_large_integers_and_repeated_names(cli):
    printed = cli("sql", "SELECT sum(9007199254740993) AS a, 2 AS a", "--format", "json").out
    assert list(json.loads(printed)[0].values()) == [9007199254740993, 2]


@pytest.mark.parametrize(
    ("value", "printed"),
    [
        ("'infinity'::DATE", "infinity"),
        ("'-infinity'::TIMESTAMPTZ", "-infinity"),
        ("'infinity'::TIMESTAMP_NS", "infinity"),
        ("DATE '12000-01-01'", "12000-01-01"),
        ("TIME '24:00:00'", "24:00:00"),
        ("INTERVAL 3 DAY", "3 days"),
        ("{last: ['infinity'::DATE], n: 1}", {"last": ["infinity"], "n": 1}),
        ("(1, 'infinity'::DATE)", {"element1": 1, "element2": "infinity"}),
        ("MAP {'infinity'::DATE: 'nan'::DOUBLE}", [["infinity", None]]),
    ],
)
def test_values_that_python_lacks_are_printed(cli, value, printed):
    assert json.loads(cli("sql", f"SELECT {value} AS v", "--format", "json").out) == [{"v": printed}]


def test_every_type_of_duckdb_is_printed(cli):
    assert [cli("sql", "FROM test_all_types()", "--format", kind).status for kind in ("table", "csv")] == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["SELECT INTERVAL 3 DAY", "--out", "v.parquet"], "Cast it"), (["SELECT 'K\udcf6ln'"], "not UTF-8")],
)
def test_what_cannot_be_written_is_explained(cli, arguments, cause):
    status, _, messages = cli("sql", *arguments)
    assert (status, cause in messages) == (2, True)


def test_a_file_takes_its_format_from_its_name(cli):
    assert cli("sql", "FROM embeddings_e WHERE patch < $n::INT", "n=2", "--out", "new/v.parquet").status == 0
    assert pq.read_table("new/v.parquet")["embedding"].to_pylist() == vectors_of("p1_a")[:2].tolist()


def test_a_long_table_says_that_it_is_cut(cli):
    _, printed, messages = cli("sql", "FROM range(1001)")
    assert len(printed.splitlines()) == 1002
    assert "first 1,000 rows" in messages


def test_a_query_that_fails_midway_leaves_the_file_as_it_was(cli, tmp_path):
    (tmp_path / "out.csv").write_text("earlier")
    late = "SELECT CASE WHEN range > 5000 THEN error('late') END::INT FROM range(6000)"
    status, _, messages = cli("sql", late, "--out", "out.csv")
    assert (status, "late" in messages) == (2, True)
    assert [path.read_text() for path in tmp_path.glob("*.csv")] == ["earlier"]


@pytest.mark.parametrize("query", ["FROM embeddings_e", "FROM patches WHERE x > 0", "FROM means_e"])
def test_a_lost_file_is_not_called_the_querys_fault(cli, tmp_path, query):
    fill(tmp_path / "lake", ["p2_a"])
    for file in (tmp_path / "lake" / "embeddings_e.lance" / "data").iterdir():
        file.unlink()
    status, _, messages = cli("sql", query)
    assert (status, "cannot be read" in messages, "Traceback" in messages) == (1, True, False)


@pytest.mark.parametrize("query", ["FROM embeddings_e", "FROM means_e", "FROM nearest('e', 'c', 'p1_a', 0)"])
def test_ctrl_c_in_a_scan_is_not_called_a_failure(cli, monkeypatch, query):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(VectorTable, "slide", interrupted)
    status, _, messages = cli("sql", query)
    assert (status, messages.split(".")[0]) == (1, "Stopped")


def test_nor_is_ctrl_c_while_duckdb_works(lake, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    endless = lake.sql("SELECT sum(hash(range)) FROM range(1e10::BIGINT)")
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        Session.table(endless)


def test_queries_are_listed(cli):
    assert "leaderboard study=… [metric=…]" in cli("query").out
