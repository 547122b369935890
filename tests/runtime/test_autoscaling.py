"""Ray's own autoscaler, with the provider that starts nodes on this machine."""

import pytest
import yaml
from ray.autoscaler._private.fake_multi_node import node_provider

from tests.runtime.cohort import assert_complete, predictions
from tests.runtime.processes import Tree, free_port, titled
from tests.runtime.servers import ray_cluster

pytestmark = [pytest.mark.ray, pytest.mark.long]


def test_rays_own_submit_grows_an_empty_cluster_for_a_study(cohort, undisturbed, tmp_path):
    lake, port, head = cohort.lake(tmp_path / "lake"), free_port(), node_provider.FAKE_HEAD_NODE_ID
    # As `fake_multinode`, it would look for defaults that Ray's wheel does not ship.
    provider = {"type": "external", "module": f"{node_provider.__name__}.FakeMultiNodeProvider"}
    provider |= {"gcs_address": f"127.0.0.1:{port}", "head_node_id": head}
    switched_on = ["launch_multiple", "use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"]
    node_types = [(node_provider.FAKE_HEAD_NODE_TYPE, {}, 0), ("gpu", {"CPU": 1, "GPU": 1}, 2)]
    config = {
        **{f"{step}_commands": [] for step in ("initialization", "setup", "head_setup", "worker_setup")},
        **{f"{role}_start_ray_commands": [] for role in ("head", "worker")},
        **{empty: {} for empty in ("auth", "docker", "file_mounts")},
        "cluster_synced_files": [],
        "cluster_name": "test",
        "max_workers": 2,
        "provider": provider | dict.fromkeys(switched_on, True),
        "head_node_type": node_provider.FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            name: {"resources": resources, "node_config": {}, "max_workers": most}
            for name, resources, most in node_types
        },
    }
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(config))
    switches = dict.fromkeys(["RAY_FAKE_CLUSTER", "RAY_enable_autoscaler_v2", "AUTOSCALER_UPDATE_INTERVAL_S"], "1")
    switches |= dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], head)
    with ray_cluster(switches, f"--autoscaling-config={tmp_path}/cluster.yaml", port=port) as cluster:
        # No --working-dir: these nodes share the head's folder, and each would unpack it anew under the driver.
        submit = ["ray", "job", "submit", "--address", cluster.dashboard, "--"]
        command = ["slidelake", "--lake", lake.uri, "--gpus=2", "--autoscale", "run", cohort.study]
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(cluster.token)}
        with Tree([*submit, *command], tmp_path / "log", token) as job:
            job.until(lambda: len(titled("ray::RayTrainWorker", cluster.head.root)) == 2)
            assert job.root.wait(300) == 0, job.log.read_text()
    assert_complete(lake, undisturbed.vectors)
    assert predictions(lake) == pytest.approx(undisturbed.predictions, abs=1e-3)
