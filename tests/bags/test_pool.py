import errno
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from slidelake.errors import SlidelakeError
from slidelake.models.bag import Patches
from slidelake.training.bags.pool import Pool, choose_tier
from slidelake.training.bags.sampling import Bagging
from slidelake.training.bags.scratch import CAN_SHARE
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


def held_files(process, key):
    links = Path(f"/proc/{process}/fd").iterdir()
    return {link.stat().st_ino for link in links if link.exists() and key in str(link.readlink())}


@pytest.mark.skipif(not CAN_SHARE, reason="needs Linux")
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_a_machines_workers_hold_one_copy_which_outlasts_its_maker_but_not_them(tier, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    key, lengths = uuid.uuid4().hex, [len(vectors) for vectors in PATIENTS]
    script = f"""from slidelake.bags.sharing import open_shared
file = open_shared({key!r}, {2 * 8 * sum(lengths)}, in_memory={tier == "memory"})
print(flush=True), input()"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as maker:
        maker.stdout.readline()
        pools = [Pool(map(Patches, PATIENTS), lengths, 8, torch.device("cpu"), tier, shared_as=key) for _ in range(2)]
        other = Pool([Patches(-PATIENTS[0])], lengths[:1], 8, torch.device("cpu"), tier, shared_as=key[::-1])
        assert len(held_files(maker.pid, key) | held_files("self", key)) == 1
        maker.kill()
    expected = list(pool_of(PATIENTS).bags(STEPS, KEYS, Bagging()))
    torch.testing.assert_close([list(pool.bags(STEPS, KEYS, Bagging())) for pool in pools], [expected] * 2)
    assert held_files("self", key)
    del pools, other
    assert not held_files("self", key)
    assert not any(path.stat().st_size for path in tmp_path.iterdir())


def test_eight_workers_need_the_memory_of_one():
    assert choose_tier(20_000_000, 1536, torch.device("cpu"), memory=65e9, sharers=8) == "memory"
    assert choose_tier(20_000_000, 1536, torch.device("cpu"), memory=63e9, sharers=8) == "disk"


@pytest.mark.parametrize("bagging", [Bagging(), Bagging(bag_size=150, sampling="random")])
def test_padding_to_few_shapes_changes_no_bag(bagging):
    pool, steps, keys = pool_of(planted_patients(30, most=200)[0]), STEPS[:, :1, :1], KEYS[:, :1, :1]
    tight, padded = (list(pool.bags(steps, keys, bagging, few_shapes=few)) for few in (False, True))
    assert len({bag.mask.shape for bag in padded}) <= 5 < len({bag.mask.shape for bag in tight})
    for first, second in zip(tight, padded, strict=True):
        assert torch.equal(first.features[first.mask], second.features[second.mask])
