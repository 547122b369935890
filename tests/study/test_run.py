import shutil

import lance
import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

import slidelake
from slidelake.data.sql.session import Session
from slidelake.data.store.runs import finished_fits
from slidelake.data.store.store import Store
from slidelake.errors import InputError
from slidelake.reports.results import Results
from slidelake.reports.study_page import study_page
from slidelake.runtime.connection import Resources
from slidelake.tasks.metrics import bounds
from slidelake.workflows.study import fit_plan, scoring, trainer
from slidelake.workflows.study.population import resolve_populations
from slidelake.workflows.study.run_study import run_study
from slidelake.workflows.study.study_file import load_study
from tests.study.cohorts import add_cohort, write_vectors

HOME, AWAY = (f"SELECT cohort, patient, HRD AS target FROM labels WHERE cohort = '{name}'" for name in ("home", "away"))
QUICK = {"extractor": "a", "width": 8, "epochs": 2, "batch_size": 8, "learning_rate": 0.02}
LINEAR = {"extractor": "a", "model": "linear"}
STUDY = {"name": "s", "patients": HOME, "task": {"kind": "regression", "thresholds": [">42"]}, "grid": LINEAR}
STUDY |= {"folds": 2, "resamples": 100}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cohorts")
    lake = slidelake.open(folder / "lake", ray=False)
    add_cohort(lake, folder, "home", extractors=("a", "b"))
    add_cohort(lake, folder, "away", count=12, seed=1)
    return folder / "lake"


@pytest.fixture
def lake(template, tmp_path):
    return slidelake.open(shutil.copytree(template, tmp_path / "lake"), ray=False)


def run(lake, **changes):
    """Without the report and MLflow. A change to None takes the key out."""
    study = load_study({key: value for key, value in (STUDY | changes).items() if value is not None})
    return run_study(Store(lake.uri), study, Resources(ray=False), skip_failed=False)


def described(finished):
    return finished.record["populations"]["s"]


def test_stored_metrics_are_those_of_the_stored_predictions(lake):
    run(lake, grid=QUICK | {"width": [4, 8]}, seeds=[0, 1], external={"away": AWAY})
    rows = lake.sql("""SELECT configuration, split, list(target > 42), list(prediction) FROM predictions
        GROUP BY configuration, split, seed, fold""").fetchall()
    areas = {}
    for name, split, positive, scores in rows:
        assert len(scores) == {"test": 20, "away": 12}[split]
        areas.setdefault((name, split), []).append(roc_auc_score(positive, scores))
    board = lake.query("leaderboard", study="s").project("configuration, split, value, low, high").fetchall()
    assert {name for name, *_ in board} == {"a attmil width=4", "a attmil width=8", "a linear", "selected", "trivial"}
    for name, split, value, low, high in board:
        assert value == pytest.approx(np.mean(areas[name, split]))
        assert split == "away" or low <= value <= high
    assert set(areas["trivial", "test"]) == {0.5}
    assert min(areas["a linear", "test"]) > 0.9
    differences = "SELECT configuration, split, versus, value FROM metrics WHERE scope = 'difference' AND metric = $m"
    for name, split, versus, value in lake.sql(differences, m="auroc_gt42").fetchall():
        assert value == pytest.approx(np.mean(areas[name, split]) - np.mean(areas[versus, split]))


def test_selected_follows_inner_validation_fold_by_fold(lake, monkeypatch):
    seen, score = [], scoring.score
    monkeypatch.setattr(scoring, "score", lambda *given: seen.extend(score(*given)) or seen)
    run(lake, grid=QUICK | {"learning_rate": [1e-6, 0.05]}, task="regression")
    slow, quick, _, selected, _ = seen
    for chosen, *rivals in zip(selected.fits, slow.fits, quick.fits, strict=True):
        assert chosen.validation == max(fit.validation for fit in rivals) > min(fit.validation for fit in rivals)


def test_a_stopped_study_resumes_and_a_finished_one_does_nothing(lake, monkeypatch):
    trained, train, grid = [], trainer.train, QUICK | {"width": [4, 8]}

    def counting(splits, *arguments, **options):
        if len(trained) == 2 and not counting.stopped:
            counting.stopped = True
            raise KeyboardInterrupt
        trained.extend(splits)
        return train(splits, *arguments, **options)

    counting.stopped = False
    monkeypatch.setattr(trainer, "train", counting)
    with pytest.raises(KeyboardInterrupt):
        run(lake, grid=grid)
    forecast = lake.dry_run(STUDY | {"grid": grid})
    assert (forecast.fits, forecast.finished_fits) == (6, 2)
    assert run(lake, grid=grid).id == run(lake, grid=grid).id
    assert len(trained) == 6


def test_changed_data_or_settings_never_reuse_a_fit(lake, tmp_path):
    def new_fits(**changes):
        before = finished_fits(Store(lake.uri))
        return len(set(run(lake, **changes).record["fits"]) - before)

    assert new_fits() == 2
    assert new_fits(name="renamed", resamples=101) == 0
    assert new_fits(seeds=[0, 1]) == 2
    assert new_fits(patients=HOME.replace("HRD", "HRD + (patient = 'home-03')::INT")) == 2
    assert new_fits(patches="x > 0") == 2
    write_vectors(tmp_path / "new" / "home-05.parquet", np.ones((3, 8), np.float16))
    lake.import_features("home", tmp_path / "new", extractor="a", replace=True)
    assert new_fits() == 2
    assert lake.sql("SELECT count(*) FROM predictions WHERE study = 's' AND model = 'linear'").fetchall()[0] == (40,)


def test_scoring_in_another_way_trains_nothing(lake, monkeypatch):
    def stored():
        return lake.sql("SELECT prediction FROM predictions WHERE split = 'away' ORDER BY model, patient").fetchall()

    study = {"grid": QUICK | {"bag_size": 6, "clusters": 3}, "external": {"away": AWAY}}
    run(lake, **study)
    with_training = stored()
    monkeypatch.setattr(trainer, "train", lambda *_, **__: pytest.fail("a fit was trained again"))
    monkeypatch.setattr(fit_plan, "code_version", lambda: "with another comment")
    task = {"kind": "regression", "thresholds": ["<20", "median"], "sensitivity": 0.8}
    assert run(lake, **study | {"task": task}).record["main_metric"] == "auroc_lt20"
    run(lake, **study | {"external": {"away": f"{AWAY} AND patient < 'away-05'"}})
    assert len(stored()) == 3 * 5
    lance.dataset(Store(lake.uri)["fits"].uri).delete("checkpoint IS NULL")  # the external sets' outputs
    run(lake, **study)
    np.testing.assert_allclose(stored(), with_training, atol=1e-3)


def test_another_version_of_the_training_code_trains_again(lake, monkeypatch):
    before = run(lake).record["fits"]
    monkeypatch.setattr(fit_plan, "TRAINING_VERSION", fit_plan.TRAINING_VERSION + 1)
    monkeypatch.setattr(fit_plan, "code_version", lambda: "the next")
    assert set(run(lake).record["fits"]).isdisjoint(before)


def test_clusters_are_kept_and_redone_only_for_a_patient_whose_slides_change(lake, tmp_path):
    grid, stored = QUICK | {"bag_size": 6, "clusters": 3, "epochs": 1}, Store(lake.uri)["clusters"]
    run(lake, grid=grid)
    assert lake.sql("""SELECT count(*), count(cluster), max(cluster) FROM patches LEFT JOIN clusters
        USING (cohort, patient, slide, extractor, patch) WHERE cohort = 'home' AND extractor = 'a'""").fetchall()[0][
        1:
    ] == (
        lake.sql("SELECT sum(patches) FROM embedded WHERE cohort = 'home' AND extractor = 'a'").fetchall()[0][0],
        2,
    )
    write_vectors(tmp_path / "new" / "home-05 again.parquet", np.eye(8, dtype=np.float16))
    lake.import_features("home", tmp_path / "new", extractor="a", patient_regex=r"home-\d+")
    run(lake, grid=grid | {"bag_size": 7})
    assert stored.read(["slide"]).num_rows == 40 + 2
    assert lake.sql("SELECT count(DISTINCT slide), count(*) - count(DISTINCT (slide, patch)) FROM clusters").fetchall()[
        0
    ] == (41, 0)


def test_everyone_left_out_is_counted_and_extractors_share_their_patients(lake, tmp_path):
    lake.remove("home", patients=["home-01"], extractor="b")
    lake.exclude("home", "home-02")
    (tmp_path / "more.csv").write_text("patient,HRD\nhome-03,999\nnobody,5\n")
    lake.add_labels("home", tmp_path / "more.csv")
    patients = HOME.replace("HRD", "CASE WHEN patient <> 'home-04' THEN coalesce(HRD, 0) END")
    roll = described(run(lake, patients=patients, grid=LINEAR | {"extractor": ["a", "b"]}))["rolls"]["test"]
    assert {why: [name for _, name in who] for why, who in roll["left_out"].items()} == {
        "no slides": ["nobody"],
        "HRD is disputed": ["home-03"],
        "no target": ["home-04"],
        "every slide is excluded, or fails the `slides` condition": ["home-02"],
        "no vectors of b": ["home-01"],
    }
    folds = "SELECT list((patient, fold) ORDER BY patient) FROM predictions WHERE model = 'linear' GROUP BY extractor"
    first, second = lake.sql(folds).fetchall()
    assert first == second
    assert len(first[0]) == roll["patients"] == 36


def test_normal_tissue_stays_out_of_bags(lake, tmp_path):
    before = run(lake)
    write_vectors(tmp_path / "new" / "margin.parquet", np.ones((3, 8), np.float16))
    (tmp_path / "slides.csv").write_text("file,patient,sample_type\nmargin,home-00,Normal\n")
    lake.import_features("home", tmp_path / "new", extractor="a", manifest=tmp_path / "slides.csv")
    after = run(lake)
    assert after.record["fits"] == before.record["fits"] != run(lake, slides="true").record["fits"]
    assert described(after)["notes"] == ["Exclusions and the `slides` condition leave out 1 slide"]


def test_groups_stay_in_one_fold(lake):
    run(lake, group_by="hospital", folds=4)
    spread = "SELECT count(DISTINCT fold) FROM predictions JOIN labels USING (cohort, patient) GROUP BY hospital"
    assert lake.sql(spread).fetchall() == [(1,)] * 8


def test_a_report_says_what_intervals_resample_and_which_folds_cannot_be_ranked(lake):
    patients = HOME.replace("HRD", "CASE WHEN hospital IN ('h0', 'h1') THEN least(HRD, 40) ELSE HRD END")
    patients = patients.replace(" FROM", ", right(hospital, 1)::INT // 2 AS city FROM")
    assert described(run(lake, patients=patients, group_by="city", folds=4))["scoring_notes"] == [
        "The targets of 1 of 4 test folds do not define auroc_gt42, which leaves out 10 patients there",
        "The test folds' intervals resample 4 groups by city, and not patients",
    ]


def test_leave_one_out_is_scored_and_the_trivial_predictor_gets_chance(lake):
    (note,) = described(run(lake, patients=f"{HOME} AND patient < 'home-16'", folds=16))["scoring_notes"]
    assert "ranked together" in note
    board = dict(lake.query("leaderboard", study="s").project("configuration, value").fetchall())
    assert board["trivial"] == 0.5
    assert board["a linear"] > 0.9


def test_populations_with_the_same_classes_have_the_same_positive_one(lake):
    query = "SELECT cohort, patient, if(HRD > {}, '{}', '{}') AS target FROM labels WHERE cohort = 'home'"
    patients = {
        "few high": query.format(42, "high", "low"),
        "most high": query.format(5, "high", "low"),
        "other classes": query.format(5, "b", "a"),
    }
    study = load_study(STUDY | {"patients": patients, "task": "classification"})
    populations = resolve_populations(Session(Store(lake.uri)), study)
    assert [population.training.task.classes[1] for population in populations] == ["high", "high", "a"]


def test_a_folds_prediction_intervals_come_from_the_other_folds_of_its_seed(lake):
    run(lake, seeds=[0, 1])
    rows = lake.sql("FROM predictions WHERE configuration = 'a linear' AND seed = 1").fetchnumpy()
    own = rows["fold"] == 0
    prediction, others = rows["prediction"], rows["target"][~own]
    fitted = bounds.fit_interval(prediction[~own], others, len(others))
    expected = bounds.apply_interval(prediction[own], fitted, others.min(), others.max())
    np.testing.assert_allclose([rows["low"][own], rows["high"][own]], expected)


@pytest.mark.parametrize("task", [STUDY["task"], "classification"])
def test_a_perfect_score_on_few_patients_is_not_certain(lake, task):
    target = "(HRD > 42)::INT" if task == "classification" else "HRD"
    clear = f"{AWAY.replace('HRD', target)} AND HRD NOT BETWEEN 20 AND 42"
    run(lake, task=task, patients=HOME.replace("HRD", target), external={"away": clear})
    ((positives,),) = lake.sql(f"SELECT count(*) FROM ({AWAY}) WHERE target > 42").fetchall()
    board = lake.query("leaderboard", study="s").filter("split = 'away' AND configuration = 'a linear'")
    expected = binomtest(positives, positives).proportion_ci()
    assert board.project("value, low, high").fetchall() == [pytest.approx((1, *expected))]


def test_a_given_split_is_used(lake):
    column = "CASE WHEN hospital = 'h0' THEN 'test' ELSE 'train' END AS Part, HRD"
    run(lake, patients=HOME.replace("HRD", column), split="part", folds=None)
    assert lake.sql("SELECT DISTINCT hospital FROM predictions JOIN labels USING (cohort, patient)").fetchall() == [
        ("h0",)
    ]


def test_refit_trains_on_the_whole_cohort_once_per_seed(lake):
    splits = described(run(lake, final="refit", folds=0, seeds=[0, 1], external={"away": AWAY}))["splits"]
    assert [(len(split["train"]), len(split["validation"]), len(split["test"])) for split in splits] == [
        (30, 10, 0)
    ] * 2
    assert lake.sql("SELECT DISTINCT split, cohort FROM predictions").fetchall() == [("away", "away")]


def test_each_kind_of_upsampling_is_compared_with_none(lake):
    run(lake, grid=QUICK | {"upsampling": [False, True], "beta": [0.2, 0.9], "epochs": 1})
    pairs = lake.sql("SELECT DISTINCT configuration FROM metrics WHERE versus = 'a attmil upsampling=false'").fetchall()
    assert {(f"a attmil upsampling=true beta={beta}",) for beta in (0.2, 0.9)} <= set(pairs)


def test_upsampling_adds_what_the_named_query_shows_from_the_training_fold_alone(lake, monkeypatch):
    splits, train = [], trainer.train
    monkeypatch.setattr(
        trainer, "train", lambda own, *rest, **options: splits.extend(own) or train(own, *rest, **options)
    )
    patients = described(run(lake, grid=QUICK | {"upsampling": True, "beta": 0.9, "epochs": 1}))["patients"]
    scores = dict(lake.sql("SELECT patient, HRD FROM labels").fetchall())
    upsampled = [split for split in splits if len(split.extra)]
    assert len(upsampled) == 2
    for split in upsampled:
        assert set(split.extra) <= set(split.train)
        fold = f"{HOME} AND patient IN {[patients[number][1] for number in split.train]}"
        bins = lake.query("label_distribution", patients=fold, beta=0.9).project("low, high, added").fetchall()
        extra = [scores[patients[number][1]] for number in split.extra]
        assert np.histogram(extra, 7, (bins[0][0], bins[-1][1]))[0].tolist() == [added for *_, added in bins]


def test_a_patient_in_both_training_and_an_external_set_is_refused(lake, tmp_path):
    add_cohort(lake, tmp_path, "other", count=6, seed=2, prefix="HOME")
    external = {"other": AWAY.replace("away", "other")}
    with pytest.raises(InputError, match=r"HOME-00.*in both"):
        run(lake, external=external)
    assert described(run(lake, external=external, ids_are_local=True))["rolls"]["other"]["patients"] == 6
    with pytest.raises(InputError, match="in both"):
        run(lake, external={"again": HOME}, ids_are_local=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fold": 3}, "fold is not a setting"),
        ({"grid": {"model": "attmil"}}, "needs an extractor"),
        ({"grid": QUICK | {"bagsize": 5}}, "Did you mean 'bag_size'"),
        ({"grid": QUICK | {"bag_size": "some"}}, "bag_size"),
        ({"grid": QUICK | {"similarity": "tome"}}, "similarity has no effect"),
        ({"grid": QUICK | {"model": "clam"}}, "no model 'clam'"),
        ({"grid": {"extractor": "c"}}, "The lake's extractors: a, b"),
        ({"grid": QUICK | {"epochs": list(range(1, 100)), "width": list(range(2, 100))}}, "the limit is 5,000"),
        ({"exclude": [{"modle": "sure"}]}, "Did you mean 'model'"),
        ({"task": {"kind": "regression", "thresholds": [42]}}, '">42" or ">=42"'),
        ({"patients": "SELECT patient, HRD AS target FROM labels"}, "cohort and patient are needed"),
        ({"patients": "SELECT cohort, patient, HRD FROM labels"}, "AS target"),
        ({"patients": HOME.replace("HRD", "hospital")}, "not numbers"),
        ({"patients": HOME.replace("HRD", "7")}, "same target"),
        ({"patients": HOME.replace("HRD", "unnest([1, 2])")}, "several rows that disagree"),
        ({"patients": HOME.replace("home", "hom")}, "gives no rows"),
        ({"patients": "SELEC 1"}, "syntax error"),
        ({"slides": "stain = 'HE'"}, "slides in s"),
        ({"group_by": "city"}, "Check group_by"),
        ({"group_by": "hospital", "folds": 9}, "cannot be split 9 ways"),
        ({"split": [8, 1, 1]}, "not both"),
    ],
)
def test_a_wrong_study_is_refused_with_its_cause(template, changes, message):
    with pytest.raises(InputError, match=message):
        slidelake.open(template).dry_run(STUDY | changes)


def predictions(lake):
    return lake.sql("SELECT prediction FROM predictions WHERE model = 'attmil' ORDER BY patient").fetchall()


def test_a_cohort_beyond_the_memory_budget_gives_the_same_result(lake, template, tmp_path, caplog):
    study = STUDY | {"grid": QUICK | {"bag_size": 10}}
    other = slidelake.open(shutil.copytree(template, tmp_path / "other"))
    run(lake, **study)
    with caplog.at_level("INFO", "slidelake"):
        run_study(Store(other.uri), load_study(study), Resources(ray=False, memory_gb=1e-6), skip_failed=False)
    assert "read from scratch disk" in caplog.text
    assert predictions(other) == predictions(lake)


def test_a_stack_that_exhausts_the_gpu_is_halved(lake, monkeypatch):
    sizes, train = [], trainer.train

    def one_at_most(splits, configuration, *rest, **options):
        if configuration.model == "attmil":
            sizes.append(len(splits))
            if len(splits) > 1:
                raise torch.OutOfMemoryError
        return train(splits, configuration, *rest, **options)

    monkeypatch.setattr(trainer, "train", one_at_most)
    run(lake, grid=QUICK)
    assert sizes == [2, 1, 1]
    assert len(predictions(lake)) == 40


def test_patients_whom_the_query_misses_are_mentioned(lake):
    notes = described(run(lake, patients=f"{HOME} AND patient <> 'home-07'"))["notes"]
    assert notes == ["The query's result lacks 1 patient with slides"]


def test_names_stay_text_in_the_report(lake):
    name = "<script>$a_1$ & ../x"
    task = {"kind": "classification"}
    patients = {name: HOME.replace("HRD", "['<b>', '$\\\\x$', 'c'][1 + (HRD > 10)::INT + (HRD > 40)::INT]")}
    page = study_page(Results(Store(lake.uri), run(lake, name=name, task=task, patients=patients)))
    assert "<script>" not in page
    assert "<b>" not in page
    assert "&lt;script&gt;$a_1$ &amp; ../x" in page
    assert "each class against the rest" in page
