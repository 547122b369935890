import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare, kstest

from slidelake.models.noise import mix, spawn, uniform

KEYS = torch.arange(300, dtype=torch.int32)  # neighbouring keys are the hardest case


@given(st.integers(-(2**31), 2**31 - 1))
def test_mix_is_lowbias32(value):
    x = value % 2**32
    x = (x ^ x >> 16) * 0x7FEB352D % 2**32
    x = (x ^ x >> 15) * 0x846CA68B % 2**32
    given = torch.tensor([value], dtype=torch.int32)
    assert mix(given).item() % 2**32 == x ^ x >> 16
    assert given.item() == value


@pytest.mark.parametrize("shape", [(300,), (20, 15)])
def test_values_are_uniform_and_never_0_or_1(shape):
    values = uniform(KEYS, 0, *shape).flatten()
    assert kstest(values, "uniform").pvalue > 0.001
    assert 0 < values.min() < values.max() < 1


def neighbours():
    flat, square = uniform(KEYS, 0, 300), uniform(KEYS, 0, 20, 20)
    above = square.triu(1) > 0
    yield "keys", flat[0::2], flat[1::2]
    yield "indices", flat[:, 0::2], flat[:, 1::2]
    yield "key against index", flat[1:, :-1], flat[:-1, 1:]
    yield "streams", flat, uniform(KEYS, 1, 300)
    yield "stream against index", flat[:, 1:], uniform(KEYS, 1, 299)
    yield "transposed", square[above], square.mT[above]
    yield "parent and child", flat, uniform(spawn(KEYS, 0, 300), 0, 1)


@pytest.mark.parametrize(("first", "second"), [pytest.param(*pair, id=name) for name, *pair in neighbours()])
def test_values_are_independent(first, second):
    counts = np.histogram2d(first.flatten(), second.flatten(), bins=16, range=[(0, 1)] * 2)[0]
    assert chisquare(counts.ravel()).pvalue > 0.001


def test_a_value_depends_on_its_key_and_index_alone():
    assert torch.equal(uniform(KEYS[5:7], 3, 4, 6), uniform(KEYS, 3, 9, 8)[5:7, :4, :6])
