import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import slidelake

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# Whatever the shell points at, tests use their own lake, Ray and MLflow.
for name in ("SLIDELAKE_LAKE", "RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million objects that last to the end. The garbage collector need not walk them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def threads_as_the_shell_asks():
    """Work without Ray gives PyTorch every core. Beside another test process, its threads would mostly spin."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("OMP_NUM_THREADS") == "1" and "torch" in sys.modules:
            patch.setattr("torch.set_num_threads", lambda count: None)
        yield


@pytest.fixture(scope="session")
def real_data():
    """Public slides, labels and features, which are not ours to ship."""
    folder = Path(os.environ.get("SLIDELAKE_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no real data: set SLIDELAKE_TEST_DATA")
    return folder


@pytest.fixture
def lake(tmp_path):
    """An empty lake whose work runs in this process."""
    return slidelake.open(tmp_path / "lake", ray=False)


@pytest.fixture(scope="module")
def shared_ray():
    """One private Ray for a module's tests. A lake opened with the defaults uses it."""
    from slidelake.runtime.connection import Resources, connect

    with connect(Resources()):
        yield


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process, in `tmp_path`. Returns its status, output and messages."""
    from tests.command_line import run_in_process

    monkeypatch.chdir(tmp_path)
    return lambda *arguments: run_in_process(arguments, capsys)
