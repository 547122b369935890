import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy.stats import kstest
from torch.nn import functional as F
from torch.testing import assert_close

from slidelake.models import aggregator
from slidelake.models.bag import Bag, join_slides
from slidelake.models.multi_query import Block, MultiQuery
from slidelake.models.positions import GRID, FuzzyPositions, z_order
from slidelake.models.similarity import BipartiteMerge, SoftMerge
from slidelake.tasks.survival import Survival
from tests.models.cohorts import (
    DIM,
    SIMILARITIES,
    TASKS,
    VMAP_FALLBACK,
    Cohort,
    batch,
    fit,
    network_of,
    planted,
    random_patients,
    score,
)

WIDTH = 16
# One query's logit for one key, from section 3.2 of the paper.
EQUATIONS = {
    "pooled": lambda q, k, _: q @ k / math.sqrt(WIDTH),
    "euclidean": lambda q, k, tau: -tau * torch.dist(q, k) / math.sqrt(WIDTH),
    "cosine": lambda q, k, tau: tau * q @ k / (q.norm() * k.norm()),
    "attention": lambda q, k, tau: tau * q @ k / math.sqrt(WIDTH),
    "semantic": lambda q, k, _: q @ k / math.sqrt(WIDTH),
}


@pytest.fixture
def tokens():
    torch.manual_seed(0)
    return torch.randn(1, 10, WIDTH, dtype=torch.float64)


@pytest.mark.parametrize("similarity", EQUATIONS)
def test_a_soft_merge_follows_its_equation(similarity, tokens):
    merge, tau = SoftMerge(similarity, WIDTH).double(), 2.5
    if hasattr(merge, "log_temperature"):
        merge.log_temperature.data.fill_(math.log(tau))
    assert len(merge.maps) == (3 if similarity in ("attention", "semantic") else 1)
    to_query, to_key, to_value = [*merge.maps, *merge.maps, *merge.maps][:3]
    merged = merge(tokens, torch.ones(1, 10, dtype=torch.bool))
    for found, pair in zip(merged.tokens[0], tokens[0].split(2), strict=True):
        q = to_query(pair.mean(0))
        weights = torch.stack([EQUATIONS[similarity](q, to_key(it), tau) for it in tokens[0]]).softmax(0)
        assert_close(found, q + weights @ to_value(tokens[0]))


@pytest.mark.parametrize(("similarity", "start"), [("euclidean", 1), ("cosine", 10), ("attention", 1)])
def test_the_temperature_is_learned(similarity, start):
    network = network_of({"model": "pathohr", "similarity": similarity})
    network(batch(random_patients(20)))[0].sum().backward()
    temperature = network.encoder.merge.log_temperature
    assert temperature.exp().item() == pytest.approx(start)
    assert temperature.grad.abs() > 0


def test_identical_patches_give_euclidean_a_finite_gradient():
    tokens = torch.ones(1, 4, WIDTH, requires_grad=True)
    SoftMerge("euclidean", WIDTH)(tokens, torch.ones(1, 4, dtype=torch.bool)).tokens.sum().backward()
    assert tokens.grad.isfinite().all()


def test_tome_averages_each_token_with_those_that_chose_it(tokens):
    merge, real = BipartiteMerge(WIDTH).double(), tokens[0, :7]
    groups = [[it] for it in real[0::2]]
    for token in real[1::2]:
        groups[F.cosine_similarity(token, real[0::2], dim=-1).argmax()].append(token)
    merged = merge(tokens, torch.arange(10)[None] < 7)
    assert merged.sizes[0].tolist() == [*map(len, groups), 0]
    assert_close(merged.tokens[0, :4], merge.project(torch.stack([torch.stack(it).mean(0) for it in groups])))


def test_multi_query_equals_multi_head_attention_with_one_key_and_value(tokens):
    own, reference = MultiQuery(WIDTH).double(), torch.nn.MultiheadAttention(WIDTH, 8, batch_first=True).double()
    for name in ("weight", "bias"):
        shared = [torch.cat([it] * 8) for it in getattr(own.key_value, name).chunk(2)]
        getattr(reference, f"in_proj_{name}").data = torch.cat([getattr(own.query, name), *shared])
    reference.out_proj, bias = own.out, torch.randn(1, 10, dtype=torch.float64)
    assert_close(own(tokens, bias), reference(tokens, tokens, tokens, key_padding_mask=bias)[0])
    bias[:, 0] = -torch.inf
    assert_close(
        own.of_first_token(tokens, bias), reference(tokens, tokens, tokens, key_padding_mask=bias)[1][:, 0, 1:]
    )


@pytest.mark.parametrize("residual", [True, False])
def test_the_residual_switch_sets_both_skips(residual, tokens):
    (block,), bias = network_of({"model": "pathohr", "residual": residual}).encoder.blocks, tokens.new_zeros(1, 10)
    middle = residual * tokens + block.attention(block.norm(tokens), bias)
    assert_close(block(tokens, bias), residual * middle + block.ffn(middle))


@pytest.mark.parametrize(("n", "j"), [(0, 1), (2, 1), (2, 3)])
def test_each_of_j_iterations_mixes_and_runs_n_blocks(n, j):
    network, called = network_of({"model": "pathohr", "blocks": n, "iterations": j}), []
    for name, layer in network.encoder.named_modules():
        if isinstance(layer, Block) or name == "mix":
            layer.register_forward_hook(lambda *_, name=name: called.append(name))
    network(batch(random_patients(5)))
    assert called == ["after_merge", *["mix", *(f"blocks.{it}" for it in range(n))] * j]


def test_positions_are_read_bilinearly_and_exactly_outside_training():
    layer, bag = FuzzyPositions(4).double().eval(), batch(random_patients(50))
    picture = layer.table.T.reshape(1, 4, GRID, GRID)
    expected = F.grid_sample(picture, 2 * bag.positions[:, None, :, 1:] - 1, align_corners=True)[:, :, 0].mT
    assert_close(layer(layer.places(bag)), expected)


def test_training_moves_each_position_uniformly_by_up_to_half_a_cell():
    layer, keys = FuzzyPositions(4).train(), torch.tensor([1, 2], dtype=torch.int32)
    moves = layer.places(Bag(None, None, torch.full((2, 1000, 3), 0.5), keys)) - (GRID - 1) / 2
    assert kstest(moves.flatten(), "uniform", (-0.5, 1)).pvalue > 0.01
    assert np.abs(np.corrcoef(moves.mT.flatten(0, 1)) - np.eye(4)).max() < 0.1  # between axes, and between bags
    edges = layer.places(Bag(None, None, torch.tensor([0.0, 0, 1]).expand(2, 100, 3), keys))
    assert (edges.min(), edges.max()) == (0, GRID - 1)


def test_z_order_finishes_each_quadrant_and_each_slide_before_the_next():
    grid = np.array([(x, y) for y in range(4) for x in range(4)])
    bag = batch([join_slides([(np.zeros((16, DIM)), grid)] * 2)], extra=2)
    curve = [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15]
    assert z_order(bag)[0].tolist() == [*curve, *(16 + it for it in curve), 32, 33]


@pytest.mark.parametrize("similarity", ["cosine", "tome"])
def test_a_bag_is_halved_rounding_up(similarity):
    bag = batch(random_patients(1, 8, 9, 35))
    merged = network_of({"model": "pathohr", "similarity": similarity}).encoder(bag, lambda it: it).bag
    assert torch.equal(merged.mask, torch.arange(20) < torch.tensor([1, 4, 5, 18])[:, None])


def test_a_window_of_one_patch_counts_as_one_patch_in_the_cls_readout():
    bag = batch(random_patients(17))
    attention = network_of({"model": "pathohr", "readout": "cls"}).attention(bag)
    assert attention[0, z_order(bag)[0, -1]].item() == pytest.approx(1 / 17)


def test_without_positions_coordinates_are_not_read():
    network, bag = network_of({"model": "pathohr", "positions": False}), batch(random_patients(30))
    assert_close(network(bag._replace(positions=torch.zeros_like(bag.positions))), network(bag))


def test_training_on_a_large_bag_keeps_few_intermediate_values(monkeypatch):
    network, bag = network_of({"model": "pathohr"}).train(), batch(random_patients(400))

    def kept():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda it: sizes.append(it.numel()), lambda _: None):
            network(bag)
        return sum(sizes)

    whole = kept()
    monkeypatch.setitem(aggregator.PATCHES_AT_ONCE, "cpu", 20)
    assert kept() < whole / 10


@VMAP_FALLBACK
@pytest.mark.parametrize("folds", [[0], [0, 1]])
def test_fits_train_alike_in_parts_alone_or_stacked(folds, monkeypatch):
    cohort, settings = Cohort(planted().patients[:60], planted().rows[:60]), {"model": "pathohr", "epochs": 1}
    whole = fit(cohort, settings | {"learning_rate": 1e-3}, TASKS["regression"])[0]
    monkeypatch.setitem(aggregator.PATCHES_AT_ONCE, "cpu", 24)
    in_parts = fit(cohort, settings | {"learning_rate": 1e-3}, TASKS["regression"], folds)[0]
    np.testing.assert_allclose(in_parts.outputs, whole.outputs, atol=2e-4)


@pytest.mark.parametrize("similarity", SIMILARITIES)
def test_each_similarity_finds_a_censored_survival_signal_and_none_in_noise(similarity):
    settings = {"model": "pathohr", "similarity": similarity, "loss": "cox"}
    assert 0.2 < 1 - planted().rows["event"].to_numpy().mean() < 0.5
    assert score(planted(), settings, Survival()) > 0.72
    assert score(planted(signal=False), settings, Survival()) == pytest.approx(0.5, abs=0.1)


def test_pathohr_finds_a_signal_in_the_arrangement_and_attmil_cannot():
    """Every patient has eight patches of each of two kinds: in two blocks, or mingled as on a chessboard."""
    rng, grid = np.random.default_rng(0), np.array([(x, y) for y in range(4) for x in range(4)])
    mingled, patients = rng.random(300) < 0.5, []
    for own in mingled:
        kinds = grid.sum(axis=1) % 2 if own else grid[:, rng.integers(2)] // 2
        vectors = rng.normal(size=(16, DIM)) + 4 * (kinds ^ rng.integers(2))[:, None]
        stored = rng.permutation(16)
        patients.append(join_slides([(vectors[stored].astype(np.float16), grid[stored])]))
    cohort, task = Cohort(patients, pa.table({"severity": 1.0 * mingled})), TASKS["classification"]
    settings = {"epochs": 12}
    assert score(cohort, settings | {"model": "pathohr"}, task) > 0.95
    assert score(cohort, settings | {"model": "attmil"}, task) == pytest.approx(0.5, abs=0.12)
    assert score(cohort, settings | {"model": "pathohr", "positions": False}, task) == pytest.approx(0.5, abs=0.12)
