import pytest

import slidelake
from benchmarks.predict import HRD, compose_slides, import_tcga, judge_composed, judge_tcga, train_on_composed

pytestmark = pytest.mark.ray


def test_intervals_cover_held_out_patients_and_few_are_flagged(real_data, shared_ray, tmp_path):
    lake = slidelake.open(tmp_path / "lake")
    import_tcga(lake, real_data, tmp_path, "brca")
    lake.run(HRD)
    found = judge_tcga(lake, "brca-held-out")
    assert found["labelled"] > 300
    assert 0.85 <= found["coverage"] <= 0.95  # three standard errors
    assert found["recall"] == pytest.approx(found["specificity"], abs=0.15)  # two standard errors, with 53 positive
    assert found["flagged"] <= 0.05


def test_the_malignant_share_and_tiles_are_found_in_unseen_real_tissue(real_data, shared_ray, tmp_path):
    lake, truth = slidelake.open(tmp_path / "lake"), compose_slides(real_data, tmp_path)
    train_on_composed(lake, tmp_path)
    scores = lake.predict("composed", tmp_path / "test", configuration="resnet18 attmil", out=tmp_path / "out")
    assert scores["trained_on"].to_pylist() == [False] * 20
    found = judge_composed(scores, tmp_path / "out", truth)
    assert found["r"] >= 0.7
    assert found["score_auroc"] >= 0.8
