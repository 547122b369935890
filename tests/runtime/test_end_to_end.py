"""A head, two nodes with declared GPUs, token authentication, S3, and MLflow on PostgreSQL."""

import shutil

import pytest

import slidelake
from slidelake.errors import SlidelakeError
from tests.runtime.cohort import assert_complete, predictions
from tests.runtime.processes import Tree, free_port, titled
from tests.runtime.relay import relay
from tests.runtime.servers import ray_cluster

pytestmark = [pytest.mark.ray, pytest.mark.cluster]


@pytest.fixture(scope="module")
def running_cluster(seaweed):
    with ray_cluster(seaweed.environment) as cluster:
        cluster.node = cluster.add_node()
        yield cluster


@pytest.fixture
def cluster(running_cluster, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(running_cluster.token))
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # or loopback means the outer address
    return running_cluster


def logged_runs(uri, study):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name(study).experiment_id])
    assert {run.info.status for run in runs} == {"FINISHED"}
    return client, runs


def test_a_submitted_study_embeds_from_s3_and_trains_while_a_node_joins_and_is_killed(
    mlflow_server, cluster, s3, cohort, undisturbed, tmp_path
):
    lake = cohort.register("s3://bucket/submitted", s3.upload(cohort.folder / "slides", "slides"))
    scratch = tmp_path / "scratch"
    options = ["--lake", lake.uri, "--address", cluster.dashboard, "--scratch", scratch]

    def has_a_slide(node):
        return any(any(scratch.glob(f"*.pid{actor.pid}-*")) for actor in titled("ray::Embedder", node.root))

    with Tree(
        ["slidelake", *options, "submit", cohort.study, "--tracking-uri", mlflow_server], tmp_path / "log"
    ) as job:
        (other,) = job.until(lambda: titled("ray::Embedder", cluster.node.root))
        other.suspend()  # or it might finish this small cohort alone
        victim = cluster.add_node()
        job.until(lambda: any(scratch.glob("*.pid*-*")) and has_a_slide(victim), pause=0.01)
        victim.kill()
        other.resume()
        assert job.root.wait(300) == 0, job.log.read_text()
    assert "A worker was lost" in job.log.read_text()
    assert "tiny attmil" in job.log.read_text()
    assert_complete(lake, undisturbed.vectors)
    assert predictions(lake) == pytest.approx(undisturbed.predictions, abs=1e-3)
    assert not any(scratch.glob("*.pid*-*"))
    client, runs = logged_runs(mlflow_server, "tiny")
    (best,) = [run for run in runs if "best_on_validation" in run.data.tags]
    assert "report.html" in {artifact.path for artifact in client.list_artifacts(best.info.run_id)}
    for secret in (s3.environment["AWS_SECRET_ACCESS_KEY"], cluster.token.read_text()):
        assert secret not in job.log.read_text() + repr(runs)


def test_a_job_fails_as_its_command_does(cluster, cli):
    ended = cli("--lake", "no; lake", "--address", cluster.dashboard, "submit", "status")
    assert ended.status == 2
    assert "no; lake. Check --lake" in ended.out


def test_a_detached_job_is_named_for_rays_own_commands(cluster, cli, tmp_path):
    job = cli("--address", cluster.dashboard, "submit", "--detach", "encoders").out.strip()
    with Tree(["ray", "job", "logs", "--follow", "--address", cluster.dashboard, job], tmp_path / "log") as logs:
        assert logs.root.wait(120) == 0
    assert "virchow2" in logs.log.read_text()


def test_the_cluster_wants_its_token(cluster, cli, cohort, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("another cluster's")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    ended = cli("--address", cluster.dashboard, "submit", "status")
    assert (ended.status, "wants its token" in ended.err) == (2, True)


def test_a_driver_outside_fails_at_once_if_the_nodes_cannot_reach_the_slides(cluster, cohort, tmp_path):
    from slidelake.runtime.connection import Resources, connect
    from slidelake.runtime.workers import check_nodes

    with connect(Resources(cluster.address)), pytest.raises(SlidelakeError, match="cannot work: it does not see"):
        check_nodes([str(tmp_path / "unmounted")])


def test_a_study_is_logged_once_after_mlflow_was_away(mlflow_server, cohort, undisturbed, tmp_path, monkeypatch):
    lake = slidelake.open(shutil.copytree(undisturbed.uri, tmp_path / "lake"), ray=False)
    study = shutil.copytree(cohort.folder, tmp_path / "cohort") / "study.yaml"
    study.write_text(study.read_text().replace("name: tiny", "name: away"))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # it would wait for minutes
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(SlidelakeError, match="does not answer"):
        lake.run(study)
    with relay(mlflow_server, lambda request: request.startswith(b"PUT")) as uri:  # until the first artifact
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        with pytest.raises(SlidelakeError, match="lost nothing"):
            lake.run(study)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    lake.run(study)
    runs = logged_runs(mlflow_server, "away")[1]
    names = {run.info.run_id: run.info.run_name for run in runs}
    parents = [names.get(run.data.tags.get("mlflow.parentRunId")) for run in runs]
    assert [(list(names.values()).count(name), parents.count(name)) for name in ("tiny attmil", "tiny linear")] == [
        (1, 2)
    ] * 2
