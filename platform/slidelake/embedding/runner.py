"""Running one extractor's network on one device, as fast as that device allows."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch._dynamo
from timm.models import is_model_in_modules
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as images

from slidelake.console import log
from slidelake.embedding.extractor import Extractor
from slidelake.embedding.stain import Colours, normalise
from slidelake.encoders.fp8 import convert_to_fp8, supports_fp8
from slidelake.encoders.networks import build_network
from slidelake.encoders.shortcuts import take_shortcuts
from slidelake.errors import InputError, SlidelakeError
from slidelake.onednn import use_onednn

_CPU_BATCH = 8  # larger batches fall out of the cache
_LARGEST_GPU_BATCH = 256
_GPU_BYTES_PER_PIXEL = 600  # a generous bound on the largest encoders' activations


@dataclass(frozen=True)
class Tuning:
    dtype: torch.dtype = torch.float32
    batch_size: int = _CPU_BATCH
    compiled: bool = False


def tune(extractor: Extractor, device: torch.device) -> Tuning:
    fp8 = extractor.precision == "fp8"
    if fp8 and not supports_fp8(device):
        raise InputError("fp8 needs a GPU of compute capability 8.9 or higher. Leave --precision out.")
    if device.type != "cuda":
        # bfloat16 doubles a ResNet's speed. A transformer gains less, and would spend most of its fidelity margin.
        resnet = is_model_in_modules(extractor.encoder.architecture, ["resnet"])
        return Tuning(torch.bfloat16 if resnet and torch.cpu._is_avx512_bf16_supported() else torch.float32)
    fitting = torch.cuda.mem_get_info(device)[0] / (_GPU_BYTES_PER_PIXEL * extractor.encoder.input_px**2)
    batch_size = min(_LARGEST_GPU_BATCH, 2 ** int(math.log2(max(1, fitting))))
    # float16 keeps three more bits than bfloat16, and an overflow is caught; fp8's kernels want bfloat16.
    return Tuning(torch.bfloat16 if fp8 else torch.float16, batch_size, compiled=True)


class Runner:
    def __init__(
        self,
        extractor: Extractor,
        weights: Mapping[str, np.ndarray],
        device: torch.device,
        tuning: Tuning | None = None,
    ) -> None:
        self.extractor, self._weights, self._device = extractor, weights, device
        self._tuning = tuning or tune(extractor, device)
        self.batch_size = self._tuning.batch_size
        self._mean, self._std = (
            255 * torch.tensor(values, device=device).view(3, 1, 1)
            for values in (extractor.encoder.mean, extractor.encoder.std)
        )
        self._network = self._build(self._tuning.dtype)
        if extractor.precision == "fp8":
            convert_to_fp8(self._network)
        elif device.type == "cpu" and self._tuning.dtype == torch.float32 and not self._tuning.compiled:
            use_onednn(self._network)
        self._compiled = self._tuning.compiled
        if self._compiled:
            _compile(self._network)

    def prepare(self, patches: Tensor, colours: Colours | None) -> Tensor:
        """uint8 (n, 3, side, side) as read, to uint8 at the network's input size."""
        encoder = self.extractor.encoder
        mode = InterpolationMode(encoder.interpolation)
        if colours:
            patches = normalise(images.resize(patches, [self.extractor.recipe.patch_px] * 2, mode), colours)
        patches = images.resize(patches, [round(encoder.input_px / encoder.crop)] * 2, mode)
        return images.center_crop(patches, [encoder.input_px] * 2)

    def start(self, batch: Tensor) -> Callable[[], np.ndarray]:
        """Queue a prepared batch on the device. Call the result to wait for its float16 vectors."""
        vectors = self._infer(self._network, batch).half().to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if batch.is_cuda else None

        def finish() -> np.ndarray:
            if copied:
                copied.synchronize()
            if self._tuning.dtype != torch.float32 and not vectors.isfinite().all():
                return self._infer(self._wide_network, batch).half().cpu().numpy()
            return vectors.numpy().copy()  # frees the pinned buffer

        return finish

    @functools.cached_property
    def _wide_network(self) -> nn.Module:
        return self._build(torch.float32)

    def _build(self, dtype: torch.dtype) -> Any:
        with warnings.catch_warnings(action="ignore"):  # shared arrays are read-only, and we only read them
            state = {name: torch.from_numpy(array) for name, array in self._weights.items()}
        network: Any = build_network(self.extractor.encoder, state)
        take_shortcuts(network)
        return network.to(self._device, dtype, memory_format=torch.channels_last)

    @torch.inference_mode()
    def _infer(self, network: nn.Module, batch: Tensor) -> Tensor:
        while True:
            try:
                return torch.cat([self._forward(network, part) for part in batch.split(self.batch_size)])
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise SlidelakeError(
                        f"The GPU has too little memory for {self.extractor.name}, even for one patch. "
                        "Free it, or embed with fewer extractors at once."
                    ) from None
                self.batch_size //= 2
            except torch._dynamo.exc.TorchDynamoException as error:
                if not self._compiled:
                    raise
                log.warning("Running uncompiled, which is slower: %s", str(error).strip().splitlines()[0])
                self._compiled, self._network = False, _uncompile(self._network)

    def _forward(self, network: nn.Module, part: Tensor) -> Tensor:
        count = len(part)
        if self._compiled and count < self.batch_size:  # another shape would be compiled anew
            part = torch.cat([part, part[:1].expand(self.batch_size - count, -1, -1, -1)])
        inputs = (part - self._mean).div_(self._std)
        dtype = self._tuning.dtype if network is self._network else torch.float32
        return network(inputs.to(dtype, memory_format=torch.channels_last))[:count]


def _compile(network: Any) -> None:
    # A transformer's blocks are alike, so one short compilation serves them all; each encoder needs its own.
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    for module in getattr(network.trunk, "blocks", [network.trunk]):
        module.forward = torch.compile(module.forward, dynamic=False)


def _uncompile(network: Any) -> Any:
    for module in network.modules():
        vars(module).pop("forward", None)
    return network
