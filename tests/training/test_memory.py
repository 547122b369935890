import numpy as np
import pytest
import torch

from slidelake.training.memory import watch_memory


def test_each_piece_of_work_is_measured_on_its_own():
    for size in (200e6, 50e6):
        peak = watch_memory(torch.device("cpu"))
        np.ones(int(size), np.uint8)
        assert peak() == pytest.approx(size, abs=20e6)
