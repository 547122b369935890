"""The command line as a process of its own, with its private Ray: where it connects, and how it ends."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import slidelake
from slidelake.runtime.connection import allowed_cpus
from tests.runtime.cohort import SLIDES, assert_complete, assert_whole, predictions, vectors
from tests.runtime.kills import kill_and_resume
from tests.runtime.processes import ROOT, Tree, lacking, program, titled, wait_for

pytestmark = pytest.mark.ray


def test_a_default_run_keeps_to_loopback_and_data_parallel_changes_no_result(cohort, undisturbed, tmp_path):
    if allowed_cpus() < 2:
        lacking("two workers need two cores")
    lake, trace = cohort.lake(tmp_path / "lake"), tmp_path / "trace"
    # strace slows a thread down until its first traced call, and every thread begins with set_robust_list.
    calls = "trace=listen,connect,sendto,sendmmsg,set_robust_list"
    strace = [program("strace"), "-f", "--seccomp-bpf", "-qq", "-yy", "-e", calls]
    command = [
        *strace,
        "-o",
        trace,
        "slidelake",
        "--lake",
        lake.uri,
        "--gpus=0",
        "run",
        cohort.study,
        "--data-parallel",
    ]
    with Tree(command, tmp_path / "log") as run:
        assert run.root.wait() == 0, run.log.read_text()
    text = trace.read_text()
    listeners = set(re.findall(r"listen\(\d+<TCP(?:v6)?:\[(?:\[?(.*?)\]?:)?\d+\]>", text))
    peers = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"(.+?)"', text))
    assert listeners
    assert peers
    assert [address for address in listeners | peers if not is_loopback(address)] == []
    assert_complete(lake, undisturbed.vectors)
    assert predictions(lake) == pytest.approx(undisturbed.predictions, abs=1e-3)


def is_loopback(address):
    return bool(address) and ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


@pytest.mark.parametrize(
    ("ending", "during"),
    [(signal.SIGINT, "ray::RayTrainWorker"), (signal.SIGTERM, "ray::Embedder"), (signal.SIGKILL, "ray::Embedder")],
    ids=["ctrl-c", "sigterm", "kill-9"],
)
def test_a_signal_leaves_no_process_and_a_rerun_completes_the_work(cohort, undisturbed, tmp_path, ending, during):
    lake = cohort.lake(tmp_path / "lake", ray=False)
    if during == "ray::RayTrainWorker":
        lake.embed("c", cohort.encoder)
    as_in_a_terminal = ["env", "--default-signal=INT"]  # tests that run in the background inherit an ignored Ctrl-C
    with Tree([*as_in_a_terminal, "slidelake", "--lake", lake.uri, "run", cohort.study], tmp_path / "log") as run:
        run.until(lambda: titled(during, run.root))
        # After kill -9, Ray's two agents spend a minute trying to report it.
        agents = titled(("ray::DashboardAgent", "ray::RuntimeEnvAgent"), run.root) if ending == signal.SIGKILL else []
        run.members()
        (raylet,) = [child for child in run.root.children() if child.name() == "raylet"]
        ray_folder = Path(re.search(r"--temp_dir=(\S+)", " ".join(raylet.cmdline()))[1])
        (os.killpg if ending == signal.SIGINT else os.kill)(run.root.pid, ending)  # a terminal signals the whole group
        status = run.root.wait(60)
        wait_for(lambda: set(run.members()) <= set(agents), 20)
    if ending == signal.SIGKILL:
        shutil.rmtree(ray_folder)
    else:
        assert (status, run.log.read_text().splitlines()[-1][:8]) == (1, "Stopped."), run.log.read_text()
        assert "Traceback" not in run.log.read_text()
        assert not ray_folder.exists()
    cohort.train(lake)
    assert_complete(lake, undisturbed.vectors)
    assert predictions(lake) == pytest.approx(undisturbed.predictions, abs=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_kill_9_around_a_commit_leaves_whole_slides(cohort, undisturbed, tmp_path, seed):
    assert kill_and_resume(cohort, tmp_path / "lake", undisturbed.vectors, seed) <= len(undisturbed.vectors)


def test_a_full_disk_stops_the_job_and_spoils_nothing(cohort, undisturbed, tmp_path):
    own_mounts = [program("unshare"), "--map-root-user", "--mount"]
    if subprocess.run([*own_mounts, "true"], check=False, capture_output=True).returncode:
        lacking("a small disk of the test's own needs user namespaces")
    cohort.lake(tmp_path / "lake")
    (tmp_path / "disk").mkdir()
    script = """mount -t tmpfs -o size=8m none disk && mv lake disk || exit 9
        mount -o remount,size=$(($(du -sk disk | cut -f1) + 150))k disk
        slidelake --lake disk/lake --no-ray embed c --extractor "$0"
        status=$?; cp -r disk/lake .; exit $status"""
    with Tree([*own_mounts, "sh", "-c", script, cohort.encoder], tmp_path / "log", cwd=tmp_path) as run:
        assert run.root.wait() == 1, run.log.read_text()
    assert "No space left" in run.log.read_text()
    assert "Traceback" not in run.log.read_text()
    lake = slidelake.open(tmp_path / "lake", ray=False)
    assert_whole(vectors(lake), undisturbed.vectors)
    assert lake.embed("c", cohort.encoder).slides > 0
    assert_complete(lake, undisturbed.vectors)


def test_the_slurm_script_gives_each_task_of_an_array_its_shard(cohort, tmp_path):
    lake = cohort.lake(tmp_path / "lake")
    slurm = {"SLURM_ARRAY_TASK_ID": "1", "SLURM_ARRAY_TASK_COUNT": "4", "SLURM_CPUS_PER_TASK": "1"}
    command = [ROOT / "deploy/slurm/slidelake.sbatch", "--lake", lake.uri, "--no-ray", "embed", "c"]
    with Tree([*command, "--extractor", cohort.encoder], tmp_path / "log", slurm) as task:
        assert task.root.wait() == 0, task.log.read_text()
    assert len(vectors(lake)) == len(SLIDES) / 4
