import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch.testing import assert_close

from slidelake.models.positions import z_order
from slidelake.models.rings import RandomRings, TopRings, largest
from slidelake.models.sure import SuRe
from slidelake.tasks.regression import Regression
from slidelake.training.bags.pool import Pool
from slidelake.training.fits import apply
from tests.models import dense_sure
from tests.models.cohorts import CPU, DIM, batch, configuration_of, network_of, random_patients


def as_mask(chosen):
    """(bags, heads, n, n): how often each pair was chosen."""
    counts = torch.zeros(*chosen.patches.shape[:3], chosen.patches.shape[2], dtype=torch.long)
    return counts.scatter_add(-1, chosen.patches, chosen.real.long())


def assert_same_with_gradients(found, expected, model):
    assert_close(found, expected)
    direction = torch.randn_like(found)
    assert_close(*(torch.autograd.grad(it @ direction, list(model.parameters())) for it in (found, expected)))


@pytest.mark.parametrize("n", [1, 2, 5, 13, 60, 300])
def test_top_k_equals_the_dense_reference(n):
    model, bag = network_of({"model": "sure", "heads": 2, "depth": 3}).aggregator, batch(random_patients(n))
    expected = dense_sure.embed(
        model, bag.features[0], dense_sure.best_in_rings(dense_sure.ring_masks(bag.positions[0]))
    )
    assert_same_with_gradients(model(bag).embedding[0], expected, model)


@pytest.mark.parametrize("n", [1, 12, 16, 60])
def test_random_equals_the_dense_reference_given_its_draws(n):
    model = network_of({"model": "sure", "heads": 2, "depth": 3, "neighbours": "random"}).aggregator
    bag = batch(random_patients(n))
    features, positions = (it[:, z_order(bag)[0]] for it in (bag.features, bag.positions))
    rings = RandomRings(positions, bag.mask)
    draws = [as_mask(rings.choose(None, None, bag.keys, block.stream))[0] > 0 for block in model.blocks]
    assert draws[0].all() if n <= 12 else not torch.equal(draws[0], draws[1])
    expected = dense_sure.embed(model, features[0], lambda _: draws.pop(0))
    assert_same_with_gradients(model(bag).embedding[0], expected, model)


@pytest.mark.parametrize("n", [13, 14, 40, 150])
def test_random_draws_four_distinct_patches_from_each_ring_and_no_others(n):
    bag = batch(random_patients(n), extra=5)
    drawn = as_mask(RandomRings(bag.positions, bag.mask).choose(None, None, bag.keys, 0))[0, 0, :n]
    rings = dense_sure.ring_masks(bag.positions[0, :n], outermost=0.99)
    assert drawn.max() == 1
    assert torch.equal((drawn[:, :n] * rings).sum(-1), rings.sum(-1).clamp(max=4))
    assert torch.equal(drawn.sum(-1), rings.sum(-1).clamp(max=4).sum(0))


def test_random_draws_are_uniform_within_a_ring():
    bag, draws = batch(random_patients(25)), 1500
    rings = RandomRings(bag.positions.expand(draws, -1, -1), bag.mask.expand(draws, -1))
    counts = as_mask(rings.choose(None, None, torch.arange(draws, dtype=torch.int32), 0)).sum(0)[0]
    for ring in dense_sure.ring_masks(bag.positions[0], outermost=0.99):
        assert chisquare(counts[3][ring[3]]).pvalue > 0.01


def test_patches_at_one_distance_share_a_ring():
    """As on a slide's grid, where rings are therefore not exact thirds."""
    positions = torch.nn.functional.pad(torch.cartesian_prod(*[torch.arange(9.0).double() / 8] * 2), (1, 0))
    q, k = torch.randn(2, 1, 2, 81, 4, generator=torch.Generator().manual_seed(0))
    chosen = TopRings(positions[None], torch.ones(1, 81, dtype=torch.bool)).choose(q, k, None, 0)
    assert torch.equal(
        as_mask(chosen)[0] > 0, dense_sure.best_in_rings(dense_sure.ring_masks(positions))((q @ k.mT)[0])
    )


@given(n=st.integers(4, 700), count=st.sampled_from([1, 2, 4]), hidden=st.floats(0, 1))
def test_largest_equals_topk(n, count, hidden):
    torch.manual_seed(n)
    values = torch.randn(5, n).masked_fill(torch.rand(5, n) < hidden, -torch.inf)
    found, indices = largest(values, count)
    assert torch.equal(found.sort(descending=True).values, values.topk(count).values)
    assert torch.equal(values.gather(1, indices), found)


def test_the_default_has_the_papers_size():
    block = 4 * 384 + 3 * 384**2 + 3 * (384**2 + 384)
    expected = (1024 * 384 + 384) + 384 + 6 * block + 4 * 384
    assert sum(it.numel() for it in SuRe(1024, SuRe.Options()).parameters()) == expected


def test_with_random_neighbours_a_small_patient_scores_the_same_beside_a_large_one():
    configuration = configuration_of(
        {"model": "sure", "neighbours": "random", "bag_size": 40, "sampling": "random"}, Regression()
    )
    state, patients = configuration.network(DIM, Regression()).state_dict(), random_patients(30, 50)
    pools = Pool(patients[:1], [30], DIM, CPU), Pool(patients, [30, 50], DIM, CPU)
    alone, together = (apply([state], configuration, Regression(), pool)[0, 0] for pool in pools)
    assert alone == pytest.approx(together, abs=1e-5)
