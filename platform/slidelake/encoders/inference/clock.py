"""Timing a device's work and its waits. A GPU runs behind the host, so its time is read from marks in its queue."""

import time
from collections.abc import Callable
from typing import Any

import torch

Lap = Callable[[], float]
"""Gives its seconds. On a GPU that waits for the work before it, so ask only once that work is needed anyway."""


class DeviceClock:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._last = self._mark()

    def lap(self) -> Lap:
        """The time since the last lap."""
        start, end = self._last, self._mark()
        self._last = end

        def on_gpu() -> float:
            end.synchronize()
            return start.elapsed_time(end) / 1000

        return on_gpu if self._on_gpu else lambda: end - start

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
