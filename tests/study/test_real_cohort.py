"""TCGA-BRCA's real bags against its real HRD scores, through Ray Train."""

import pytest

import slidelake
from benchmarks.real_data import add_cohort

PATIENTS = (
    "SELECT cohort, patient, HRD AS target FROM labels SEMI JOIN slides USING (cohort, patient) WHERE HRD IS NOT NULL"
)
SHUFFLED = f"""WITH known AS ({PATIENTS})
    SELECT cohort, patient, target FROM (SELECT cohort, patient, row_number() OVER (ORDER BY patient) AS n FROM known)
    JOIN (SELECT target, row_number() OVER (ORDER BY md5(patient)) AS n FROM known) USING (n)"""


@pytest.mark.ray
def test_hrd_is_predicted_and_shuffled_labels_are_not(real_data, tmp_path):
    add_cohort(lake := slidelake.open(tmp_path / "lake"), real_data, "brca", tmp_path)
    task = {"kind": "regression", "thresholds": [">42"]}
    grid = {"extractor": "hipt", "epochs": 8}
    lake.run({"name": "brca", "patients": {"real": PATIENTS, "shuffled": SHUFFLED}, "task": task, "grid": grid})

    counts = "SELECT count(*), sum((target > 42)::INT) FROM predictions WHERE model = 'attmil' GROUP BY population"
    assert lake.sql(counts).fetchall() == [(947, 168)] * 2
    board = lake.query("leaderboard", study="brca").filter("configuration <> 'trivial'")
    rows = board.project("population, value, low, high").fetchall()
    assert len(rows) == 4
    for population, value, low, high in rows:
        assert value >= 0.70 if population == "real" else low < 0.5 < high

    real = """FROM (SELECT *, ntile(3) OVER (PARTITION BY model ORDER BY prediction) AS tertile FROM predictions
        WHERE population = 'real' AND model <> 'trivial')"""
    covered = lake.sql(f"SELECT avg((target BETWEEN low AND high)::INT), min(low) {real} GROUP BY model, tertile")
    assert [0.86 <= share <= 0.94 and lowest >= 0 for share, lowest in covered.fetchall()] == [True] * 6
    found = lake.sql(f"SELECT avg((predicted_class = 'positive')::INT) {real} WHERE target > 42 GROUP BY model")
    assert [recall >= 0.65 for (recall,) in found.fetchall()] == [True] * 2
