"""The other tests here are worth something only if the device notices what is planted."""

import pytest
import torch


@pytest.mark.parametrize(
    "fault",
    [
        lambda values: values + torch.ones(3),
        lambda values: (values * 2)[1:].numpy(),
        lambda values: torch.ones(3)[values.long()],
    ],
)
def test_a_misplaced_tensor_is_an_error(gpu, fault):
    with gpu.in_use(), pytest.raises((RuntimeError, TypeError)):
        fault(torch.ones(3, device=gpu.device))


def test_waits_are_counted(gpu):
    with gpu.in_use():
        values = torch.ones(3, device=gpu.device) * 2
        assert values.sum().item() == values.cpu().sum() == 6
    assert gpu.waits == 2
