"""What runtime/ray_internals.py takes for granted of Ray. No test here starts a daemon or opens a connection."""

import asyncio
import inspect
import logging
import os
import re
import socket
import subprocess
from pathlib import Path
from unittest import mock

import psutil
import pytest
import ray
from ray._common.usage import usage_lib
from ray._private import services, worker

import slidelake
from slidelake.runtime import ray_internals
from slidelake.runtime.connection import private_ray
from tests.runtime.processes import ROOT


class Launched(BaseException):
    """Raised in place of starting a daemon. Ray would catch an Exception."""

    def __init__(self, command, env, **_):
        self.command = command
        self.environment = env
        self.drivers_environment = dict(os.environ)
        self.home_files = {file.name for file in Path(env["HOME"]).iterdir()}


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    """The user's home, on a machine where no daemon can start and nothing can connect."""

    def launch(command, **options):
        raise Launched(command, **options)

    def refuse(*arguments):
        pytest.fail(f"Ray reached for the network: {arguments}")

    monkeypatch.setattr(services, "ConsolePopen", launch)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path.home().mkdir()
    return Path.home()


def test_no_other_module_uses_rays_private_names_or_patches():
    private = re.compile(r"\bray(\.\w+)*\._[a-z]|from ray\S* import .*\b_[a-z]|ray\.train\.v2|\bunittest\b")
    sources = Path(slidelake.__file__).parent.rglob("*.py")
    assert [file.name for file in sources if private.search(file.read_text())] == ["ray_internals.py"]


def test_a_private_ray_starts_on_loopback_in_its_own_home_and_leaves_the_users_alone(home, monkeypatch):
    monkeypatch.setattr("ray._private.node.Node.start_reaper_process", lambda _: None)  # only macOS has one
    before = dict(os.environ)
    with pytest.raises(Launched) as raised, private_ray(num_cpus=1):
        pass
    daemon = raised.value
    assert "--node-ip-address=127.0.0.1" in daemon.command
    assert {"ray_bootstrap_config.yaml", "session_latest"} <= daemon.home_files
    assert daemon.environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert daemon.environment[worker.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] == "0"
    assert daemon.environment["RAY_AUTH_TOKEN"] == daemon.drivers_environment["RAY_AUTH_TOKEN"]
    assert daemon.drivers_environment["HOME"] == str(home) != daemon.environment["HOME"]
    assert not any(home.iterdir())
    assert os.environ == before


def test_ray_starts_every_daemon_through_the_function_that_we_patch():
    from ray._private import node

    launches = re.compile(r"(?<!class )\b\w*Popen\(")
    assert launches.findall(inspect.getsource(services) + inspect.getsource(node)) == ["ConsolePopen("]
    assert launches.search(inspect.getsource(services.start_ray_process))


def test_the_dashboard_asks_no_metadata_address_in_the_home_that_it_is_given(tmp_path, monkeypatch):
    from ray.dashboard.modules.usage_stats.usage_stats_head import UsageStatsHead

    def asks_in(environment):
        with (
            mock.patch.dict(os.environ, environment),
            mock.patch.object(usage_lib, "get_cloud_from_metadata_requests") as ask,
        ):
            asyncio.run(UsageStatsHead.run(mock.AsyncMock(usage_stats_enabled=False)))
        return ask.called

    with pytest.raises(Launched) as raised, ray_internals.confine_to_loopback(tmp_path):
        services.start_api_server(False, True, "127.0.0.1", "", "", "127.0.0.1", *[str(tmp_path)] * 3)
    assert "--modules-to-load=UsageStatsHead" in raised.value.command
    assert not asks_in(raised.value.environment)
    assert asks_in({}), "Ray no longer asks, so its daemons may need no home of their own"


def test_a_head_of_deploy_has_no_address_to_report_to(tmp_path):
    from ray.dashboard.modules.usage_stats.usage_stats_head import UsageStatsHead

    (tmp_path / "ray").write_text("#!/bin/sh\nenv")
    (tmp_path / "ray").chmod(0o755)
    shell = {"PATH": f"{tmp_path}:{os.defpath}", "RAY_AUTH_TOKEN_PATH": "token"}
    printed = subprocess.check_output([ROOT / "deploy/hosts/start.sh", "head", "127.0.0.1"], env=shell, text=True)
    head = mock.Mock(usage_stats_enabled=False)
    with (
        mock.patch.dict(os.environ, [line.split("=", 1) for line in printed.splitlines()]),
        mock.patch.object(usage_lib, "is_ray_init_cluster", return_value=False),
    ):
        UsageStatsHead._report_disabled_usage_sync(head)
    head.client.report_usage_data.assert_called_once_with("", mock.ANY)
    assert 'RAY_USAGE_STATS_REPORT_URL=""' in (ROOT / "deploy/Dockerfile").read_text()


def test_a_worker_finds_the_users_home_again(home, tmp_path):
    with mock.patch.dict(os.environ, ray_internals.daemon_environment(tmp_path)):
        ray_internals.restore_home()
        assert Path.home() == home


def test_the_raylet_can_be_told_by_its_folder():
    assert '"--temp_dir={temp_dir}"' in inspect.getsource(services.start_raylet)
    assert Path(services.RAYLET_EXECUTABLE).name == "raylet"


def test_rays_account_of_a_lost_worker_is_silenced(capsys, monkeypatch):
    monkeypatch.setattr(worker, "tqdm_ray", mock.Mock())  # it would look up the machine's address
    account = {"pid": "raylet", "is_err": False}
    with ray_internals.silence_lost_workers():
        worker.print_to_stdstream(account | {"lines": ["A worker died"]}, ignore_prefix=False)
    assert not capsys.readouterr().out
    worker.print_to_stdstream(account | {"lines": ["Another worker died"]}, ignore_prefix=False)
    assert "Another worker died" in capsys.readouterr().out


def test_a_forgotten_token_is_read_again(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    for token in ("first", "second"):
        monkeypatch.setenv("RAY_AUTH_TOKEN", token)
        ray_internals.forget_token()
        assert ray._raylet.AuthenticationTokenLoader.instance().get_raw_token() == token
    ray_internals.forget_token()


def test_the_job_client_is_quiet_and_goes_to_the_address_given(monkeypatch):
    monkeypatch.setattr("ray.job_submission.JobSubmissionClient._check_connection_and_version", lambda *_, **__: None)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:1")
    assert ray_internals.job_client("http://127.0.0.1:2").get_address() == "http://127.0.0.1:2"
    from ray._private.runtime_env import packaging
    from ray.dashboard.modules import dashboard_sdk
    from ray.dashboard.modules.job import sdk

    assert {logger.level for logger in (packaging.default_logger, dashboard_sdk.logger, sdk.logger)} == {
        logging.WARNING
    }


def test_the_memory_limit_is_in_bytes():
    assert 1e8 < ray_internals.memory_limit() <= psutil.virtual_memory().total


def test_free_resources_are_given_by_node(monkeypatch):
    from ray.core.generated.gcs_pb2 import AvailableResources

    nodes = [AvailableResources(node_id=bytes([cpus]), resources_available={"CPU": cpus}) for cpus in (1, 2)]
    accessor = mock.Mock(**{"get_all_available_resources.return_value": [node.SerializeToString() for node in nodes]})
    monkeypatch.setattr("ray._private.state.state._connect_and_get_accessor", lambda: accessor)
    assert ray_internals.free_resources() == [{"CPU": 1}, {"CPU": 2}]


def test_the_lean_trainer_overrides_what_train_has(tmp_path):
    from ray.train import RunConfig
    from ray.train.v2._internal.execution.context import TrainContext

    lean = ray_internals.lean_trainer()
    trainer = lean(lambda: None, run_config=RunConfig(storage_path=str(tmp_path)))
    usual = {type(callback).__name__ for callback in lean.__base__._create_default_callbacks(trainer)}
    stand_in, *kept = trainer._create_default_callbacks()
    assert usual - {type(callback).__name__ for callback in kept} == set(ray_internals._UNUSED_CALLBACKS)
    assert hasattr(type(stand_in).__base__, "before_init_train_context")
    assert stand_in.before_init_train_context([]).keys() <= inspect.signature(TrainContext).parameters.keys()
    source = inspect.getsource(lean.__base__)
    assert "self._create_default_callbacks()" in source
    assert (
        source.count("signal.signal(")
        == inspect.getsource(lean.__base__._register_sigint_handler).count("signal.signal(")
        == 1
    )


def test_train_knows_our_switches_and_tells_a_lack_of_room_from_a_failure():
    from ray.train import ControllerError
    from ray.train.v2._internal import constants, exceptions

    from slidelake.runtime.train_launch import _SWITCHES

    assert _SWITCHES.keys() <= constants.ENV_VARS_TO_PROPAGATE
    assert ray_internals.found_no_room(ControllerError(exceptions.WorkerGroupStartupTimeoutError(2)))
    assert not ray_internals.found_no_room(ControllerError(exceptions.WorkerGroupStartupFailedError("died")))
