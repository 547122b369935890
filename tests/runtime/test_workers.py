import pytest

from slidelake.errors import InputError, SlidelakeError
from slidelake.runtime.connection import Resources, allowed_cpus
from slidelake.runtime.workers import WorkerShape, prepare_worker, reshape, shape_workers

HEAD, GPU_NODE = {}, {"CPU": 32, "GPU": 4}


def shape(monkeypatch, nodes, **resources):
    dead = {"Alive": False, "Resources": {"CPU": 1, "GPU": 8}}
    monkeypatch.setattr("ray.nodes", lambda: [dead, *({"Alive": True, "Resources": node} for node in nodes)])
    return shape_workers(Resources(**resources))


@pytest.mark.parametrize(
    ("nodes", "resources", "expected"),
    [
        ([HEAD, GPU_NODE, GPU_NODE], {}, WorkerShape(8, 8, 1)),
        ([GPU_NODE, {"CPU": 4, "GPU": 1}, {"CPU": 64}], {}, WorkerShape(5, 4, 1)),
        ([{"CPU": 128, "GPU": 1}], {}, WorkerShape(1, 16, 1)),
        ([GPU_NODE], {"gpus": 2, "cpus": 6}, WorkerShape(2, 3, 1)),
        ([GPU_NODE], {"gpus": 9}, WorkerShape(4, 8, 1)),
        ([GPU_NODE], {"gpus": 9, "autoscale": True}, WorkerShape(9, 8, 1)),
        ([HEAD], {"gpus": 9, "autoscale": True}, WorkerShape(9, 0, 1)),
        ([GPU_NODE], {"gpus": 0}, WorkerShape(8, 4, 0)),
        ([{"CPU": 6}], {}, WorkerShape(2, 3, 0)),
        ([{"CPU": 64}], {"cpus": 10}, WorkerShape(3, 3, 0)),
    ],
)
def test_workers_fill_the_cluster_within_the_limits(monkeypatch, nodes, resources, expected):
    assert shape(monkeypatch, nodes, **resources) == expected


@pytest.mark.parametrize(
    ("nodes", "resources", "message"),
    [([{"CPU": 8}], {"gpus": 1}, "has no GPU"), ([HEAD], {}, "no CPUs"), ([HEAD], {"autoscale": True}, "--gpus N")],
)
def test_missing_resources_are_refused_at_the_start(monkeypatch, nodes, resources, message):
    with pytest.raises(InputError, match=message):
        reshape(None, lambda: shape(monkeypatch, nodes, **resources))


@pytest.mark.parametrize("left", [HEAD, {"CPU": 8}])
def test_a_job_that_has_lost_all_its_gpus_waits_for_them(monkeypatch, left):
    assert reshape(WorkerShape(4, 8, 1), lambda: shape(monkeypatch, [left])) == WorkerShape(4, 8, 1)


def test_a_slurm_allocation_limits_the_cores(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert allowed_cpus() == 1


def test_a_worker_that_does_not_see_the_lake_refuses_to_work(tmp_path):
    with pytest.raises(SlidelakeError, match=r"does not see .*unmounted"):
        prepare_worker(Resources(), [str(tmp_path / "unmounted")])


def test_an_unusable_scratch_folder_is_wrong_input(cli, tmp_path):
    (tmp_path / "file").touch()
    ended = cli("--scratch", "file/below", "status")
    assert ended.status == 2
    assert "--scratch file/below cannot be written" in ended.err
