import random

from mlflow.utils.validation import _validate_metric

from slidelake.tracking.mlflow_logging import metric_names

SUFFIXES = [scope + end for scope in ("", "_median_of_fits") for end in ("", "_low", "_high")]
PIECES = [
    "a",
    "recall",
    "test",
    "fit",
    "value",
    "_low",
    "_high",
    "_median_of_fits",
    "-3C-",
    "é",
    "x" * 130,
    *"._-/ <>+",
]


def test_names_that_do_not_clash_are_the_documented_ones():
    documented = {
        ("test", "auroc_gt0.5"): "auroc_gt0.5",
        ("test", "recall_grade 1"): "recall_grade_1",
        ("validation", "pearson"): "validation.pearson",
        ("cptac-luad", "pearson"): "cptac-luad.pearson",
    }
    assert metric_names(documented) == documented


def test_of_two_that_clash_only_the_one_that_is_spelt_so_keeps_the_name():
    documented = {
        ("site a", "rmse"): "site-20-a/rmse/value",
        ("site_a", "rmse"): "site_a.rmse",
        ("test", "recall_<50"): "test/recall_-3C-50/value",
        ("test", "recall_>50"): "test/recall_-3E-50/value",
    }
    assert metric_names(documented) == documented


def test_any_classes_and_sets_get_distinct_names_that_mlflow_takes():
    chance = random.Random(0)

    def word():
        return "".join(chance.choices(PIECES, k=chance.randint(0, 3)))

    measures = {(chance.choice(["test", word()]), "recall" + word()) for _ in range(3000)}
    names = metric_names(measures)
    assert names.keys() == measures
    assert len({name + suffix for name in names.values() for suffix in SUFFIXES}) == len(measures) * len(SUFFIXES)
    for name in names.values():
        _validate_metric(name, 0.0, 0, 0)
        _validate_metric(f"fit/{name}_median_of_fits_high", 0.0, 0, 0)
