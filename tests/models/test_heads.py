"""attMIL and TANGLE against their equations."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from slidelake.models.aggregator import Dropout, Random
from tests.models.cohorts import batch, network_of, random_patients


def test_attmil_follows_its_equation():
    network, bag = network_of({"model": "attmil"}), batch(random_patients(9))
    mean, deviation = torch.randn(8).double(), torch.rand(8).double() + 0.5
    network.standardise(mean, deviation)
    model = network.aggregator
    h = model.encode((bag.features[0] - mean) / deviation).relu()
    attention = (torch.tanh(model.hidden(h)) @ model.score.weight[0]).softmax(0)
    assert_close(network(bag)[0][0], network.head(attention @ h))
    assert_close(network.attention(bag)[0], attention)


@pytest.mark.parametrize("pooling", ["softmax", "sigmoid_mean"])
def test_tangle_follows_its_equation(pooling):
    model, bag = network_of({"model": "tangle", "pooling": pooling}).aggregator, batch(random_patients(9))
    h = bag.features[0]
    for linear, _, _ in model.layers:
        h = F.gelu(F.layer_norm(linear(h), [16]))
    scores = model.score(model.gates(h)[:, :12].tanh() * model.gates(h)[:, 12:].sigmoid())
    expected = (scores.softmax(0) * h).sum(0) if pooling == "softmax" else (scores.sigmoid() * h).mean(0)
    assert_close(model(bag).embedding[0], expected)


def test_dropout_drops_its_share_and_keeps_the_mean_in_training_only():
    layer, ones, keys = Dropout(0.25), torch.ones(2, 200, 100), torch.tensor([1, 2], dtype=torch.int32)
    first, second = layer(ones, keys)
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.015)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.25**2, abs=0.01)
    assert torch.equal(layer.eval()(ones, keys), ones)


def test_no_two_layers_draw_from_one_stream():
    streams = [it.stream for it in network_of({"model": "pathohr"}).modules() if isinstance(it, Random)]
    assert len(set(streams)) == len(streams) == 5
