"""Label tables merged into `labels`, and the patients that a query on it gives."""

import datetime
import decimal

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slidelake
from slidelake.data.ingest.slide_table import change_slides, from_name
from slidelake.data.sql import label_view
from slidelake.data.sql.merged_labels import Labels, report_merge
from slidelake.data.sql.patients import select_patients
from slidelake.data.sql.session import Session
from slidelake.data.store.store import Store
from slidelake.data.store.user_tables import StoredTable
from slidelake.errors import InputError
from slidelake.workflows.study.population import resolve_population
from slidelake.workflows.study.study_file import load_study
from tests.store.filling import add_labels, enter


def label_table(source, patients, values, overrules=False, cohort="c"):
    return StoredTable(cohort, "labels", source, pa.table({"patient": list(patients), "v": values}), overrules)


def merged(*stored):
    rows = Labels(stored, {}).rows("c", ["v"]).to_pydict()
    return dict(zip(rows["patient"], rows["v"], strict=True))


ROWS = st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([None, 1, 2, 2.5])), min_size=1, max_size=4)


@given(st.lists(st.tuples(ROWS, st.booleans()), min_size=1, max_size=4))
def test_merging_agrees_with_plain_sets(tables):
    stored = [label_table(str(at), *zip(*rows, strict=True), overrules) for at, (rows, overrules) in enumerate(tables)]
    said = {}
    for rows, overrules in tables:
        for patient, value in rows:
            said.setdefault(patient, {True: set(), False: set()})[overrules] |= {value} - {None}
    standing = {patient: values[True] or values[False] for patient, values in said.items()}
    assert merged(*stored) == {patient: min(own) if len(own) == 1 else None for patient, own in standing.items()}
    disputes = Labels(stored, {}).disputes(["v"]).to_pylist()
    assert {row["patient"]: set(map(float, row["values"])) for row in disputes} == {
        patient: own for patient, own in standing.items() if len(own) > 1
    }


def test_case_and_spacing_are_no_dispute_and_the_first_table_spells():
    first = label_table("first", "abe", ["Stage IIB", "Stage I", "Stage I"])
    second = label_table("second", "acde", ["STAGE  II B", "STAGE IIB", "STAGE IV", "STAGE II"])
    assert merged(first, second) == {"a": "Stage IIB", "b": "Stage I", "c": "Stage IIB", "d": "STAGE IV", "e": None}


def test_a_table_that_tells_spellings_apart_keeps_them():
    assert merged(label_table("first", "a", ["AA"]), label_table("second", "bc", ["Aa", "aa"])) == {
        "a": "AA",
        "b": "Aa",
        "c": "aa",
    }


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([True], [1], 1),
        ([datetime.date(2020, 1, 2)], [datetime.datetime(2020, 1, 2)], datetime.datetime(2020, 1, 2)),
        ([decimal.Decimal("2.0")], [2], 2),
        ([b"\xff"], ["x"], None),
        ([2.0], ["2"], "2"),
        ([[1, 2]], [[1, 2]], [1, 2]),
        ([[1, 2]], ["x"], None),
        ([50], ["-"], 50),
        (["II"], ["-"], "II"),
        (["+"], ["-"], None),
    ],
)
def test_tables_agree_across_types(first, second, expected):
    assert merged(label_table("first", "a", first), label_table("second", "a", second)) == {"a": expected}


def test_one_row_corrects_a_table(lake, tmp_path, caplog):
    caplog.set_level("INFO")
    add_labels(lake, tmp_path, "patient,er,age\na,+,50\nb,-,60\nc,++,70\n")
    add_labels(lake, tmp_path, "patient,er,age\na,-,\n", file="correction.csv", overrule=True)
    assert lake.sql("SELECT er, age FROM labels ORDER BY patient").fetchall() == [("-", 50), ("-", 60), ("++", 70)]
    assert lake.sql("FROM disputes").fetchall() == []
    caplog.clear()
    store = Store(lake.uri)
    other = StoredTable("c", "labels", "other.csv", pa.table({"patient": ["a", "b"], "ER": ["+", "+"]}))
    assert report_merge(store, other) == {"er": 1}
    assert "er: 1 patient (a has -, not +)" in caplog.text
    assert "er: 1 patient (b has +, -)" in caplog.text


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """p1's C and stage are disputed, and so are p2's stage and sex. p9 has no slides, and p5 only normal tissue."""
    folder = tmp_path_factory.mktemp("clinic")
    lake = slidelake.open(folder / "lake")
    store = Store(lake.uri)
    enter(store, ["p1_a", "p2_a", "p3_a", "p3_b", "p6_a"], site="north")
    enter(store, ["p4_a"], site="south")
    enter(store, ["p5_n"], sample_type="normal")
    enter(store, ["q1_a", "q2_a"], cohort="d")
    rows = ["p1,1,x,1,f", "p1,1,y,2,f", "p2,2,x,2,m", "p2,2,x,3,f", "p3,3,x,2,f", "p4,4,x,1,m", "p5,5,x,2,f"]
    rows += ["p6,,x,2,f", "p9,9,x,1,f", "p9,9,x,2,f"]
    add_labels(lake, folder, "patient,score,C,stage,sex,site\n" + "".join(f"{row},breast\n" for row in rows))
    add_labels(lake, folder, "patient,score,stage,site\nq1,1,1,east\nq1,1,2,east\nq2,2,1,west\n", cohort="d")
    return lake


SCORES = "SELECT cohort, patient, score AS target FROM labels WHERE cohort = 'c'"


@pytest.mark.parametrize(
    ("sql", "disputed"),
    [
        (SCORES, {}),
        (f"{SCORES} AND 'stage' <> 'sex' -- whatever the stage", {}),
        ("SELECT cohort, patient, score AS stage, score AS target FROM labels c WHERE c.cohort = 'c'", {}),
        ("SELECT DISTINCT *, score AS target FROM labels WHERE cohort = 'c'", {}),
        (f"{SCORES} AND c = 'x'", {"C": ["p1"]}),
        (f"{SCORES} AND stage = 2", {"stage": ["p1", "p2"]}),
        (f"{SCORES} AND stage = 3", {"stage": ["p2"]}),
        (f"{SCORES} AND stage = 4", {}),
        (f"{SCORES} AND stage IS NULL", {"stage": ["p1", "p2"]}),
        (f"{SCORES} AND stage = 3 AND sex = 'm'", {"sex": ["p2"]}),
        (f"{SCORES} AND COLUMNS('^sta') = 3", {"stage": ["p2"]}),
        (f"{SCORES} AND patient IN (SELECT patient FROM labels WHERE stage = 1)", {"stage": ["p1"]}),
        (f"{SCORES} AND stage.abs() = 3", {"stage": ["p2"]}),
        ("WITH t AS (FROM labels) SELECT cohort, patient FROM t WHERE t['stage'] = 3", {"stage": ["p2"]}),
        ("WITH t(cohort, patient, a, b, d) AS (FROM labels) FROM t WHERE d = 3", {"stage": ["p2"]}),
        ("FROM (FROM labels) t(cohort, patient, a, b, d) WHERE d = 3", {"stage": ["p2"]}),
        ("SELECT cohort, patient, coalesce(stage, 0) AS target FROM labels", {"stage": ["p1", "p2", "q1"]}),
    ],
)
def test_a_dispute_counts_where_it_bears_on_the_query(clinic, sql, disputed):
    selection = select_patients(Session(Store(clinic.uri)), sql, ["target"])
    selection.left_out.pop("no slides", None)
    assert {why: [name for _, name in patients] for why, patients in selection.left_out.items()} == {
        f"{column} is disputed": patients for column, patients in disputed.items()
    }
    assert not {name for names in disputed.values() for name in names} & set(selection.rows["patient"].to_pylist())


@pytest.mark.parametrize(
    "patients",
    [
        "SELECT cohort, patient, score > 2 AS target FROM labels WHERE cohort = 'c'",
        "SELECT cohort, patient, score > 2 AS target FROM labels, range(2) WHERE cohort = 'c'",
        "SELECT cohort, score > 2 AS target FROM labels WHERE cohort = 'c';",
    ],
)
def test_class_balance_describes_those_whom_a_study_would_train_on(clinic, patients):
    assert clinic.query("class_balance", patients=patients).fetchall() == [("c", False, 2, 0.5), ("c", True, 2, 0.5)]
    everyone = clinic.query("class_balance", patients=patients, slides="true")
    assert everyone.select("patients").fetchall() == [(2,), (3,)]


def test_so_does_label_distribution_and_both_say_who_is_left_out(clinic, caplog):
    caplog.set_level("INFO")
    bins = clinic.query("label_distribution", patients=f"{SCORES} AND coalesce(sex, 'f') <> ''", bins=2)
    assert bins.select("low, high, members").fetchall() == [(1, 2.5, ["p1"]), (2.5, 4, ["p3", "p4"])]
    assert "left out: 1 (no slides), 1 (sex is disputed), 1 (no target), 1 (every slide is excluded" in caplog.text
    with pytest.raises(InputError, match="no target"):
        clinic.query("label_distribution", patients="FROM labels")


def grouped(lake, columns, group_by):
    patients = f"SELECT {columns}, score AS target FROM labels"
    settings = {"name": "s", "patients": patients, "task": {"kind": "regression"}, "grid": {"extractor": "e"}}
    study = load_study(settings | {"group_by": group_by})
    return resolve_population(Session(Store(lake.uri)), study, next(iter(study.populations)))


def test_a_dispute_on_the_tumours_site_does_not_bear_on_groups_by_the_slides_site(lake, tmp_path):
    enter(Store(lake.uri), ["p1_a"], site="north")
    add_labels(lake, tmp_path, "patient,score,site\np1,1,breast\np1,1,axilla\n")
    assert grouped(lake, "*", "site").training.groups == {("c", "p1"): ["north"]}


@pytest.mark.parametrize("name", ["Ärztin", "Straße"])
def test_group_by_takes_a_name_in_any_alphabet(lake, tmp_path, monkeypatch, name):
    monkeypatch.setattr(label_view, "ALWAYS_SHOWN", 0)
    enter(Store(lake.uri), ["p1_a"])
    add_labels(lake, tmp_path, f"patient,score,{name}\np1,1,x\n")
    for columns in ("cohort, patient", "*", f"cohort, patient, {name}"):
        assert grouped(lake, columns, name).training.groups == {("c", "p1"): ["x"]}


@pytest.mark.parametrize(
    ("columns", "sites"),
    [("cohort, patient", {"north", "south"}), ("*", {"north", "south"}), ("cohort, patient, site", {"breast"})],
)
def test_group_by_takes_the_slides_site_unless_the_query_selects_another(clinic, columns, sites):
    population = grouped(clinic, columns, "site")
    assert {site for own in population.training.groups.values() for site in own} == {*sites, "east", "west"}
    assert any("c is grouped by the site of its slides" in note for note in population.notes) == ("north" in sites)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT patient, SEX FROM labels WHERE stage = 1",
        "FROM labels",
        "SELECT l.* FROM labels l, range(1)",
        "SELECT patient, max(COLUMNS('^s')) FROM labels GROUP BY patient",
        "SELECT * LIKE 's%' FROM labels",
        "SELECT l FROM labels l",
        "SELECT l.to_json() FROM labels l",
        "SELECT sex.upper(), l.stage.abs() FROM labels l",
        "FROM query_table(labels)",
        "SELECT count(*) FROM pragma_table_info(labels)",
        "FROM query('FROM lab' || 'els') SEMI JOIN labels USING (patient)",
        "SELECT #6 FROM labels",
        "SELECT f FROM labels t(a, b, c, d, e, f)",
        "SELECT patient FROM labels NATURAL JOIN (SELECT 'm' AS sex)",
        "SELECT patient FROM labels JOIN (SELECT 'm' AS sex) USING (sex)",
        "SELECT sex FROM query_table('labels')",
        "SELECT patient FROM query('SELECT patient FROM labels WHERE ' || 'stage = 1')",
        "PIVOT labels ON cohort USING max(score)",
        "SELECT count(*) FROM labels PIVOT (max(score) FOR patient IN ('p3'))",
        "SELECT column_name FROM (DESCRIBE labels)",
        "SELECT " + " + ".join(["stage"] * 300) + " FROM labels",
    ],
    ids=lambda sql: sql[:50],
)
def test_a_query_sees_all_that_it_asks_of_a_wide_table(clinic, monkeypatch, sql):
    reference = duckdb.connect()
    reference.register("labels", clinic.sql("FROM labels").to_arrow_table())
    monkeypatch.setattr(label_view, "ALWAYS_SHOWN", 0)
    assert sorted(clinic.sql(sql).fetchall(), key=str) == sorted(reference.sql(sql).fetchall(), key=str)


def add_genes(lake, folder, genes):
    values = np.random.default_rng(0).normal(size=(3, genes)).round(4)
    header = ",".join(["patient", *(f"g{number}" for number in range(genes))])
    lines = [",".join([f"p{number}", *map(str, row)]) for number, row in enumerate(values)]
    assert not add_labels(
        lake, folder, "\n".join([header, *lines, lines[0]]), cohort="genes", file="genes.csv"
    ).disputed
    return values


@pytest.mark.parametrize("genes", [400, *(pytest.param(genes, marks=pytest.mark.long) for genes in (4000, 20_000))])
def test_a_query_pays_only_for_the_genes_that_it_names(lake, tmp_path, genes):
    add_labels(lake, tmp_path, "patient,score\np1,7\n")
    enter(store := Store(lake.uri), ["p1_a"])
    values = add_genes(lake, tmp_path, genes)
    session = Session(store)
    assert select_patients(session, f"{SCORES} ORDER BY ALL", ["target"]).rows["target"].to_pylist() == [7]
    last = session.sql(f"SELECT G{genes - 1} FROM labels WHERE cohort = 'genes' ORDER BY patient")
    assert last.fetchall() == [(value,) for value in values[:, -1]]
    assert len(session.labels.shown.columns) == label_view.ALWAYS_SHOWN + 2
    assert session.sql("FROM labels").to_arrow_table().shape == (4, genes + 3)


@pytest.mark.long
def test_the_real_brca_tables_agree_on_stage_and_hrd_counts_those_with_slides(lake, real_data):
    slides = map(str, np.load(real_data / "features" / "tcga_brca_bags.npz")["slide_id"])
    rows = {slide: from_name(slide) for slide in slides}
    change_slides(Store(lake.uri), "brca", lambda stored: stored.update(rows))
    lake.add_labels("brca", real_data / "labels" / "TCGA.HRD_withSampleID.txt")
    hrd = "SELECT cohort, patient, HRD > 42 AS target FROM labels"
    assert lake.query("class_balance", patients=hrd).select("patients").fetchall() == [(947 - 168,), (168,)]
    for file in ("data_clinical_patient.txt", "clinical.tsv", "TCGA-CDR-SupplementalTableS1.xlsx"):
        lake.add_labels("brca", real_data / "labels" / file)
    stages = """SELECT count(*), count(stage), count(DISTINCT stage) - count(DISTINCT upper(stage)) FROM (
        SELECT ajcc_pathologic_tumor_stage AS stage FROM labels SEMI JOIN slides USING (cohort, patient))"""
    assert lake.sql(stages).fetchall() == [(994, 990, 0)]
    assert (
        lake.sql("""FROM disputes WHERE "column" ILIKE '%stage'""").fetchall() == []
    )  # so no table has the other four
