"""Real servers on loopback: S3, MLflow on PostgreSQL, and a Ray cluster."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import requests
from pyarrow import fs

from slidelake.runtime.ray_internals import daemon_environment
from tests.runtime.processes import ROOT, Tree, free_port, program

# `ray start` makes no worker node on loopback, so they are made as Ray's own ray.cluster_utils makes them.
_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

node = Node(RayParams(
    gcs_address=f"127.0.0.1:{sys.argv[1]}", node_ip_address="127.0.0.1", num_cpus=1, num_gpus=1,
    object_store_memory=10**8, dashboard_agent_listen_port=int(sys.argv[2]), min_worker_port=0, max_worker_port=0,
    temp_dir=sys.argv[3],
))
print("Ray runtime started", flush=True)
signal.pause()
"""


class Seaweed:
    """An S3 server with one bucket, `bucket`."""

    def __init__(self, folder):
        key, secret, port = "tester", secrets.token_hex(16), free_port()
        self.environment = {
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._client = {"access_key": key, "secret_key": secret, "endpoint_override": f"http://127.0.0.1:{port}"}
        identity = {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")} | {"s3.port": port}
        self._folder = folder
        self._command = [
            *(program("weed"), "server", "-ip=127.0.0.1", f"-dir={folder}", "-s3", f"-s3.config={folder}/s3.json"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"),
            *("-s3.port.iceberg=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *(f"-{name}={number}" for name, number in ports.items()),
        ]

    def __enter__(self):
        self._tree = Tree(self._command, self._folder / "log", cwd=self._folder)
        self.files = fs.S3FileSystem(**self._client, region="us-east-1", allow_bucket_creation=True)
        try:
            self._tree.until(self._takes_writes)
        except BaseException:
            self._tree.kill()
            raise
        return self

    def __exit__(self, *_):
        self._tree.kill()

    def _takes_writes(self):
        self.files.create_dir("bucket")
        with self.files.open_output_stream("bucket/ready") as stream:
            return stream.write(b"ready")

    def upload(self, folder, name):
        for file in (path for path in folder.rglob("*") if path.is_file()):
            with self.files.open_output_stream(f"bucket/{name}/{file.relative_to(folder)}") as stream:
                stream.write(file.read_bytes())
        return f"s3://bucket/{name}"


@contextmanager
def postgres():
    """Yields a database's URI."""
    port, user = free_port(), "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if user:
            shutil.chown(folder, user)
        setup = [program("initdb"), "--no-sync", "--auth=trust", "--username=mlflow", folder / "data"]
        subprocess.run(setup, user=user, cwd=folder, check=True, capture_output=True)
        command = [program("postgres"), "-D", folder / "data", "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        with Tree(command, folder / "log", user=user, cwd=folder) as tree:
            tree.until(lambda: "ready to accept connections" in tree.log.read_text())
            yield f"postgresql+psycopg2://mlflow@127.0.0.1:{port}/postgres"
            tree.root.send_signal(3)  # SIGQUIT ends it at once, and frees its shared memory
            tree.root.wait()


@contextmanager
def mlflow(folder, database, s3):
    """Yields the URI of the server of deploy/mlflow."""
    uri = f"http://127.0.0.1:{(port := free_port())}"
    environment = s3.environment | {
        "MLFLOW_BACKEND_STORE_URI": database,
        "MLFLOW_ARTIFACTS_DESTINATION": "s3://bucket/mlflow",
        "MLFLOW_PORT": str(port),
        "MLFLOW_WORKERS": "1",
    }
    with Tree([ROOT / "deploy/mlflow/serve.sh"], folder / "log", environment, cwd=folder) as tree:
        tree.until(lambda: requests.get(f"{uri}/health", timeout=10).ok)
        yield uri


@contextmanager
def ray_cluster(environment, *head_options, port=None):
    """The head of deploy/hosts, which does no work. `add_node` starts a node that declares a GPU."""
    with ExitStack() as cleanup:
        home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp")))
        (home / "token").write_text(secrets.token_hex(32))
        port, dashboard = port or free_port(), free_port()
        shared = environment | {
            **daemon_environment(home),
            "RAY_AUTH_TOKEN_PATH": str(home / "token"),
            "RAY_PORT": str(port),
            "RAY_health_check_period_ms": "500",  # a lost node is missed within seconds
        }

        def start(name, *command):
            tree = cleanup.enter_context(Tree(command, home / f"{name}.log", shared, cwd=home))
            try:
                tree.until(lambda: "Ray runtime started" in tree.log.read_text())
            except AssertionError as error:
                error.add_note("".join(log.read_text()[-2000:] for log in home.glob("**/logs/raylet*")))
                raise
            return tree

        ports = {name: free_port() for name in ("dashboard-agent-listen", "metrics-export", "ray-client-server")}
        ports |= {"dashboard": dashboard, "min-worker": 0, "max-worker": 0}
        options = [f"--temp-dir={home}", "--object-store-memory=100000000", "--block", *head_options]
        options += [f"--{name}-port={number}" for name, number in ports.items()]
        head = start("head", ROOT / "deploy/hosts/start.sh", "head", "127.0.0.1", *options)

        def add_node():
            name = f"n{(agent := free_port())}"
            return start(name, sys.executable, "-c", _NODE, port, agent, home / name)

        addresses = {"address": f"127.0.0.1:{port}", "dashboard": f"http://127.0.0.1:{dashboard}"}
        yield SimpleNamespace(**addresses, token=home / "token", head=head, add_node=add_node)
