import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from slidelake.models.bag import Bag, Patches
from slidelake.training.pretraining import effective_rank, half, info_nce
from tests.models.cohorts import TASKS, VMAP_FALLBACK, Cohort, fit, planted, score
from tests.models.threads import one_thread  # noqa: F401

INTRA = {"pretrain": True, "pretraining_epochs": 2, "pretraining_batch_size": 32, "pretraining_bag_size": 12}
TASK = TASKS["regression"]


def body(trained):
    return {name: it for name, it in trained.state.items() if not name.startswith("head.")}


def test_info_nce_is_symmetric_cross_entropy_over_the_real_patients():
    torch.manual_seed(0)
    first, second = torch.randn(2, 1, 7, 5, dtype=torch.float64)
    logits = F.cosine_similarity(first[0, :5, None], second[0, None, :5], dim=-1) / 0.01
    expected = (F.cross_entropy(logits, torch.arange(5)) + F.cross_entropy(logits.T, torch.arange(5))) / 2
    assert_close(info_nce(first, second, (torch.arange(7)[None] < 5).double() / 5)[0], expected)


def test_a_view_is_a_random_half_of_the_real_patches_with_their_positions():
    lengths, numbers = torch.tensor([1, 2, 7, 40]), torch.arange(40.0).expand(1, 4, 40)[..., None]
    keys = torch.arange(4, dtype=torch.int32)[None]
    bag = Bag(numbers, numbers[..., 0] < lengths[:, None], numbers.expand(-1, -1, -1, 3), keys)
    view = half(bag, 0)
    assert view.mask.sum(-1).tolist() == [[1, 1, 4, 20]]
    assert torch.equal(view.features[..., 0], view.positions[..., 2])
    for patches, mask, length in zip(view.features[0, ..., 0], view.mask[0], lengths, strict=True):
        assert (patches[mask].diff() > 0).all()
        assert patches[mask].max() < length
    assert not torch.equal(view.features[0, 3], half(bag, 1).features[0, 3])


def test_effective_rank_counts_equal_directions_and_sees_collapse():
    assert effective_rank(torch.eye(6)[:4]).item() == pytest.approx(4)
    assert effective_rank(torch.ones(9, 6)).item() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("model", ["tangle", "pathohr"])
@pytest.mark.parametrize(("objective", "probe"), [("infonce", False), ("infonce", True), ("masked", True)])
def test_a_pretrained_model_learns_the_signal(model, objective, probe):
    assert score(planted(), INTRA | {"model": model, "objective": objective, "probe": probe}, TASK) > 0.8


@pytest.mark.parametrize("objective", ["infonce", "masked"])
def test_pretraining_lowers_its_loss(objective):
    settings = {"model": "tangle", "width": 64, "objective": objective, "pretraining_epochs": 25, "probe": True}
    losses = fit(planted(), INTRA | settings, TASK)[0].curves["pretraining_loss"]
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:5])


def test_pretraining_sees_neither_targets_nor_other_patients():
    cohort, settings = planted(), INTRA | {"model": "pathohr", "probe": True}
    own = len(cohort.split().train)
    others = [Patches(-it.vectors, it.positions) for it in cohort.patients[own:]]
    changed = Cohort([*cohort.patients[:own], *others], planted(signal=False).rows)
    (first,), (second,) = fit(cohort, settings, TASK), fit(changed, settings, TASK)
    assert_close(body(first), body(second), rtol=0, atol=0)
    assert "training_loss" not in first.curves  # a probe leaves the encoder as pretrained


def test_fine_tuning_starts_from_the_pretrained_weights():
    still = {"model": "tangle", "epochs": 1, "learning_rate": 1e-9}
    probed, tuned, fresh = (fit(planted(), still | it, TASK)[0] for it in (INTRA | {"probe": True}, INTRA, {}))
    assert_close(body(tuned), body(probed), rtol=0, atol=1e-7)
    assert max((body(fresh)[name] - it).abs().max() for name, it in body(probed).items()) > 1e-5


@VMAP_FALLBACK
def test_stacked_pretraining_equals_lone_pretraining():
    settings = INTRA | {"model": "pathohr", "epochs": 1, "learning_rate": 1e-3}
    stacked, (alone,) = fit(planted(), settings, TASK, folds=(0, 1))[1], fit(planted(), settings, TASK, folds=[1])
    for name in ("pretraining_loss", "effective_rank"):
        np.testing.assert_allclose(stacked.curves[name], alone.curves[name], rtol=1e-3)
    np.testing.assert_allclose(stacked.outputs, alone.outputs, atol=2e-4)
