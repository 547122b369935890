"""MLflow itself, on SQLite, in a lake whose path has spaces."""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import mlflow
import numpy as np
import pytest
import safetensors.torch
import sqlalchemy

import slidelake
from slidelake.errors import InputError, SlidelakeError
from slidelake.tracking import mlflow_logging
from slidelake.tracking.client import connected
from slidelake.tracking.server import Server
from tests.predict.cohort import study, write_features

GRID = {"extractor": ["signal", "noise"], "model": "attmil", "epochs": 3, "batch_size": 4, "learning_rate": 0.01}
STUDY = study("which / one?", external={}, task="regression", grid=GRID)
NAMES = ["noise attmil", "noise linear", "selected", "signal attmil", "signal linear", "trivial"]


@pytest.fixture(scope="module", autouse=True)
def plain_report():
    """Drawing the real one takes longer than all of these tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("slidelake.reports.study_page.study_page", lambda results: f"<p>{results.run.id}</p>")
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory, plain_report):
    folder, random = tmp_path_factory.mktemp("tracking"), np.random.default_rng(0)
    lake = slidelake.open(folder / "my lake 100%", ray=False)
    for name, strength in (("signal", 0.2), ("noise", 0)):
        for number in range(24):
            write_features(folder / name / f"patient{number}.h5", random.normal(strength * number, 1, (8, 6)))
        lake.import_features("own", folder / name, extractor=name)
    (folder / "labels.csv").write_text(
        "patient,share\n" + "".join(f"patient{number},{4 * number}\n" for number in range(24))
    )
    lake.add_labels("own", folder / "labels.csv")
    lake.run(STUDY)
    return folder


@pytest.fixture
def logged(folder):
    return slidelake.open(folder / "my lake 100%", ray=False)


@pytest.fixture
def copy(logged, tmp_path):
    return slidelake.open(shutil.copytree(logged.uri, tmp_path / "a copy"), ray=False)


def client_of(lake):
    return mlflow.MlflowClient(Server.of(lake.uri).uri)


def search(lake, condition="", **options):
    client = client_of(lake)
    return client.search_runs([client.get_experiment_by_name(STUDY["name"]).experiment_id], condition, **options)


def best_run(lake):
    (run,) = search(lake, "tags.best_on_validation = 'true'")
    return run


def test_the_saved_view_ranks_the_configurations_by_the_lake_s_numbers(logged):
    tags = client_of(logged).get_experiment_by_name(STUDY["name"]).tags
    view = json.loads(json.loads(tags["mlflow.sharedViewState.leaderboard"])["state"])
    ranked = search(logged, view["searchFilter"], order_by=[f"{view['orderByKey']} DESC"])
    assert sorted(run.info.run_name for run in ranked) == NAMES
    named = [run.data.params["extractor"] for run in ranked if "extractor" in run.data.params]
    assert named == ["signal", "signal", "noise", "noise"]
    query = "SELECT configuration, value, low, high FROM metrics WHERE metric = 'pearson' AND scope = 'pooled'"
    stored = {name: values for name, *values in logged.sql(query).fetchall()}
    for run in ranked:
        shown = [run.data.metrics[f"pearson{end}"] for end in ("", "_low", "_high")]
        assert shown == pytest.approx(stored[run.info.run_name])


def test_each_fit_is_a_child_with_its_curves_and_checkpoint(logged, tmp_path):
    client, (parent,) = client_of(logged), search(logged, "run_name = 'signal attmil'")
    children = search(logged, f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'", order_by=["params.fold"])
    assert [(run.data.params["fold"], run.info.status) for run in children] == [("0", "FINISHED"), ("1", "FINISHED")]
    logged.export_model(STUDY["name"], tmp_path, configuration="signal attmil")
    members = safetensors.torch.load_file(tmp_path / "weights.safetensors")
    query = (
        """SELECT corr(target, prediction) FROM predictions WHERE configuration = 'signal attmil' AND fold = $fold"""
    )
    for fold, child in enumerate(children):
        for curve in ("training_loss", "validation_loss"):
            assert sorted(metric.step for metric in client.get_metric_history(child.info.run_id, curve)) == [0, 1, 2]
        assert child.data.metrics["fit/pearson"] == pytest.approx(logged.sql(query, fold=fold).fetchall()[0][0])
        path = client.download_artifacts(child.info.run_id, "checkpoint.safetensors", str(tmp_path))
        assert safetensors.torch.load_file(path)["head.weight"].equal(members[f"member.{fold}.head.weight"])


def test_running_again_logs_nothing_even_without_the_receipt(logged, folder):
    before = {run.info.run_id for run in search(logged)}
    logged.run(STUDY)
    shutil.rmtree(folder / "my lake 100%" / "mlflow" / ".logged")
    logged.run(STUDY)
    assert {run.info.run_id for run in search(logged)} == before
    assert len(before) == len(NAMES) + 4 * 2


def test_a_changed_study_keeps_the_old_runs_but_ranks_only_its_own(copy, logged):
    untouched = sorted(Server.of(logged.uri).folder.rglob("*.*"))
    copy.run(STUDY | {"grid": {"extractor": "noise", "model": "linear"}})
    assert sorted(run.info.run_name for run in search(copy, "tags.current = 'true'")) == ["noise linear", "trivial"]
    assert best_run(copy).info.run_name == "noise linear"
    assert len(search(copy, "run_name = 'noise linear'")) == len(search(copy, "run_name = 'signal attmil'")) == 1
    assert sorted(Server.of(logged.uri).folder.rglob("*.*")) == untouched, "a copy wrote into the original"


def test_no_current_run_serves_an_earlier_run_s_files_and_those_stay_as_they_were(copy, tmp_path):
    def report_of(run):
        return Path(client.download_artifacts(run.info.run_id, "report.html", str(tmp_path))).read_text()

    client = client_of(copy)
    narrow = STUDY | {"grid": {"extractor": "noise", "model": "linear"}}
    copy.run(narrow)
    old = best_run(copy)
    old_report = report_of(old)
    results = copy.run(narrow | {"grid": {"extractor": ["noise", "signal"], "model": "linear"}})
    current = {run.info.run_name: run for run in search(copy, "tags.current = 'true'")}
    assert sorted(current) == ["noise linear", "signal linear", "trivial"]
    assert [name for name, run in current.items() if client.list_artifacts(run.info.run_id)] == ["signal linear"]
    assert report_of(current["signal linear"]) == Path(results.report).read_text() != old_report == report_of(old)


def test_a_class_called_low_does_not_overwrite_an_interval(copy):
    query = "SELECT cohort, patient, if(share % 12 = 0, 'high', 'low') AS target FROM labels"
    copy.run(STUDY | {"patients": query, "task": "classification", "grid": {"extractor": "noise", "model": "linear"}})
    rows = copy.sql("SELECT metric, value, low, high FROM metrics WHERE scope = 'pooled' AND model = 'linear'")
    stored = {metric: values for metric, *values in rows.fetchall()}
    logged = best_run(copy).data.metrics
    for metric in ("recall", "recall_low", "recall_high"):
        name = metric if metric == "recall" else f"test/{metric}/value"
        assert [logged[name + end] for end in ("", "_low", "_high")] == pytest.approx(stored[metric])


def test_an_interrupted_logging_is_finished_by_the_next_run(copy, monkeypatch):
    changed = STUDY | {"seeds": [1], "grid": {"extractor": "signal", "model": "linear"}}
    with monkeypatch.context() as patch:
        patch.setattr(
            mlflow_logging.mlflow.MlflowClient, "log_artifacts", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt)
        )
        with pytest.raises(KeyboardInterrupt):
            copy.run(changed)
    copy.run(changed)
    assert {run.info.status for run in search(copy)} == {"FINISHED"}
    assert len(search(copy, "params.seed = '1'")) == 2


@pytest.mark.parametrize("other_seeds", [pytest.param([1], marks=pytest.mark.long), [2]], ids=["the same", "changed"])
def test_a_run_that_logs_while_another_does_deletes_none_of_its_runs(copy, monkeypatch, other_seeds):
    first = STUDY | {"seeds": [1], "grid": {"extractor": "signal", "model": "linear"}}
    log_artifacts = mlflow.MlflowClient.log_artifacts

    def overtaken(*arguments):
        monkeypatch.undo()
        live = {run.info.run_id for run in search(copy, "status = 'RUNNING'")}
        copy.run(first | {"seeds": other_seeds})
        assert {run.info.run_id for run in search(copy, "status = 'RUNNING'")} == live != set()
        log_artifacts(*arguments)

    monkeypatch.setattr(mlflow.MlflowClient, "log_artifacts", overtaken)
    results = copy.run(first)
    assert {run.info.status for run in search(copy)} == {"FINISHED"}
    assert len(search(copy, "params.seed = '1'")) == 2
    current = {run.info.run_name: run.data.metrics["rmse"] for run in search(copy, "tags.current = 'true'")}
    stored = copy.sql("SELECT configuration, value FROM metrics WHERE metric = 'rmse' AND scope = 'pooled'").fetchall()
    assert current == pytest.approx(dict(stored))
    assert len(search(copy, "tags.current = 'true'")) == 2
    [(latest,)] = copy.sql("SELECT run FROM runs WHERE latest").fetchall()
    assert best_run(copy).data.tags["slidelake.files"] == latest
    assert Path(results.report).read_text() == f"<p>{latest}</p>"


@pytest.mark.long
def test_a_tag_that_another_run_sets_at_the_same_moment_is_no_failure(copy):
    def insert_first(connection, cursor, statement, values, *_):
        if statement.startswith("INSERT INTO tags") and values[0] == "current":
            with closing(sqlite3.connect(Path(copy.uri, "mlflow", "mlflow.db"))) as database, database:
                raced.append(database.execute(statement, values).rowcount)

    raced = []
    client_of(copy).delete_tag(best_run(copy).info.run_id, "current")
    shutil.rmtree(Path(copy.uri, "mlflow", ".logged"))
    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", insert_first)
    try:
        copy.run(STUDY)
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", insert_first)
    assert raced == [1]
    assert len(search(copy, "tags.current = 'true'")) == len(NAMES)


@pytest.mark.long
def test_another_machine_s_unfinished_runs_are_left_for_a_day(copy):
    client, experiment = client_of(copy), best_run(copy).info.experiment_id
    tags = {"slidelake.key": "k", "slidelake.run": "r", "slidelake.attempt": "elsewhere"}
    for hours in (23, 25):
        client.create_run(experiment, int(1000 * (time.time() - 3600 * hours)), tags, run_name=f"{hours} hours")
    shutil.rmtree(Path(copy.uri, "mlflow", ".logged"))
    copy.run(STUDY)
    assert [run.info.run_name for run in search(copy, "status = 'RUNNING'")] == ["23 hours"]


@pytest.mark.long
def test_a_sqlite_file_elsewhere_keeps_its_artifacts_beside_it(copy, logged, tmp_path, monkeypatch):
    (tmp_path / "kept 100%").mkdir()
    shutil.copy(Path(logged.uri, "mlflow", "mlflow.db"), tmp_path / "kept 100%")  # quicker than making one
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///../kept 100%25/mlflow.db")
    copy.run(STUDY | {"name": "new", "grid": {"extractor": "signal", "model": "linear"}})
    assert not list((tmp_path / "job").iterdir())
    assert len(list((tmp_path / "kept 100%" / "mlruns").rglob("model.json"))) == 1


def test_the_model_is_registered_and_loaded_by_uri(logged, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files, name = [str(folder / "signal" / f"patient{number}.h5") for number in (2, 20)], STUDY["name"]
    expected, uri = logged.predict(name, *files), f"runs:/{best_run(logged).info.run_id}/model"
    assert logged.predict(uri, *files) == expected
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", Server.of(logged.uri).uri)
        mlflow.register_model(uri, "hrd")
        mlflow.MlflowClient().set_registered_model_alias("hrd", "champion", "1")
        pyfunc = mlflow.pyfunc.load_model("models:/hrd/1")
    assert logged.predict("models:/hrd/1", *files) == logged.predict("models:/hrd@champion", *files) == expected
    assert pyfunc.predict(files).to_dict("list") == expected.to_pydict()
    assert pyfunc.predict(files, {"patient_regex": "patient2"})["slides"].tolist() == [2]
    for absent in ("models:/hrd/2", "models:/hrd", "runs:/0123/model", uri + "s"):
        with pytest.raises(InputError, match="could not be fetched"):
            logged.predict(absent, *files)
    assert not list(tmp_path.iterdir()), "MLflow fell back on a store in the working folder"


def test_a_moved_lake_still_gives_its_models(copy, logged, folder, tmp_path):
    uri, file = f"runs:/{best_run(logged).info.run_id}/model", folder / "signal" / "patient3.h5"
    expected = copy.predict(uri, file)
    moved = slidelake.open(shutil.move(copy.uri, tmp_path / "elsewhere"), ray=False)
    assert moved.predict(uri, file) == expected
    assert best_run(moved).info.artifact_uri.startswith((tmp_path / "elsewhere").as_uri())


def test_a_copy_does_not_use_the_folders_that_mlflow_remembers_of_the_original(copy, logged):
    run = best_run(logged).info.run_id
    with connected(Server.of(logged.uri)) as client:
        assert client.list_artifacts(run)
    with connected(Server.of(copy.uri)) as client:
        client.log_text(run, "", "marker")
    assert [len(list(Path(lake.uri).rglob("marker"))) for lake in (copy, logged)] == [1, 0]


def test_removing_a_study_deletes_its_runs_and_their_files(copy, tmp_path):
    def files():
        return {file.name for file in (tmp_path / "a copy" / "mlflow" / "artifacts").rglob("*") if file.is_file()}

    assert {"run.json", "report.html", "weights.safetensors", "checkpoint.safetensors"} <= files()
    copy.remove(study=STUDY["name"])
    assert (files(), list(search(copy))) == (set(), [])


def test_a_damaged_database_is_named_with_the_remedy(copy, tmp_path):
    with closing(sqlite3.connect(tmp_path / "a copy" / "mlflow" / "mlflow.db")) as database:
        database.execute("DROP TABLE experiments")
    with pytest.raises(SlidelakeError, match=r"mlflow\.db cannot be used.*delete"):
        copy.run(STUDY)
