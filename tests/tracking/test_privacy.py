"""Nothing that leaves the lake names a patient or a slide, or lets a name be confirmed."""

import base64
import json
import re
import sys
import tarfile

import numpy as np
import pytest
import requests

import slidelake
from slidelake._util.settings import digest
from slidelake.workflows.predict.saved_model import Model
from tests.predict.cohort import write_features
from tests.released.test_format_1 import ARCHIVE
from tests.runtime.processes import Tree, free_port
from tests.runtime.relay import relay

PATIENTS = [f"Quux{number:02}" for number in range(20)]
SECRETS = re.compile(rb"quux|zork", re.IGNORECASE)
"""Patients' names start with the first, and slides and their folders with the second."""
QUERY = "SELECT cohort, patient, diagnosis AS target FROM labels WHERE cohort = "
STUDY = {
    "name": "private",
    "patients": QUERY + "'own' AND patient <> 'Quux00' -- Quux00 withdrew",
    "external": {"outside": QUERY + "'outside' AND patient NOT IN ('Quux19')"},
    "task": {"kind": "classification", "classes": ["benign", "cancer"]},
    "slides": "(preparation = 'diagnostic' OR cohort = 'own') AND slide NOT LIKE '%Zork01%' /* Quux01 is blurred */",
    "patches": "NOT (patient IN (SELECT patient FROM slides WHERE \"Full Name\" = 'Ms Zorkin-2') AND patch = 0)",
    "grid": {"extractor": "e", "model": "linear"},
    "folds": 2,
    "resamples": 100,
}


@pytest.fixture
def lake(lake, tmp_path):
    random = np.random.default_rng(0)
    for cohort, numbers in (("own", range(16)), ("outside", range(16, 20))):
        folder, slides, labels = tmp_path / f"Zork {cohort}", ["file,patient,Full Name"], ["patient,diagnosis"]
        for number in numbers:
            write_features(folder / f"Zork{number:02}.h5", random.normal(number % 2, 1, (8, 6)))
            slides.append(f"Zork{number:02}.h5,{PATIENTS[number]},Ms Zorkin-{number}")
            labels.append(f"{PATIENTS[number]},{'lymphoma' if number == 3 else ['benign', 'cancer'][number % 2]}")
        (folder / "slides.csv").write_text("\n".join(slides))
        (folder / "labels.csv").write_text("\n".join(labels))
        lake.import_features(cohort, folder, extractor="e", manifest=folder / "slides.csv")
        lake.add_labels(cohort, folder / "labels.csv")
    return lake


def secrets_in(content):
    """The names in it, and in the figures that it holds."""
    encoded = re.compile(rb"base64,([\w+/=]+)")
    figures = map(base64.b64decode, encoded.findall(content))
    return SECRETS.findall(b"".join([encoded.sub(b"", content), *figures]))


def confirmed_names(folder, names):
    """As format 1 let anyone who had the model do."""
    card = json.loads((folder / "model.json").read_text())
    return [name for name in names if digest(card["salt"], name.casefold())[:16] in card["trained_on"]]


def test_only_the_lake_s_tables_name_anyone(lake, tmp_path, caplog):
    with tarfile.open(ARCHIVE) as archive:  # MLflow takes seconds to make a database
        archive.extract("./lake/mlflow/mlflow.db", tmp_path, filter="data")
    lake.run(STUDY)
    lake.export_model("private", tmp_path / "model")
    shared = [tmp_path / "model", tmp_path / "lake" / "mlflow", tmp_path / "lake" / "reports"]
    files = [file for folder in shared for file in folder.rglob("*") if file.is_file()]
    assert {"mlflow.db", "run.json", "report.html", "private.html", "model.json"} <= {file.name for file in files}
    assert [file for file in files if secrets_in(file.read_bytes())] == []
    assert confirmed_names(tmp_path / "model", [*PATIENTS, "Zork05"]) == []
    assert "conditions hold 2 names" in caplog.text

    reasons = {"class lymphoma is not among the classes": "Quux03"}
    reasons |= {"every slide is excluded, or fails the `slides` condition": "Quux01"}
    assert dict(lake.query("left_out", study="private").select("reason, patient").fetchall()) == reasons
    (summary,) = (json.loads(file.read_text()) for file in files if file.name == "run.json")
    own, outside = summary["populations"]["private"]["rolls"].values()
    assert own["left_out"] == dict.fromkeys(reasons, 1)
    assert (own["cohorts"], outside["cohorts"], own["target_columns"]) == ({"own": 13}, {"outside": 3}, ["diagnosis"])
    assert "<td>own (13)</td><td>diagnosis</td>" in (tmp_path / "lake" / "reports" / "private.html").read_text()

    by_study, by_folder = (lake.predict(model, cohort="own").to_pydict() for model in ("private", tmp_path / "model"))
    assert (len(by_study["patient"]), by_study["patches"].count(7)) == (15, 1), "the lake keeps the whole conditions"
    assert (len(by_folder["patient"]), by_folder["patches"].count(7)) == (16, 0)


@pytest.mark.ray  # it starts no Ray, but its server is too slow for the quick tests
def test_a_server_receives_no_name(lake, tmp_path, monkeypatch):
    uri, received = f"http://127.0.0.1:{(port := free_port())}", []
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += ["--backend-store-uri=sqlite:///server.db", "--artifacts-destination=./files"]
    offline = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
    offline |= {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}
    with Tree(command, tmp_path / "log", offline, cwd=tmp_path) as server, relay(uri, received.append) as watched:
        server.until(lambda: requests.get(f"{uri}/health", timeout=10).ok)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", watched)
        lake.run(STUDY)
    content = b"".join(received)
    assert all(text in content for text in (b"<h2>Patients</h2>", b'"trained_on"', b'"left_out"', b"log-batch"))
    assert secrets_in(content) == []
    (card,) = (tmp_path / "files").rglob("model.json")
    assert confirmed_names(card.parent, PATIENTS) == []


def test_a_run_of_format_1_gives_a_model_that_knows_its_slides_but_no_names(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    lake = slidelake.open(tmp_path / "lake", ray=False)
    names = [name for (name,) in lake.sql("SELECT DISTINCT patient FROM slides").fetchall()]
    assert confirmed_names(tmp_path / "model", names)
    assert Model.load(tmp_path / "model").was_trained_on({"patient": "CASE-05", "digest": "another file"}, [])

    lake.export_model("share", tmp_path / "model")
    assert confirmed_names(tmp_path / "model", names) == []
    copy = (tmp_path / "slides" / "scan05a.svs").rename(tmp_path / "renamed.svs")
    scores = lake.predict(tmp_path / "model", copy, weights=tmp_path / "tiny.safetensors")
    assert scores["trained_on"].to_pylist() == [True]
