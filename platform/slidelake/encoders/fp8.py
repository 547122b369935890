"""8-bit matrix products for a transformer's blocks.

A GPU's fastest kernel takes one scale for each whole matrix. A scale that was measured on a batch would make a
patch's vector depend on the others in it, so every scale here comes from the weights or from one token.
"""

import math
from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import override

from slidelake.errors import InputError

_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max
_ALIGNMENT = 16  # the GPU kernels take no other widths
_AFTER_NORM = {"attn.qkv": "norm1", "mlp.fc1": "norm2"}


def supports_fp8(device: torch.device) -> bool:
    """Say whether the device has 8-bit matrix products."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def convert_to_fp8(network: Any) -> None:
    """Replace the linear layers of a transformer's blocks with 8-bit ones, in place."""
    blocks = getattr(network.trunk, "blocks", nn.Identity())
    norms = {
        layer: block.get_submodule(_AFTER_NORM[path])
        for block in blocks.modules()
        if type(block) is Block
        for path, layer in block.named_modules()
        if path in _AFTER_NORM
    }
    linears = {path: layer for path, layer in blocks.named_modules() if type(layer) is nn.Linear}
    if not linears:
        raise InputError("fp8 is for vision transformers, and this encoder is not one. Use the default precision.")
    for path, linear in linears.items():
        norm = norms.get(linear)
        blocks.set_submodule(path, AfterNorm(linear, norm) if isinstance(norm, nn.LayerNorm) else PerToken(linear))


class _Fp8Linear(nn.Module):
    def __init__(self, linear: nn.Linear, weight_scale: Tensor) -> None:
        super().__init__()
        self.width = linear.out_features
        self.input_padding = -linear.in_features % _ALIGNMENT
        padding = -self.width % _ALIGNMENT
        self.weight = nn.Buffer(_round(F.pad(linear.weight / weight_scale, (0, self.input_padding, 0, padding))))
        bias = linear.weight.new_zeros(self.width) if linear.bias is None else linear.bias
        self.bias = nn.Buffer(F.pad(bias, (0, padding)))

    def product(self, scaled: Tensor, scales: tuple[Tensor, Tensor], bias: Tensor | None) -> Tensor:
        rows = _round(F.pad(scaled.flatten(0, -2), (0, self.input_padding)))
        # This is private, but PyTorch 2.11's compiler has no lowering for the operator behind the public `F.scaled_mm`.
        product = torch._scaled_mm(rows, self.weight.t(), *scales, bias, out_dtype=self.bias.dtype, use_fast_accum=True)
        return product[:, : self.width].unflatten(0, scaled.shape[:-1])


class AfterNorm(_Fp8Linear):
    """An 8-bit linear layer after a layer norm, none of whose outputs can exceed √width × |gain| + |offset|."""

    def __init__(self, linear: nn.Linear, norm: nn.LayerNorm) -> None:
        weight_scale = _scale(linear.weight.flatten()).squeeze()
        super().__init__(linear, weight_scale)
        gain = torch.ones_like(linear.weight[0]) if norm.weight is None else norm.weight
        bounds = math.sqrt(linear.in_features) * gain.abs() + (0 if norm.bias is None else norm.bias.abs())
        self.input_scale = nn.Buffer(_scale(bounds).squeeze())
        self.weight_scale = nn.Buffer(weight_scale)

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        return self.product(inputs.float() / self.input_scale, (self.input_scale, self.weight_scale), self.bias)


class PerToken(_Fp8Linear):
    """An 8-bit linear layer for unbounded inputs. Its scales are undone afterwards, which the compiler fuses."""

    def __init__(self, linear: nn.Linear) -> None:
        weight_scales = _scale(linear.weight)
        super().__init__(linear, weight_scales)
        self.weight_scales = nn.Buffer(weight_scales[:, 0])
        self.one = nn.Buffer(weight_scales.new_ones(()))

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        scales = _scale(inputs)
        product = self.product(inputs / scales, (self.one, self.one), bias=None)
        return (product * scales * self.weight_scales + self.bias[: self.width]).to(inputs.dtype)


def _scale(values: Tensor) -> Tensor:
    """Return what to divide each row by, so that its largest value is the largest that 8 bits hold."""
    return values.abs().amax(dim=-1, keepdim=True).float().clamp(min=1e-12) / _LARGEST


def _round(scaled: Tensor) -> Tensor:
    return scaled.clamp(-_LARGEST, _LARGEST).to(_FP8)
