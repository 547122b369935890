"""Stored fits are reused for as long as `TRAINING_VERSION` stays, so the same study must go on giving the same outputs.

Where a change is meant to alter them, raise the version and run `python -m tests.training.test_version`.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from slidelake.tasks.classification import Classification
from slidelake.tasks.regression import Regression
from slidelake.tasks.survival import Survival
from slidelake.training.fits import TRAINING_VERSION
from tests.models import cohorts

RECORDED = Path(__file__).with_name("outputs.json")
SAMPLED = {"bag_size": 5, "evaluation_bags": 2}
CASES = {
    "attmil, weighted": (Regression(loss="weighted_mse"), SAMPLED | {"dropout": 0.2}),
    "attmil, merged": (Regression(), {"merge": True}),
    "sure": (Classification(), SAMPLED | {"model": "sure", "sampling": "clustered_random"}),
    "pathohr": (Survival(), {"model": "pathohr"}),
    "tangle, Cox": (Survival(loss="cox"), SAMPLED | {"model": "tangle", "sampling": "random"}),
    "tangle, pretrained": (Regression(), {"model": "tangle", "pretrain": True, "probe": True, "pretraining_epochs": 1}),
    "linear, horizon": (Survival(horizon=0.7), {"model": "linear"}),
}


def outputs_of(case):
    task, settings = CASES[case]
    whole = cohorts.planted()
    cohort = cohorts.Cohort(whole.patients[:60], whole.rows[:60])
    (fit,) = cohorts.fit(cohort, {"epochs": 2, "batch_size": 8} | settings, task)
    if task.loss == "cox":  # only rounding decides its offset, in each epoch
        return np.diff(fit.outputs[-5:, 0])
    return np.concatenate([fit.outputs[-3:, -1], fit.impartial[:2, -1]])


@cohorts.VMAP_FALLBACK
@pytest.mark.parametrize("case", CASES)
def test_this_version_gives_the_outputs_that_it_gave(case):
    recorded = json.loads(RECORDED.read_text())
    assert recorded["version"] == TRAINING_VERSION
    np.testing.assert_allclose(outputs_of(case), recorded[case], atol=1e-3, err_msg=__doc__)


if __name__ == "__main__":
    recorded = json.loads(RECORDED.read_text())
    version = recorded.pop("version")
    kept = recorded if version == TRAINING_VERSION else {}  # under the same version, only new cases are added
    found = {case: kept.get(case) or outputs_of(case).round(5).tolist() for case in CASES}
    lines = (f" {json.dumps(name)}: {values}" for name, values in ({"version": TRAINING_VERSION} | found).items())
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
