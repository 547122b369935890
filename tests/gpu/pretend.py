"""A pretend GPU: values are computed on the CPU, but tensors obey CUDA's rules on where they may be used.

It catches a tensor on the wrong device, and counts how often the host would wait for the device. It knows nothing of
kernels, compilation, races between streams or running out of memory. Its CUDA graphs replay nothing.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU = torch.device("cuda", 0)
READS_VALUES = {"item", "tolist", "nonzero", "__bool__", "__int__", "__float__"}
ONLY_DESCRIBES = {"__set__", "_parse_to", "_has_compatible_shallow_copy_type", "device"}


def _memory(tensor):
    """Views share their memory, and so their device."""
    with torch._C.DisableTorchFunction():
        return torch.func.debug_unwrap(tensor).untyped_storage()


def _on_gpu(tensor):
    return hasattr(_memory(tensor), "pretends")


def _tensors(values):
    """PyTorch's own `tree_leaves` takes longer than the operations that it would serve here."""
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    return [tensor for value in values for tensor in _tensors(value)] if isinstance(values, (list, tuple)) else []


def _place_on_gpu(result):
    for tensor in _tensors(result):
        _memory(tensor).pretends = True
    return result


class Placement(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        if name == "__get__":
            return self._attribute(function, arguments[0])
        if name in ONLY_DESCRIBES:
            return function(*arguments, **options)
        if name == "cpu":
            return self._move(arguments[0], "cpu")
        if name == "to":
            return self._move(*arguments, **options)
        on_gpu = self._check(name, arguments, options)
        if options.get("device") is not None:
            on_gpu = torch.device(options["device"]).type == "cuda"
            if on_gpu:
                options["device"] = "cpu"
                self.waits += name == "tensor"
        result = function(*arguments, **options)
        return _place_on_gpu(result) if on_gpu and name not in ("copy_", "__setitem__") else result

    def _attribute(self, getter, tensor):
        if getter.__self__.__name__ == "is_cuda":
            return _on_gpu(tensor)
        return GPU if getter.__self__.__name__ == "device" and _on_gpu(tensor) else getter(tensor)

    def _move(self, tensor, *arguments, **options):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
        to_gpu = _on_gpu(tensor) if device is None else device.type == "cuda"
        crosses = to_gpu != _on_gpu(tensor)
        self.waits += crosses and not non_blocking
        moved = tensor.to(dtype or tensor.dtype, copy=crosses, memory_format=layout or torch.preserve_format)
        return _place_on_gpu(moved) if to_gpu else moved

    def _check(self, name, arguments, options):
        """Raise what CUDA would, and return whether the result lies on the GPU."""
        tensors = _tensors((arguments, options))
        if not any(map(_on_gpu, tensors)):
            return False
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU cannot become an array.")
        on_host = [tensor for tensor in tensors if tensor.ndim and not _on_gpu(tensor)]
        if name in ("__getitem__", "__setitem__"):
            if not _on_gpu(arguments[0]) and any(index.ndim and _on_gpu(index) for index in _tensors(arguments[1])):
                raise RuntimeError("A tensor on the host cannot take an index that is on the GPU.")
        elif on_host and name != "copy_":
            raise RuntimeError(f"{name} is given tensors on the GPU and on the host.")
        self.waits += bool(on_host) or name in READS_VALUES
        return True


@contextmanager
def pretend_gpu():
    """Yields the `Placement`, for its count of waits. Work on `GPU` meanwhile."""
    answers = {
        "mem_get_info": (80 << 30, 80 << 30),
        "get_device_capability": (9, 0),
        "is_bf16_supported": True,
        "memory_allocated": 0,
        "max_memory_allocated": 0,
        "Event": mock.Mock(**{"elapsed_time.return_value": 1.0}),
    }
    ignored = "Stream stream current_stream graph CUDAGraph graph_pool_handle empty_cache reset_peak_memory_stats"
    empty = torch.empty
    with ExitStack() as patches:
        for name in [*answers, *ignored.split(), "_lazy_init", "get_sync_debug_mode", "set_sync_debug_mode"]:
            patches.enter_context(mock.patch.object(torch.cuda, name, _answering(answers.get(name, _Anything()))))
        # A mode holds for one thread, and the readers' threads ask for pinned memory too.
        patches.enter_context(mock.patch.object(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k)))
        patches.enter_context(mock.patch.object(Tensor, "record_stream", _answering(None)))
        patches.enter_context(mock.patch.object(torch, "compile", lambda function, **_: function))
        yield patches.enter_context(Placement())


def _answering(answer):
    return lambda *_, **__: answer


class _Anything:
    """A stream, an event or a graph, on which every call does nothing."""

    def __getattr__(self, name):
        return _answering(self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        return False
