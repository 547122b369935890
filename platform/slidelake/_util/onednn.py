"""Large matrix products on a CPU through oneDNN. PyTorch's default, MKL, leaves AMD's AVX-512 unused."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_FEWEST_PRODUCTS = 1 << 23  # below this, oneDNN's set-up costs more than it saves


def use_onednn(network: nn.Module) -> None:
    """Make a network's linear layers use oneDNN, if the CPU has AVX-512."""
    if hasattr(torch.ops.mkldnn, "_linear_pointwise") and torch.backends.cpu.get_cpu_capability() == "AVX512":
        for layer in network.modules():
            if type(layer) is nn.Linear:
                layer.forward = functools.partial(_linear, layer)  # type: ignore[method-assign]


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if inputs.numel() * layer.out_features < _FEWEST_PRODUCTS:
        return F.linear(inputs, layer.weight, layer.bias)
    return _Linear.apply(inputs.flatten(0, -2), layer.weight, layer.bias).unflatten(0, inputs.shape[:-1])


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # This operator is private. The public way, `to_mkldnn`, copies the inputs and the result, which is much slower.
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        of_inputs, _, of_bias = context.needs_input_grad
        gradient = gradient.contiguous()
        return (
            _product(gradient, weight.T) if of_inputs else None,
            _product(gradient.T, inputs.T),
            gradient.sum(0) if of_bias else None,
        )
