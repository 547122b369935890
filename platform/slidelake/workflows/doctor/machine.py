"""What a worker finds on its machine, in words."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator

import psutil
import torch

from slidelake._util.devices import installed_gpus
from slidelake.encoders.catalogue import ENCODERS
from slidelake.encoders.inference.job import STARVED_SHARE
from slidelake.encoders.record import Encoder
from slidelake.errors import counted
from slidelake.workflows.doctor.trials import try_embedding, try_training

_USUAL_ENCODERS = {"cpu": "resnet18", "cuda": "uni"}


def examine(device: torch.device, threads: int, encoder: Encoder | None) -> Iterator[tuple[str, str]]:
    """Yield each finding, with its heading, as soon as it is known. A trial that fails raises `SlidelakeError`."""
    gpus = Counter(installed_gpus())
    scratch = tempfile.gettempdir()
    memory = psutil.virtual_memory()
    yield "GPUs", "; ".join(f"{count} × {name}" for name, count in gpus.items()) or "none"
    yield "PyTorch", torch.__version__ + (f", built for CUDA {torch.version.cuda}" if torch.version.cuda else "")
    yield "Worker", f"{_describe(device)}, with {counted(threads, 'core')}"
    yield "Memory", f"{memory.available / 1e9:,.0f} GB free of {memory.total / 1e9:,.0f}"
    yield "Scratch", f"{shutil.disk_usage(scratch).free / 1e9:,.0f} GB free in {scratch}"

    encoder = encoder or ENCODERS[_USUAL_ENCODERS[device.type]]
    cosine, patches_per_s, waited = try_embedding(encoder, device, threads)
    yield "Embedding", f"{encoder.name} agrees with float32 on the CPU (cosine {cosine:.4f})"
    decimals = 0 if patches_per_s >= 10 else 1
    yield "Rate", f"{patches_per_s:,.{decimals}f} patches/s for this worker, on a synthetic 40× JPEG slide"
    if waited > STARVED_SHARE:
        limit = "decoding, so more cores for each worker would help"
    else:
        limit = "the GPU" if device.type == "cuda" else "the encoder on the CPU"
    yield "Limited by", f"{limit}: the encoder waited for pixels {waited:.0%} of the time"

    difference = try_training(device)
    agreement = "" if difference is None else f", and its outputs are within {difference:.0e} of the CPU's"
    yield "Training", f"attMIL learns a planted signal{agreement}"


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return "the CPU"
    free, total = torch.cuda.mem_get_info(device)
    return f"{torch.cuda.get_device_name(device)} ({free / 1e9:.0f} GB free of {total / 1e9:.0f})"
