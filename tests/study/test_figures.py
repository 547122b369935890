"""Each figure's stated number, computed again from the lines and dots that it draws."""

import re

import numpy as np
import pytest
from matplotlib.figure import Figure
from sksurv.compare import compare_survival
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv

import slidelake
from slidelake.data.store.store import Store
from slidelake.reports import comparisons, figures, prediction_plots
from slidelake.reports.results import Results
from slidelake.runtime.connection import Resources
from slidelake.workflows.study.run_study import run_study
from slidelake.workflows.study.study_file import load_study
from tests.study.cohorts import add_cohort

WEAK = "HRD + 12 * (right(patient, 2)::INT * 7 % 6)"
TIMES = f"160 - ({WEAK}) AS time, OS_STATUS = '1:DECEASED' AS event"
MIL = {"extractor": "a", "width": 8, "epochs": 1, "batch_size": 16, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("figures")
    lake = slidelake.open(folder / "lake", ray=False)
    add_cohort(lake, folder, "home", count=50)
    add_cohort(lake, folder, "away", count=20, seed=1)
    return lake


@pytest.fixture(autouse=True)
def kept_axes(monkeypatch):
    """In place of each picture: what it states, and the axes that were painted."""

    def figure(title, subtitle, plot, *data, **labels):
        axes = Figure().add_subplot()
        plot(axes, *data, **labels)
        return subtitle, axes

    monkeypatch.setattr(figures, "figure", figure)
    monkeypatch.setattr("slidelake.training.linear_head._STRENGTHS", np.array([0.1]))  # the search takes seconds


def run(lake, task, target, **changes):
    query = f"SELECT cohort, patient, {target} FROM labels WHERE cohort = "
    study = {"name": "s", "patients": query + "'home'", "external": {"away": query + "'away'"}, "task": task}
    study |= {"grid": MIL, "folds": 3, "seeds": [0, 1], "resamples": 100} | changes
    store = Store(lake.uri)
    return Results(store, run_study(store, load_study(study), Resources(ray=False, cpus=1), skip_failed=False))


def drawn(results):
    return [
        (test_set, *figure) for test_set in results.test_sets for figure in prediction_plots.plots(results, test_set)
    ]


def stated(text):
    return pytest.approx(float(re.search(r"\d+\.?\d*", text)[0]), rel=2e-3, abs=6e-4)


def areas(axes):
    return {line.get_label(): np.trapezoid(line.get_ydata(), line.get_xdata()) for line in axes.lines[1:]}


@pytest.mark.parametrize(
    ("task", "target", "changes"),
    [
        ({"kind": "regression", "thresholds": ["tertiles"]}, f"{WEAK} AS target", {}),
        ({"kind": "regression", "thresholds": ["<45"]}, f"{WEAK} AS target", {"folds": 10, "seeds": [0]}),
        ("classification", f"{WEAK} > 60 AS target", {}),
        ({"kind": "survival", "horizon": 100}, TIMES, {}),
    ],
)
def test_areas_under_roc_curves_and_errors_of_dots(lake, task, target, changes):
    results, curves = run(lake, task, target, **changes), 0
    for test_set, subtitle, axes in drawn(results):
        if subtitle.startswith("RMSE"):
            assert np.sqrt(np.mean(np.subtract(*axes.lines[1].get_data()) ** 2)) == stated(subtitle)
            continue
        for label, area in areas(axes).items():
            name, _, number = label.rpartition(": ")
            assert area == stated(number)
            assert area == pytest.approx(results.value(test_set, name, results.main), abs=1e-6)
            curves += 1
    assert curves == 4


def test_the_mean_area_of_several_classes(lake):
    target = f"'_invasive_carcinoma_of_no_special_type_grade_' || least(({WEAK})::INT // 35, 2) AS target"
    figures_drawn = drawn(run(lake, "classification", target))
    assert len(figures_drawn) == 2
    for _, subtitle, axes in figures_drawn:
        assert [label[-7:] for label in axes.get_legend_handles_labels()[1]] == ["grade_0", "grade_1", "grade_2"]
        assert np.mean(list(areas(axes).values())) == stated(subtitle)


def test_kaplan_meier_curves_are_of_the_patients_behind_the_hazard_ratio_and_p(lake):
    results = run(lake, "survival", TIMES)
    for (test_set, subtitle, axes), name in zip(drawn(results), ["a attmil", "a linear"] * 2, strict=True):
        rows = results.predictions(test_set, name)
        time, event = rows["time"].to_numpy(), rows["event"].to_numpy()
        high = rows["predicted_class"].to_numpy() == "high risk"
        assert len(rows) == {"test": 2 * 50, "away": 20}[test_set.split]
        for line, group in zip(axes.lines, (~high, high), strict=True):
            times, survival = kaplan_meier_estimator(event[group], time[group])
            np.testing.assert_allclose(line.get_xydata()[1:], np.column_stack([times, survival]))
        table = compare_survival(Surv.from_arrays(event, time), high, return_stats=True)[2]
        low_rate, high_rate = table["observed"] / table["expected"]
        assert high_rate / low_rate == stated(subtitle)
        low, high, p = map(float, re.search(r"\((\S+) to (\S+)\), log-rank p (\S+)", subtitle).groups())
        assert (p < 0.05) == (not low <= 1 <= high)


def test_a_line_over_bag_sizes_shows_the_tables_values(lake):
    grid = MIL | {"bag_size": [3, 6], "sampling": "random"}
    results = run(lake, "regression", f"{WEAK} AS target", grid=grid, seeds=[0])
    for test_set, (_, axes) in zip(results.test_sets, comparisons.bags(results), strict=True):
        expected = [results.value(test_set, f"a attmil bag_size={size}", "pearson") for size in (3, 6)]
        np.testing.assert_allclose(axes.lines[0].get_ydata(), expected)
