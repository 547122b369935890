"""The package as users get it: built from its source distribution, and installed away from the checkout."""

import csv
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
pytestmark = pytest.mark.ray


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ended = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, CHECKOUT, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """The `bin` of a new environment that holds the wheel.

    In CI, pip also installs the wheel's own dependencies, without constraints.txt, as it would for a user. That takes
    minutes and gigabytes, so elsewhere the environment borrows this one's libraries.
    """
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "--disable-pip-version-check"]
    try:
        if os.environ.get("CI"):
            run(*pip, "install", "--no-compile", wheel, cwd=folder)
        else:
            run(*pip, "install", "--no-deps", "--no-index", wheel, cwd=folder)
            site_packages = next(folder.glob("lib/python*/site-packages"))
            (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # which skips their .pth files
        place = run(folder / "bin" / "python", "-c", "import slidelake; print(slidelake.__file__)", cwd=folder).stdout
        assert Path(place).is_relative_to(folder)
        yield folder / "bin"
    finally:
        shutil.rmtree(folder)


def test_the_wheel_holds_the_queries_and_templates(wheel):
    package = CHECKOUT / "platform" / "slidelake"
    files = [*package.glob("data/sql/queries/*.sql"), *package.glob("reports/templates/*"), package / "py.typed"]
    with zipfile.ZipFile(wheel) as archive:
        for file in files:
            assert archive.read(str(file.relative_to(package.parent))) == file.read_bytes()
    assert len(files) > 10


def test_the_demo_its_next_steps_and_its_exported_model_run_from_the_wheel(installed, tmp_path):
    command, folder = installed / "slidelake", tmp_path / "my demo"
    said = run(command, "demo", folder, cwd=tmp_path).stderr
    with (folder / "predictions" / "predictions.csv").open() as file:
        (in_demo,) = csv.DictReader(file)
    assert float(in_demo["prediction"]) == pytest.approx(40, abs=12)
    assert (in_demo["unfamiliar"], in_demo["trained_on"]) == ("False", "False")

    lines = [line.strip() for line in said.splitlines()]
    assert [Path(line).is_file() for line in lines if line.endswith(".html")] == [True, True]
    steps = [shlex.split(line)[1:] for line in lines if line.startswith("slidelake ") and not line.endswith(" ui")]
    shown = {step[2]: run(command, *step, cwd=tmp_path).stdout for step in steps}
    assert "resnet18 attmil" in shown["query"]
    assert (tmp_path / "hits.png").exists()

    export = ["export-model", "demo", "model", "--configuration", "resnet18 attmil"]
    run(command, "--lake", folder / "lake", *export, cwd=tmp_path)
    (folder / "lake").rename(folder / "gone")
    run(command, "predict", "model", folder / "new.svs", "--out", "out", cwd=tmp_path)
    with (tmp_path / "out" / "predictions.csv").open() as file:
        (exported,) = csv.DictReader(file)
    assert float(exported["prediction"]) == pytest.approx(float(in_demo["prediction"]), abs=0.01)
