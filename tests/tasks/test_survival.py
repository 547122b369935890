import re

import duckdb
import lifelines
import numpy as np
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sksurv import metrics
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.linear_model.coxph import BreslowEstimator, CoxPHOptimizer
from sksurv.util import Surv

from slidelake.errors import InputError
from slidelake.tasks.classification import Classification
from slidelake.tasks.survival import Survival
from tests.metrics.resamples import censored_just_later
from tests.models import cohorts
from tests.tasks.common import assert_constant_is_best, decoded, loss_of, metrics_of

RNG = np.random.default_rng(0)
RISK = RNG.normal(size=120)
DEATH, LOSS = np.ceil(RNG.exponential(20 * np.exp(-RISK))), np.ceil(RNG.exponential(40, 120))  # with ties
TIME, EVENT = np.minimum(DEATH, LOSS), DEATH <= LOSS
TARGETS, OUTCOMES = np.column_stack([TIME, EVENT]), Surv.from_arrays(EVENT, TIME)


def read(time, event, **settings):
    return Survival(**settings).read(pa.table({"time": time, "event": event}))


@pytest.mark.parametrize("event", [[1, 0, None], [True, False, None], [1.0, 0.0, np.nan]])
def test_events_are_0_and_1_or_true_and_false(event):
    labelled = read([1, 2, 3], event)
    assert labelled.targets[:2].tolist() == [[1, 1], [2, 0]]
    assert labelled.left_out == [None, None, "no event status"]


@pytest.mark.parametrize(
    ("values", "meant"),
    [
        (["0:LIVING", "1:DECEASED"], [0, 1]),
        (["Alive", "Dead", "Not Reported", "'--", "[Discrepancy]"], [0, 1, None, None, None]),
        (["Recurrence free", "Recurrence"], [0, 1]),
        (["0:ALIVE OR DEAD TUMOR FREE", "1:DEAD WITH TUMOR"], [0, 1]),
        (["didn't", "died"], [0, 1]),
        (["yes", "no"], [1, 0]),
        (["1", "0"], [1, 0]),
        ([1, 2], [0, 1]),
    ],
)
def test_other_events_are_refused_with_sql_that_recodes_them(values, meant):
    with pytest.raises(InputError, match="must be 0/1 or true/false") as refusal:
        read([1] * len(values), values)
    remedy = re.search("`(CASE .* AS event)`", str(refusal.value))[1]
    recoded = duckdb.connect().from_arrow(pa.table({"YOUR_COLUMN": values})).select(remedy)
    assert [event for (event,) in recoded.fetchall()] == meant


def test_unusable_times_are_left_out_by_reason():
    left_out = read([None, np.nan, 0, -3, 2], [1] * 5).left_out
    assert left_out == ["no time", "no time", "time is not positive", "time is not positive", None]


def test_times_as_text_are_refused():
    with pytest.raises(InputError, match=r"TRY_CAST\(... AS DOUBLE\) AS time"):
        read(["12", "[Not Available]"], [1, 0])


def test_the_number_of_events_is_stated_and_too_few_are_refused():
    assert Survival().describe(TARGETS).startswith(f"{EVENT.sum()} events and {(~EVENT).sum()} censored")
    with pytest.raises(InputError, match=r"4 events.*inverted"):
        Survival().strata(np.column_stack([TIME, np.arange(120) < 4]))


def test_reported_times_are_the_quartiles_of_the_events_unless_given():
    assert read([1, 2, 3, 4, 5, 99], [1, 1, 1, 1, 1, 0]).task.times == (2, 3, 4)
    assert read(TIME, EVENT, times=[60, 12]).task.times == (12, 60)


@pytest.mark.parametrize("horizon", [5, 20, 45])
def test_at_a_horizon_the_censored_are_allowed_for_and_the_risk_is_kaplan_meiers(horizon):
    labelled = read(TIME, EVENT, horizon=horizon)
    task, targets = labelled.task, labelled.targets
    risk = 1 - lifelines.KaplanMeierFitter().fit(TIME, EVENT).predict(horizon)
    assert labelled.left_out == [None] * 120
    assert f"{risk:.1%} have an event by then" in task.describe(targets)
    encoded = task.encode(targets, task.calibrate(targets))
    assert softmax(task.constant(encoded))[1] == pytest.approx(risk, abs=0.005)  # what training aims at
    columns = decoded(task, targets, np.column_stack([0 * RISK, RISK]))
    chances, outcomes = columns["prediction"], censored_just_later(TIME, EVENT)
    found = metrics_of(task, targets, columns)
    assert found["auroc"] == pytest.approx(metrics.cumulative_dynamic_auc(outcomes, outcomes, RISK, horizon)[0][0])
    assert found["brier"] == pytest.approx(metrics.brier_score(outcomes, outcomes, 1 - chances, horizon)[1][0])
    assert [target is None for target in task.rows(targets, columns)["target"]] == list(~EVENT & (horizon > TIME))


def test_short_follow_up_does_not_look_like_risk_in_training():
    random, brief = np.random.default_rng(0), np.arange(4000) < 2000
    death, loss = random.exponential(200, 4000), random.uniform(1, np.where(brief, 40, 200))
    labelled = read(np.minimum(death, loss), death <= loss, horizon=60)
    risk = labelled.task.encode(labelled.targets, labelled.task.calibrate(labelled.targets))[:, 1]
    assert [risk[brief].mean(), risk[~brief].mean()] == pytest.approx([1 - np.exp(-0.3)] * 2, abs=0.02)


def test_a_horizon_beyond_the_follow_up_is_refused():
    labelled = read(TIME, EVENT, horizon=1826)
    with pytest.raises(InputError, match="Give the horizon in the unit of time"):
        labelled.task.strata(labelled.targets)


def test_the_papers_way_drops_those_censored_before_the_horizon():
    labelled = read([10, 60, 61, 60, 90, 59], [1, 1, 1, 0, 0, 0], horizon=60, loss="mse", censored="drop")
    assert labelled.task == Classification(classes=["no_event", "event"], loss="mse")
    assert labelled.targets[:5, 0].tolist() == [1, 1, 0, 0, 0]
    assert labelled.left_out == [*[None] * 5, "censored before the horizon"]


@pytest.mark.parametrize("task", [Survival(), Survival(horizon=60)])
def test_the_task_survives_being_saved(task):
    assert Survival.model_validate_json(task.model_dump_json()) == task


@pytest.mark.parametrize("settings", [{"horizon": 5, "loss": "cox"}, {"loss": "mse"}])
def test_the_loss_must_suit_the_form(settings):
    with pytest.raises(InputError, match="a horizon, the loss is"):
        Survival.parse(settings, source="study")


def test_the_cox_loss_is_breslows_partial_likelihood():
    task = Survival(loss="cox")
    reference = CoxPHOptimizer(RISK[:, None], EVENT, TIME, alpha=np.zeros(1), ties="breslow")
    encoded = task.encode(TARGETS, task.calibrate(TARGETS))
    assert loss_of(task, 0.7 * RISK[:, None], encoded).item() == pytest.approx(
        reference.nlog_likelihood(np.array([0.7]))
    )
    coefficient = torch.tensor(CoxPHSurvivalAnalysis().fit(RISK[:, None], OUTCOMES).coef_, requires_grad=True)
    loss_of(task, torch.tensor(RISK[:, None]) * coefficient, encoded).backward()
    assert coefficient.grad.abs() < 1e-6


def test_a_cox_batch_without_events_teaches_nothing():
    outputs = torch.tensor(RISK[:5, None], requires_grad=True)
    loss = loss_of(Survival(loss="cox"), outputs, np.column_stack([np.arange(5), np.zeros(5)]))
    loss.backward()
    assert loss == 0
    assert not outputs.grad.any()


def test_cox_chances_use_breslows_baseline():
    task = Survival(loss="cox", times=[5, 12.5])
    curves = BreslowEstimator().fit(RISK, EVENT, TIME).get_survival_function(RISK)
    assert_allclose(decoded(task, TARGETS, RISK[:, None])["probabilities"], [1 - it([5, 12.5]) for it in curves])


def test_the_hazard_loss_is_the_likelihood_of_each_patients_course():
    task, outputs, ends = Survival(intervals=3), RNG.normal(size=(120, 3)), [4, 10, 30]
    likelihoods = []
    for time, event, hazards in zip(TIME, EVENT, expit(outputs), strict=True):
        likelihood = 1
        for start, end, hazard in zip([0, *ends], ends, hazards, strict=False):
            if time > end:
                likelihood *= 1 - hazard
            elif time > start:
                likelihood *= hazard if event else (1 - hazard) ** ((time - start) / (end - start))
        likelihoods.append(likelihood)
    encoded = task.encode(TARGETS, {"ends": ends})
    assert loss_of(task, outputs, encoded).item() == pytest.approx(-np.log(likelihoods).mean())
    assert_constant_is_best(task, encoded)


def test_with_an_interval_per_time_the_trivial_hazards_are_kaplan_meiers():
    ends = np.unique(TIME)[:-1].tolist()
    task = Survival(intervals=len(ends), times=ends)
    outputs = task.constant(task.encode(TARGETS, {"ends": ends}))[None]
    found = task.decode(outputs, {"ends": ends, "median_risk": 0})["probabilities"][0]
    assert_allclose(1 - found, lifelines.KaplanMeierFitter().fit(TIME, EVENT).predict(ends), atol=2e-3)


def test_more_intervals_than_event_times_still_give_rising_chances():
    task, targets = Survival(intervals=10, times=[0.5, 1, 1.5, 2, 9]), np.array([[1, 1], [1, 1], [2, 1], [3, 0.0]])
    outputs = np.tile(task.constant(task.encode(targets, task.calibrate(targets))), (4, 1))
    chances = decoded(task, targets, outputs)["probabilities"][0]
    assert (np.diff(chances) >= 0).all()
    assert chances[[1, 3]] == pytest.approx([0.5, 0.75], abs=0.01)


@pytest.mark.parametrize("loss", Survival.losses)
def test_metrics(loss):
    task = Survival(loss=loss, times=[5, 20])
    columns = decoded(task, TARGETS, np.tile(RISK[:, None] - 1, task.width))
    high, chances = np.median(RISK) < RISK, columns["probabilities"]
    found, outcomes = metrics_of(task, TARGETS, columns), censored_just_later(TIME, EVENT)
    assert found["c_index"] == pytest.approx(metrics.concordance_index_censored(EVENT, TIME, RISK)[0])
    assert found["c_index_uno"] == pytest.approx(metrics.concordance_index_ipcw(outcomes, outcomes, RISK, tau=20)[0])
    assert found["hazard_ratio"] > 1
    aucs = metrics.cumulative_dynamic_auc(outcomes, outcomes, RISK, [5, 20])[0]
    assert_allclose([found["auc_at_5"], found["auc_at_20"]], aucs)
    briers = metrics.brier_score(outcomes, outcomes, 1 - chances, [5, 20])[1]
    assert_allclose([found["brier_at_5"], found["brier_at_20"]], briers)
    assert np.array_equal(task.rows(TARGETS, columns)["predicted_class"] == "high risk", high)


def test_what_follow_up_cannot_tell_is_undefined():
    task = Survival(loss="cox", times=[0.5, 999])
    found = metrics_of(task, TARGETS, decoded(task, TARGETS, RISK[:, None]))
    assert np.isnan([found["auc_at_0.5"], found["auc_at_999"], found["brier_at_999"]]).all()


@pytest.mark.parametrize("loss", Survival.losses)
def test_the_baseline_and_the_risk_groups_come_from_training_patients_alone(loss):
    task, sides = Survival(loss=loss, times=[5]), {"train": np.arange(60), "validation": np.arange(60, 80)}
    calibration, outputs = task.calibrate(TARGETS[:80]), np.tile(RISK[:, None], task.width)
    scrambled = np.vstack([TARGETS[:60], TARGETS[:60]]), np.vstack([outputs[:60], outputs[60:] + 5])
    assert task.finish(calibration, *scrambled, **sides) == task.finish(calibration, TARGETS, outputs, **sides)


@pytest.mark.parametrize("loss", Survival.losses)
def test_risk_is_the_log_hazard_ratio_to_the_median_patient_whatever_the_baseline(loss):
    task = Survival(loss=loss, times=[5])
    for baseline in RNG.uniform(0.1, 1, (2, task.width)):
        hazards = np.exp(RISK[:, None]) * baseline
        outputs = np.log(hazards if loss == "cox" else np.expm1(hazards))
        assert_allclose(decoded(task, TARGETS, outputs)["prediction"], RISK - np.median(RISK), atol=1e-9)
        assert not decoded(task, TARGETS, np.tile(outputs[0], (120, 1)))["prediction"].any()


@pytest.mark.parametrize("loss", Classification.losses)
def test_the_horizon_form_is_learned_with_either_loss(loss):
    assert cohorts.score(cohorts.planted(), {}, Survival(horizon=0.7, loss=loss)) > 0.8
