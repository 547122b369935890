import os
import tempfile

import pytest
import torch

from slidelake.encoders.inference.engine import Engine
from slidelake.workflows.doctor import trials
from tests.encoders.tiny import tiny_record


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(trials, "_TIMED_S", 0.1)
    # --scratch and --cpus set these for the whole process.
    monkeypatch.setattr(tempfile, "tempdir", tempfile.tempdir)
    monkeypatch.setenv("TMPDIR", os.environ.get("TMPDIR", tempfile.gettempdir()))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def findings(ended):
    return {line[:12].strip(): line[12:] for line in ended.out.splitlines()}


def test_it_says_what_a_worker_has_and_tries_it(cli, tmp_path):
    options = ["--no-ray", "--gpus=0", "--cpus=1", "--scratch", tmp_path / "fast disk"]
    ended = cli(*options, "doctor", "--extractor", tiny_record(tmp_path))
    found = findings(ended)
    assert ended.status == 0
    assert found["Worker"] == "the CPU, with 1 core"
    assert found["Scratch"].endswith("fast disk")
    assert "(cosine 1.0000)" in found["Embedding"]
    assert float(found["Rate"].split()[0].replace(",", "")) > 0
    assert "learns a planted signal" in found["Training"]
    assert not (tmp_path / "lake").exists()


def test_vectors_that_come_back_in_another_order_are_a_problem(cli, tmp_path, monkeypatch):
    class Scrambling(Engine):
        def __init__(self, *arguments, tuning=None, **options):
            super().__init__(*arguments, **options)
            if not tuning:
                self.runners["tiny"].prepare = lambda *given, own=self.runners["tiny"].prepare: own(*given).roll(1, 0)

    monkeypatch.setattr(trials, "Engine", Scrambling)
    ended = cli("--no-ray", "--gpus=0", "doctor", "--extractor", tiny_record(tmp_path))
    assert ended.status == 1
    assert "differ from those in float32" in findings(ended)["Problem"]


@pytest.mark.ray
def test_it_examines_a_worker_of_ray(cli, tmp_path):
    ended = cli("--gpus=0", "doctor", "--extractor", tiny_record(tmp_path))
    assert ended.status == 0
    assert "embedding would use" in findings(ended)["Ray"]
    assert torch.__version__ in findings(ended)["PyTorch"]
    assert "learns a planted signal" in findings(ended)["Training"]
