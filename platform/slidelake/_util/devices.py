"""Choosing the device, and what embedding and training share on a GPU."""

import functools
import os
import socket
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from slidelake.errors import SlidelakeError

CPU = torch.device("cpu")
_ANSWER_S = 60
_HIDES_GPUS = ("", "-1", "NoDevFiles")  # the last is Slurm's


def choose_device() -> torch.device:
    """Return the first visible GPU, or the CPU if there is none. A GPU that cannot be used is an error."""
    with warnings.catch_warnings(action="ignore"):  # the reason comes again, as an error
        available = torch.cuda.is_available()
    if not available and not installed_gpus():
        return CPU
    device = torch.device("cuda", 0)
    try:
        torch.ones(1, device=device).add_(1).item()  # a GPU that is too old for this PyTorch fails only here
    except (AssertionError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[0].split(" Please update")[0].rstrip(".")
        raise SlidelakeError(
            f"{socket.gethostname()} has a GPU ({'; '.join(dict.fromkeys(installed_gpus())) or 'of unknown kind'}), "
            f"but PyTorch {torch.__version__} cannot use it: {reason}. Update the NVIDIA driver, or install a PyTorch "
            "that is built for this driver and GPU (pytorch.org/get-started). To work on the CPUs, give --gpus 0."
        ) from None
    return device


def installed_gpus() -> list[str]:
    """Return what the NVIDIA driver says of each GPU, whether or not PyTorch can use it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _HIDES_GPUS:
        return []
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_S, check=False)
    except OSError:
        return []
    except subprocess.TimeoutExpired:
        return ["its driver does not answer"]
    if "version mismatch" in answer.stdout + answer.stderr:
        return ["its driver was updated, and the machine must be restarted"]
    lines = [] if answer.returncode else answer.stdout.splitlines()
    return [", driver ".join(line.rsplit(", ", 1)) for line in lines]


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device without stopping its work. What is queued afterwards sees the whole copy."""
    if device.type != "cuda":
        return tensor
    transfers = side_stream(device, "transfers")
    current = torch.cuda.current_stream(device)
    with torch.cuda.stream(transfers):
        uploaded = tensor.to(device, non_blocking=True)
    current.wait_stream(transfers)
    uploaded.record_stream(current)
    return uploaded


@functools.cache
def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """Return one stream for each purpose, because PyTorch keeps freed memory for the stream that used it."""
    return torch.cuda.Stream(device)


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allow or forbid a GPU's float32 matrix products to round their inputs to 11 bits, which is far faster."""
    products = torch.backends.cuda.matmul
    before = products.fp32_precision
    products.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        products.fp32_precision = before
