"""Replaying a training step as a CUDA graph: on ordinary bags, starting its kernels takes longer than running them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from slidelake._util.console import log
from slidelake._util.devices import side_stream

MOST_PATCHES = 1 << 16
"""In one step. A larger step keeps the GPU busy without a graph."""
_TOLERANCE = 1e-3  # sums in a GPU's backward pass run in no fixed order


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]


class GraphedStep:
    """Runs `step(*inputs)`, which must change nothing but `outputs`, and must overwrite those.

    Inputs of a new shape run in the plain way. When that shape comes again, the step is recorded, and the recording
    is checked against the plain way. If that ever fails, all further steps are plain.
    """

    def __init__(self, step: Callable[..., None], outputs: Sequence[Tensor]) -> None:
        self._step = step
        self._outputs = outputs
        self._recordings: dict[tuple[torch.Size, ...], _Recording | None] = {}
        self._memory = torch.cuda.graph_pool_handle()
        self._failed = False

    def __call__(self, *inputs: Tensor) -> None:
        """Run the step, by replaying its graph if inputs of these shapes have one."""
        shapes = tuple(tensor.shape for tensor in inputs)
        if recording := self._recordings.get(shapes):
            for recorded, tensor in zip(recording.inputs, inputs, strict=True):
                recorded.copy_(tensor)
            recording.graph.replay()
            return
        self._step(*inputs)
        if not self._failed:
            self._recordings[shapes] = self._record(inputs) if shapes in self._recordings else None

    def _record(self, inputs: Sequence[Tensor]) -> _Recording | None:
        expected = [output.clone() for output in self._outputs]
        recording = _Recording(torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs])
        try:
            # Other threads go on gathering bags into pinned memory meanwhile.
            capture = torch.cuda.graph(recording.graph, self._memory, torch.cuda.current_stream(), "thread_local")
            with capture, _waits_refused():
                self._step(*recording.inputs)
            for output in self._outputs:
                output.zero_()
            recording.graph.replay()
            problem = None if all(map(_agree, self._outputs, expected)) else "its graph gives other results."
        except RuntimeError as error:
            problem = str(error.__context__ or error).strip().splitlines()[0]
        for output, value in zip(self._outputs, expected, strict=True):
            output.copy_(value)
        if problem:
            log.warning("Training goes on without CUDA graphs, which is slower: %s", problem)
            self._failed = True
            self._recordings.clear()
        return None if problem else recording


@contextmanager
def _waits_refused() -> Iterator[None]:
    """Make a wait for the device an error. It would spoil a recording, and older PyTorch then stops freeing memory."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Say whether two results agree, leaving out a fit that has diverged, which gives NaN either way."""
    found, expected = (values.where(expected.isfinite(), 0).double() for values in (found, expected))
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())


@contextmanager
def recordable(device: torch.device) -> Iterator[None]:
    """Train on a side stream: CUDA cannot record the default one, and autograd ties a weight to its first stream."""
    if device.type != "cuda":
        yield
        return
    stream = side_stream(device, "training")
    outer = torch.cuda.current_stream(device)
    stream.wait_stream(outer)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        outer.wait_stream(stream)
