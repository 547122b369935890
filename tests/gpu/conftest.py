"""These tests run on the GPU where there is one, and otherwise on a pretend one. They need only the compute layer."""

import warnings
from contextlib import contextmanager

import pytest
import torch

from slidelake._util.devices import side_stream
from tests.gpu.pretend import GPU, pretend_gpu


class Gpu:
    device, real = GPU, torch.cuda.is_available()
    waits = 0
    """How often the host waited for the device, when it was last in use."""

    @contextmanager
    def in_use(self):
        if not self.real:
            with pretend_gpu() as placement:
                yield
            self.waits = placement.waits
            side_stream.cache_clear()
            return
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self.waits = sum("synchronizing" in str(warning.message) for warning in caught)


@pytest.fixture
def gpu():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the tensors are tiny
    yield Gpu()
    torch.set_num_threads(threads)
