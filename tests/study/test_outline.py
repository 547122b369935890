import pytest

from slidelake.reports.outline import outlines


@pytest.mark.parametrize(
    ("sql", "target_columns", "other_columns"),
    [
        (
            "SELECT cohort, patient, l.HRD > 42 AS Target FROM labels l WHERE stage = 'IV' AND hrd > 0",
            ["HRD"],
            ["stage"],
        ),
        ("SELECT cohort, patient, time, os = 'dead' AS event, site FROM labels", ["time", "os"], ["site"]),
        ("WITH own AS (SELECT *, ER AS target FROM labels) FROM own", ["ER"], []),
        ("""SELECT cohort, patient, "P1" + ER AS target FROM labels WHERE patient <> 'P2'""", ["ER"], []),
        ("PIVOT long ON name USING first(value)", [], []),
    ],
)
def test_a_query_is_outlined_by_its_cohorts_and_columns(sql, target_columns, other_columns):
    patients = [["a", "p1"], ["a", "p2"], ["b", "p3"], ["c", "p4"]]
    described = {"patients": patients, "rolls": {"test": {"patients": 3}, "away": {"patients": 1}}}
    study = {"patients": {"home": sql}, "external": {"away": "SELECT cohort, patient, PR AS target FROM labels"}}
    assert outlines({"study": study, "patients": patients, "populations": {"home": described}}, "home") == {
        "test": ({"a": 2, "b": 1}, target_columns, other_columns),
        "away": ({"c": 1}, ["PR"], []),
    }


def test_a_query_that_is_too_deep_to_outline_does_not_stop_the_report():
    sql = f"SELECT {' + '.join(f'gene{number}' for number in range(900))} AS target FROM labels"
    described = {"patients": [["a", "p1"]], "rolls": {"test": {"patients": 1}}}
    record = {"study": {"patients": sql, "external": {}}, "patients": [], "populations": {"s": described}}
    assert outlines(record, "s")["test"].cohorts == {"a": 1}
