"""Running one extractor's network on one device, as fast as that device allows."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from timm.models import is_model_in_modules
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException  # private, but no public error means a failure to compile
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as images

from slidelake._util.console import log
from slidelake._util.onednn import use_onednn
from slidelake.encoders.extractor import Extractor
from slidelake.encoders.fp8 import convert_to_fp8, supports_fp8
from slidelake.encoders.inference.stain import Colours, normalise
from slidelake.encoders.networks import build_network
from slidelake.encoders.shortcuts import align_widths, take_shortcuts
from slidelake.errors import InputError, SlidelakeError

_CPU_BATCH = 8  # larger batches fall out of the cache
_LARGEST_GPU_BATCH = 256
_GPU_BYTES_PER_PIXEL = 600  # a generous bound on the largest encoders' activations


@dataclass(frozen=True)
class Tuning:
    """The choices that make a network fast on a device, and leave its vectors interchangeable."""

    dtype: torch.dtype = torch.float32
    batch_size: int = _CPU_BATCH
    compiled: bool = False


def tune(extractor: Extractor, device: torch.device) -> Tuning:
    """Choose the precision, the batch size and whether to compile."""
    fp8 = extractor.precision == "fp8"
    if fp8 and not supports_fp8(device):
        raise InputError("fp8 needs a GPU of compute capability 8.9 or higher. Use the default precision.")
    resnet = is_model_in_modules(extractor.encoder.architecture, ["resnet"])
    if device.type != "cuda":
        # bfloat16 doubles a ResNet's speed. A transformer gains less, and would spend most of its fidelity margin.
        return Tuning(torch.bfloat16 if resnet and torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32)
    fitting = torch.cuda.mem_get_info(device)[0] / (_GPU_BYTES_PER_PIXEL * extractor.encoder.input_px**2)
    batch_size = min(_LARGEST_GPU_BATCH, 2 ** int(math.log2(max(1, fitting))))
    # float16 keeps three more bits than bfloat16, and an overflow is caught; fp8's kernels want bfloat16.
    # A ResNet is light beside the decoding, and has no like blocks that would make compiling it short.
    return Tuning(torch.bfloat16 if fp8 else torch.float16, batch_size, compiled=not resnet)


class Runner:
    """One extractor's network on a device. It recovers from overflow, lack of memory and a failure to compile."""

    def __init__(
        self,
        extractor: Extractor,
        weights: Mapping[str, np.ndarray],
        device: torch.device,
        tuning: Tuning | None = None,
    ) -> None:
        self.extractor = extractor
        self._weights = weights
        self._device = device
        tuning = tuning or tune(extractor, device)
        self.batch_size = tuning.batch_size
        self._mean, self._std = (
            255 * torch.tensor(values, device=device).view(3, 1, 1)
            for values in (extractor.encoder.mean, extractor.encoder.std)
        )
        self._compiled = tuning.compiled
        self._load(tuning.dtype)

    def prepare(self, patches: Tensor, colours: Colours | None) -> Tensor:
        """Normalise, resize and crop uint8 patches, (n, 3, side, side), to the network's input size."""
        encoder = self.extractor.encoder
        mode = InterpolationMode(encoder.interpolation)
        if colours:
            patches = normalise(images.resize(patches, [self.extractor.recipe.patch_px] * 2, mode), colours)
        patches = images.resize(patches, [round(encoder.input_px / encoder.crop)] * 2, mode)
        return images.center_crop(patches, [encoder.input_px] * 2)

    def start(self, batch: Tensor) -> Callable[[], np.ndarray]:
        """Queue a prepared batch on the device. Call the result to wait for its float16 vectors."""
        dtype = self._dtype
        vectors = self._infer(batch).half().to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if batch.is_cuda else None

        def finish() -> np.ndarray:
            if copied:
                copied.synchronize()
            result = vectors.numpy().copy()  # frees the pinned buffer
            if dtype == torch.float16 and not np.isfinite(result).all():
                self._widen()
                return self.start(batch)()
            return result

        return finish

    def _widen(self) -> None:
        """Leave float16 for good: an encoder that overflows on one batch will on others."""
        if self._dtype == torch.float16:
            native = self._device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            wider = "bfloat16" if native else "float32"
            log.warning("%s overflows in float16, so it goes on in %s.", self.extractor.name, wider)
            _uncompile(self._network)  # a compiled module refers to itself, and would stay on the device
            self._load(getattr(torch, wider))

    def _load(self, dtype: torch.dtype) -> None:
        with warnings.catch_warnings(action="ignore"):  # shared arrays are read-only, and we only read them
            state = {name: torch.from_numpy(array) for name, array in self._weights.items()}
        network: Any = build_network(self.extractor.encoder, state)
        take_shortcuts(network)
        self._network = network  # lets go of an earlier one before this takes the device's memory
        network.to(self._device, dtype, memory_format=torch.channels_last)
        self._dtype = dtype
        if self._device.type == "cuda":
            align_widths(network)
        if self.extractor.precision == "fp8":
            convert_to_fp8(network)
        elif self._device.type == "cpu" and dtype == torch.float32 and not self._compiled:
            use_onednn(network)
        if self._compiled:
            _compile(network)

    @torch.inference_mode()
    def _infer(self, batch: Tensor) -> Tensor:
        while True:
            try:
                return torch.cat([self._forward(part) for part in batch.split(self.batch_size)])
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise SlidelakeError(
                        f"The GPU has too little memory for {self.extractor.name}, even for one patch. "
                        "Free it, or embed with fewer extractors at once."
                    ) from None
                self.batch_size //= 2
            except TorchDynamoException as error:
                if not self._compiled:
                    raise
                log.warning("Running uncompiled, which is slower: %s", str(error).strip().splitlines()[0])
                self._compiled = False
                _uncompile(self._network)

    def _forward(self, part: Tensor) -> Tensor:
        count = len(part)
        if self._compiled and count < self.batch_size:  # another shape would be compiled anew
            part = torch.cat([part, part[:1].expand(self.batch_size - count, -1, -1, -1)])
        inputs = (part - self._mean).div_(self._std)
        return self._network(inputs.to(self._dtype, memory_format=torch.channels_last))[:count]


def _compile(network: Any) -> None:
    # A transformer's blocks are alike, so one short compilation serves them all; each encoder needs its own.
    torch.compiler.config.recompile_limit = max(64, torch.compiler.config.recompile_limit)
    for module in getattr(network.trunk, "blocks", [network.trunk]):
        module.forward = torch.compile(module.forward, dynamic=False)


def _uncompile(network: Any) -> None:
    for module in network.modules():
        vars(module).pop("forward", None)
