"""8-bit matrix products for a transformer's blocks, scaled per row."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from slidelake.errors import InputError

_FP8 = torch.float8_e4m3fn
_ALIGNMENT = 16  # the GPU kernels take no other widths


def supports_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def convert_to_fp8(network: Any) -> None:
    blocks = getattr(network.trunk, "blocks", nn.Identity())
    places = [
        (parent, name, child)
        for parent in blocks.modules()
        for name, child in parent.named_children()
        if type(child) is nn.Linear
    ]
    if not places:
        raise InputError("fp8 is for vision transformers, and this encoder is none. Leave --precision out.")
    for parent, name, linear in places:
        setattr(parent, name, Fp8Linear(linear))


class Fp8Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.width, self.padding = linear.out_features, -linear.in_features % _ALIGNMENT
        weight, scale = _quantise(F.pad(linear.weight, (0, self.padding, 0, -self.width % _ALIGNMENT)))
        self.weight, self.scale, self.bias = nn.Buffer(weight), nn.Buffer(scale), linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        rows, scale = _quantise(F.pad(inputs.flatten(0, -2), (0, self.padding)))
        product = torch._scaled_mm(rows, self.weight.t(), scale, self.scale.t(), out_dtype=inputs.dtype)
        outputs = product[:, : self.width].unflatten(0, inputs.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias


def _quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    largest = torch.finfo(_FP8).max
    scale = rows.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-12) / largest
    return (rows / scale).clamp(-largest, largest).to(_FP8), scale
