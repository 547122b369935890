import errno
import tempfile
from unittest import mock

import numpy as np
import pytest
import torch

from slidelake.bags.pool import choose_tier
from slidelake.bags.settings import Bagging
from slidelake.errors import SlidelakeError
from tests.training.planted import planted_patients, pool_of

PATIENTS, _ = planted_patients(30)
STEPS = np.random.default_rng(0).integers(30, size=(40, 2, 3))
KEYS = torch.arange(STEPS.size, dtype=torch.int32).view(STEPS.shape)


@pytest.mark.parametrize("tier", ["device", "memory", "disk"])
def test_whole_bags_are_the_patients_own_patches(tier):
    for numbers, bag in zip(STEPS, pool_of(PATIENTS, tier).bags(STEPS, KEYS, Bagging()), strict=True):
        for place in np.ndindex(numbers.shape):
            np.testing.assert_array_equal(bag.features[place][bag.mask[place]], PATIENTS[numbers[place]])


def test_disk_and_memory_draw_the_same_bags():
    bagging = Bagging(bag_size=10, sampling="random")
    drawn = [list(pool_of(PATIENTS, tier).bags(STEPS, KEYS, bagging)) for tier in ("memory", "disk")]
    torch.testing.assert_close(*drawn, rtol=0, atol=0)


def test_standardisation_knows_only_the_patients_given_and_counts_each_once():
    own = [PATIENTS[number].astype(float) for number in (1, 4, 9)]
    weights = np.concatenate([np.full(len(it), 1 / len(it)) for it in own])
    mean, deviation = pool_of(PATIENTS).standardisation(np.array([1, 4, 9]))
    np.testing.assert_allclose(mean, np.average(np.concatenate(own), 0, weights), atol=1e-5)
    np.testing.assert_allclose(deviation**2, np.cov(np.concatenate(own).T, aweights=weights, ddof=0).diagonal(), 2e-3)


def test_bags_go_to_disk_past_the_budget():
    cpu = torch.device("cpu")
    assert choose_tier(20_000_000, 2560, cpu, memory=110e9) == "memory"
    assert choose_tier(20_000_000, 2560, cpu, memory=100e9) == "disk"


def test_a_full_scratch_disk_is_explained():
    full = mock.Mock(**{"write.side_effect": OSError(errno.ENOSPC, "No space left on device")})
    with (
        mock.patch.object(tempfile, "TemporaryFile", return_value=full),
        pytest.raises(SlidelakeError, match="--scratch"),
    ):
        pool_of(PATIENTS, "disk")
