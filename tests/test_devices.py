"""A GPU that cannot be used is an error. A script stands in for the driver's nvidia-smi; PyTorch's refusal is real."""

import os

import pytest
import torch

from slidelake._util.devices import CPU, choose_device, installed_gpus
from slidelake.errors import SlidelakeError
from tests.encoders.tiny import tiny_record
from tests.slides.pictures import small_slide

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")


@pytest.fixture
def driver(tmp_path, monkeypatch):
    def answer(text, status=0):
        script = tmp_path / "nvidia-smi"
        script.write_text(f"#!/bin/sh\necho '{text}'\nexit {status}\n")
        script.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return answer


@pytest.mark.parametrize(
    ("text", "status", "told"),
    [
        ("Tesla V100, 470.82\nTesla V100, 470.82", 0, r"\(Tesla V100, driver 470.82\)"),
        ("Failed to initialize NVML: Driver/library version mismatch", 18, "must be restarted"),
    ],
)
def test_an_unusable_gpu_is_refused_with_pytorchs_reason_and_the_remedy(driver, text, status, told):
    driver(text, status)
    with pytest.raises(SlidelakeError, match=rf"{told}.*cannot use it: .*(driver|CUDA).*Update.*--gpus 0"):
        choose_device()


def test_without_a_gpu_the_cpu_works(driver, monkeypatch):
    driver("No devices were found", 6)
    assert choose_device() == CPU
    driver("Tesla V100, 470.82")
    assert installed_gpus()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device() == CPU


@pytest.mark.parametrize("options", [[], ["--no-ray"], ["--gpus=8"]])
def test_embed_stops_at_an_unusable_gpu(cli, driver, tmp_path, options):
    driver("Tesla V100, 470.82")
    cli("add-slides", "c", small_slide(tmp_path / "a.svs"))
    ended = cli(*options, "embed", "c", "--extractor", tiny_record(tmp_path))
    assert (ended.status, "cannot use it" in ended.err) == (1, True)


def test_the_cpus_work_when_asked_to_and_no_absent_gpu_is_promised(cli, driver, tmp_path):
    driver("No devices were found", 6)
    cli("add-slides", "c", small_slide(tmp_path / "a.svs"))
    embed = ["embed", "c", "--extractor", tiny_record(tmp_path)]
    assert "this machine offers 0" in cli("--no-ray", "--gpus=1", *embed).err
    driver("Tesla V100, 470.82")
    ended = cli("--no-ray", "--gpus=0", *embed)
    assert ended.status == 0
    assert "waited for pixels" in ended.err
