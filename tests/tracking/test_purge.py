from pathlib import Path

from tests.study.cohorts import add_cohort


def holders(lake, text):
    return [path for path in Path(lake.uri).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_purged_patient_is_gone_from_mlflow_and_the_report_too(lake, tmp_path):
    add_cohort(lake, tmp_path, "home", count=12, prefix="patient")
    study = {"name": "s", "patients": "SELECT cohort, patient, HRD AS target FROM labels", "task": "regression"}
    lake.run(study | {"grid": {"extractor": "a", "model": "linear"}, "folds": 2, "resamples": 100})
    assert holders(lake, "patient-07")
    assert list(Path(lake.uri, "mlflow").rglob("*.safetensors"))

    lake.remove("home", patients=["patient-07"], purge=True)
    assert holders(lake, "patient-07") == []
    assert not list(Path(lake.uri).rglob("*.safetensors"))
    assert not list(Path(lake.uri).rglob("*.html"))
    assert lake.check() == []
