import re
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import slidelake
from slidelake.data.sql import stream
from slidelake.errors import InputError
from tests.store.filling import add_labels, enter, fill, vectors_of, write_h5

NAMES = ["p1", "p2", "o'brien", 'a"b', "x); DROP TABLE slides; --", "é%\\n"]


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """Two extractors; slides with pixels, with micrometres and with neither; odd names; and a stale slide."""
    folder = tmp_path_factory.mktemp("sql")
    store = fill(folder / "lake", [f"{name}_a" for name in [*NAMES, "stale"]], gathered=True)
    enter(store, ["stale_a"], revision=1)
    fill(folder / "lake", ["p1_b"], cohort="d")
    write_h5(folder / "in" / "m.h5", {"/": {"unit": "um"}}, feats=vectors_of("m", 2), coords=[[0.1, 2.5], [-7, 300]])
    write_h5(folder / "in" / "n.h5", features=vectors_of("n", 3))
    lake = slidelake.open(folder / "lake")
    lake.import_features("c", folder / "in", extractor="other")
    return lake


@pytest.fixture(scope="module")
def reference(full):
    """The same rows as DuckDB's own tables."""
    connection = duckdb.connect()
    for name in ("patches", "embeddings_e", "means_e"):
        connection.register("arrow", full.sql(f"FROM {name}").to_arrow_table())
        connection.execute(f"CREATE TABLE {name} AS FROM arrow")
    assert connection.sql("SELECT count(*) FROM patches").fetchall() == [(40,)]
    return connection


CONDITIONS = [
    "patient = 'o''brien'",
    "patient IN ('p1', 'a\"b', NULL)",
    "patient NOT IN ('p1', 'p2')",
    "slide LIKE 'é\\%%' ESCAPE '\\'",
    "slide LIKE 'p%' AND x > 0",
    "slide > 'p' OR y = 200",
    "contains(slide, '1')",
    "cohort <> 'c'",
    "patient = 'stale'",
    "x IS NULL",
    "x IS NOT NULL",
    "x IS DISTINCT FROM 100",
    "x NOT IN (0, 300)",
    "y IN (0, 200, 7)",
    "x < 1e12",
    "y BETWEEN 50 AND 150.5",
    "x_um = 0.1::FLOAT",
    "x_um < 'nan'",
    "x_um > '-inf'",
    "y_um <> 2.5",
    "patch % 2 = 1",
    "x < y",
    "(patient, patch) IN (VALUES ('p1', 0), ('m', 1))",
    "patient IN (SELECT unnest(['p2', 'n']))",
]


def assert_same(full, reference, query):
    assert full.sql(query).fetchall() == reference.sql(query).fetchall(), query


def test_each_filter_gives_what_duckdb_gives_on_its_own_tables(full, reference):
    parts = (f"SELECT {n}, slide, patch FROM patches WHERE {condition}" for n, condition in enumerate(CONDITIONS))
    assert_same(full, reference, " UNION ALL ".join(parts) + " ORDER BY ALL")


@settings(max_examples=15)
@given(*[st.sampled_from(CONDITIONS)] * 2, st.sampled_from(["AND", "OR", "AND NOT"]), st.sampled_from([1, 64]))
def test_so_do_filters_together_whether_slides_are_read_by_address_or_scanned(full, reference, one, two, join, few):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "_SLIDES_PER_BATCH", few)
        assert_same(full, reference, f"FROM embeddings_e WHERE ({one}) {join} ({two}) ORDER BY slide, patch")


@pytest.mark.parametrize(
    "query",
    [
        "SELECT patient, count(*) FROM patches GROUP BY ALL ORDER BY ALL",
        "SELECT slide, patch FROM patches ORDER BY y DESC NULLS FIRST, slide, patch LIMIT 4",
        "SELECT count(*) FROM embeddings_e WHERE embedding IS NOT NULL",
        "SELECT count(*) FROM embeddings_e WHERE embedding[1] > 0",
        "SELECT count(*) FROM embeddings_e WHERE embedding = (SELECT max(embedding) FROM embeddings_e)",
        "SELECT slide FROM means_e WHERE embedding IS NOT NULL AND patches = 5 AND slide < 'p2' ORDER BY ALL",
        "SELECT count(*) FROM embeddings_e a, means_e b WHERE array_cosine_similarity(a.embedding, b.embedding) > 0",
    ],
)
def test_and_so_do_other_shapes_of_query(full, reference, query):
    assert_same(full, reference, query)


def test_a_query_reads_only_the_vectors_that_it_names(lake):
    fill(lake.uri, {f"p{number}_a": vectors_of(str(number), 500, 256) for number in range(8)}, gathered=True)
    dataset, slide = lake._store.contents(lake._store.extractor("e")).dataset, 500 * 256 * 2

    def bytes_read(query):
        dataset.io_stats_incremental()
        lake.sql(query).to_arrow_table()
        return dataset.io_stats_incremental().read_bytes

    assert bytes_read("SELECT count(*) FROM embeddings_e") < slide / 4
    assert bytes_read("SELECT max(x) FROM embeddings_e WHERE y > 0") < slide / 4
    assert slide <= bytes_read("FROM embeddings_e WHERE patient = 'p3'") < 2 * slide
    assert bytes_read("FROM embeddings_e WHERE patient = 'p3' AND patch < 100") < slide
    assert bytes_read("FROM embeddings_e") >= 8 * slide


def test_a_filter_on_a_patient_and_their_patches_opens_no_other_patients_file(lake):
    files = Path(lake.uri, "embeddings_e.lance", "data")
    fill(lake.uri, ["p1_a"])
    (lost,) = files.iterdir()
    fill(lake.uri, ["p2_a"])
    lost.unlink()
    assert lake.sql("SELECT patch FROM patches WHERE patient = 'p2' AND x > 0").fetchall() == [(3,), (4,)]


def test_show_tables_lists_only_the_documented_relations(full):
    listed = {name for (name,) in full.sql("show tables;").fetchall()}
    page = (Path(__file__).parents[2] / "docs/reference/sql.md").read_text().partition("## Named queries")[0]
    documented = re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)
    assert listed == {name.replace("NAME", extractor) for name in documented for extractor in ("e", "other")}


def test_results_stream(full):
    endless = full.sql("SELECT range + $low AS range FROM range(1e15::BIGINT)", low=3)
    assert endless.to_arrow_reader(4096).read_next_batch()["range"][:2].to_pylist() == [3, 4]


@pytest.mark.parametrize(
    "statement",
    [
        "COPY slides TO 'FILE'",
        "WITH c AS (COPY slides TO 'FILE') FROM c",
        "WITH é AS MATERIALIZED /* */ (copy (SELECT 'é') TO 'FILE') FROM é",
        "WITH c AS (PIVOT slides ON cohort) COPY c TO 'FILE'",
        "FROM query('WITH c AS (COPY slides TO ''FILE'') FROM c')",
        "EXPLAIN ANALYZE COPY slides TO 'FILE'",
        "/* é */ EXPLAIN (ANALYZE) COPY slides TO 'FILE'",
        "SELECT 1; COPY slides TO 'FILE'",
        "PIVOT slides ON cohort; COPY slides TO 'FILE'",
        "FROM enable_profiling(format := 'json', save_location := 'FILE')",
        "FROM enable_logging(storage := 'file', storage_path := 'FILE')",
        "ATTACH 'FILE'",
        "EXPORT DATABASE 'FILE'",
        "INSTALL 'FILE'",
        "SET temp_directory = 'FILE'",
        "CREATE TABLE t AS PIVOT slides ON cohort",
        "DELETE FROM slides",
        "WITH d AS (DELETE FROM slides RETURNING *) FROM d",
        "EXPLAIN",
        "-- nothing",
    ],
)
def test_sql_cannot_write(full, statement):
    file = Path(full.uri, "written.csv")
    with pytest.raises((InputError, duckdb.Error)):
        full.sql(statement.replace("FILE", str(file))).fetchall()
    assert not file.exists()


@pytest.mark.parametrize(
    ("statement", "part"),
    [
        ("PIVOT (SELECT cohort, 'copy' AS copy FROM slides) ON cohort", "('copy', 9, 1)"),
        ("-- é\nFROM (PIVOT (SELECT cohort FROM slides) ON cohort);", "(9, 1)"),
        ("/* é */ EXPLAIN ANALYZE SELECT count(*) FROM patches", "analyzed_plan"),
        ("DESCRIBE embeddings_e", "FLOAT[8]"),
        ("SHOW TABLES", "means_other"),
        ("SELECT max(time) FROM runs", "None"),
    ],
)
def test_every_way_of_reading_works(full, statement, part):
    assert part in str(full.sql(statement).fetchall())


def test_users_words_stay_text(lake, tmp_path):
    odd = NAMES[4]
    fill(lake.uri, [f"{name}_a" for name in NAMES], cohort=odd, extractor="../it's")
    add_labels(lake, tmp_path, 'patient,"a""b\'; --"\no\'brien,1\no\'brien,2\np1,3\n', cohort=odd, name=odd)
    assert lake.sql("SELECT * FROM labels ORDER BY ALL").fetchall() == [(odd, "o'brien", None), (odd, "p1", 3)]
    assert lake.sql("FROM disputes").fetchall() == [(odd, "o'brien", "a\"b'; --", ["1", "2"], [odd])]
    assert lake.sql("SELECT count(*) FROM embeddings____it_s WHERE patient = $p", p=odd).fetchall() == [(5,)]
    assert lake.query("bags", extractor="../it's").to_arrow_table().num_rows == len(NAMES)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["labels.csv", "lake"]


def test_vectors_and_means_arrive_as_float32(full):
    means = full.sql("SELECT patches, embedding FROM means_e WHERE slide = 'p1_a'").to_arrow_table()
    assert means.schema.field("embedding").type.value_type == pa.float32()
    np.testing.assert_allclose(means["embedding"][0].as_py(), vectors_of("p1_a").astype(float).mean(0), rtol=1e-6)


def test_sql_starts_neither_ray_nor_torch(full):
    script = f"""import sys, slidelake.cli.app
slidelake.open({full.uri!r}).sql("SHOW TABLES").fetchall()
slidelake.open({full.uri!r}).sql("FROM embeddings_e, nearest('e', 'c', 'p1_a', 0)").to_arrow_table()
print(sorted({{"ray", "torch", "mlflow", "duckdb"}} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "['duckdb']\n"
