from pathlib import Path

import pytest
import yaml

from slidelake.cli.submit import _with_study
from slidelake.errors import InputError
from slidelake.runtime.jobs_api import Jobs
from slidelake.tracking.server import Server
from tests.runtime.processes import free_port


@pytest.fixture
def study(tmp_path):
    for name in ("studies", "encoders"):
        (tmp_path / name).mkdir()
    (tmp_path / "encoders/own.yaml").write_text("{name: own, architecture: resnet18, weights: own.pt}")
    (tmp_path / "encoders/own.pt").touch()
    (tmp_path / "studies/patients.csv").touch()
    extractors = {"a": {"encoder": "../encoders/own.yaml"}, "b": {"encoder": "uni", "weights": "/cluster/uni.bin"}}
    content = {"name": "s", "patients": "SELECT 1", "task": "regression", "grid": {"extractor": ["a", "b"]}}
    (path := tmp_path / "studies/my study.yaml").write_text(yaml.safe_dump(content | {"extractors": extractors}))
    return path


def test_a_study_travels_with_the_files_that_it_names_and_no_others(study):
    command, files = _with_study([str(study), "--skip-failed"])
    assert command == ["run", "./studies/my study.yaml", "--skip-failed"]
    assert set(files) == set(map(Path, ["studies/my study.yaml", "encoders/own.yaml", "encoders/own.pt"]))


def test_a_file_that_is_missing_is_named_before_submitting(study, tmp_path):
    (tmp_path / "encoders/own.pt").unlink()
    with pytest.raises(InputError, match=r"own\.pt, which is not there"):
        _with_study(["run", str(study)])


@pytest.mark.parametrize(
    ("uri", "remedy"),
    [
        ("sqlite:///mlflow.db", "sqlite:////data/mlflow.db"),
        ("sqlite+pysqlite:///../runs/mlflow.db?timeout=9", "sqlite:////data/mlflow.db"),
        ("postgresql+psycopg2://me@127.0.0.1/mlflow", "mlflow server"),
    ],
)
def test_tracking_that_would_write_in_the_job_s_own_folder_is_refused(cli, study, monkeypatch, uri, remedy):
    address, submitted = f"http://127.0.0.1:{free_port()}", []
    monkeypatch.setattr(Jobs, "__init__", lambda *_: None)
    monkeypatch.setattr(Jobs, "submit", lambda _, arguments, files, environment: submitted.append(environment) or "id")
    ended = cli("--address", address, "submit", "--detach", "--tracking-uri", uri, study)
    assert (ended.status, submitted) == (2, [])
    assert remedy in ended.err

    assert cli("--address", address, "submit", "--detach", study).status == 0
    for name, value in (submitted[0] | {"MLFLOW_TRACKING_URI": uri}).items():  # as the job finds them on such a head
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="the job's folder, which Ray deletes"):
        Server.of("lake")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("submit status", 2, "--address http://HOST:8265"),
        ("--address http://127.0.0.1:{port} submit status", 1, "Check --address"),
        ("submit --tracking-uri http://me:secret@127.0.0.1:{port} status", 2, "holds a password"),
    ],
)
def test_a_wrong_address_fails_at_once(cli, monkeypatch, arguments, status, message):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")
    ended = cli(*arguments.format(port=free_port()).split())
    assert ended.status == status
    assert message in ended.err
    assert "secret" not in ended.err
