import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny tensors only lose by more."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
