"""Synthetic studies with a known truth, through the product's splitter and scorer: `python -m benchmarks.calibration`.

The truth is how well a study's own fits do on thousands of new patients. Training thousands of networks would take
days, so two quick learners stand in: a ridge regression, and a noisier one on random features that stops early.
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from slidelake.tasks.classification import Classification
from slidelake.tasks.regression import Regression
from slidelake.tasks.survival import Survival
from slidelake.training.configuration import configure
from slidelake.training.splits import Splitter
from slidelake.workflows.study import scoring
from slidelake.workflows.study.estimates import metric_rows
from slidelake.workflows.study.scoring import Design, Fit

DIM, PENALTIES = 24, (0.03, 0.3, 3, 30)
TASKS = {  # each with an error metric to check beside its main one
    "regression": (Regression(loss="unbounded_mse"), "rmse"),
    "classification": (Classification(), "brier"),
    "survival": (Survival(loss="cox", times=[1]), "brier_at_1"),
    "horizon": (Survival(horizon=1), "brier"),
}


@dataclass(frozen=True)
class Scenario:
    signal: float
    """The deviation of the part of a patient's severity that their features show. The rest has a deviation of 1."""
    patients: int = 200
    folds: int = 5
    seeds: int = 1
    sites: int = 0
    """They differ in severity alone, and each stays within a fold."""
    tail: float = 0.3
    """A continuous target is the exponential of this times the severity."""


SCENARIOS = {
    "noise": Scenario(0),
    "signal": Scenario(0.8),
    "sites, noise": Scenario(0, sites=5),
    "sites, signal": Scenario(0.8, sites=5),
    "weak signal": Scenario(0.3),
    "strong signal": Scenario(4, patients=80, tail=0.075),
    "long tail": Scenario(4, patients=80),
    "20 sites, signal": Scenario(0.8, sites=20),
    "3 seeds, noise": Scenario(0, seeds=3),
    "3 seeds, signal": Scenario(0.8, seeds=3),
    "small folds, noise": Scenario(0, patients=80, folds=20),
}


def draw_patients(random, scenario, named_task, count, sites):
    """Features, the task as it reads them, targets and groups."""
    features = random.normal(size=(count, DIM))
    groups = np.arange(count) % (sites or count)
    offsets = 0.45 * random.normal(size=sites)[groups] if sites else 0  # about 10% to 50% of a site are positive
    severity = scenario.signal * features[:, :4].sum(axis=1) / 2 + offsets + random.normal(size=count)
    death = random.exponential(size=count) * 1.5 * np.exp(-severity)
    loss = random.exponential(2, count)
    target = np.exp(scenario.tail * severity) if isinstance(named_task, Regression) else severity > 0.6
    labelled = named_task.read(pa.table({"target": target, "time": np.minimum(death, loss), "event": death <= loss}))
    return features, labelled.task, labelled.targets, groups


def mean_loss(task, outputs, encoded):
    return task.batch_loss(outputs, torch.from_numpy(encoded), torch.ones(len(encoded)) / len(encoded))


def ridge_path(task, features, encoded, patients):
    """For each penalty, a function from features to outputs. It regresses the loss's gradient at the best constant."""
    constant = task.constant(encoded[patients])
    start = torch.tensor(constant).expand(len(patients), -1).requires_grad_()
    (gradient,) = torch.autograd.grad(mean_loss(task, start, encoded[patients]), start)
    step = 0.5 if isinstance(task, Regression) else 2  # about the inverse of the loss's curvature
    centre = features[patients].mean(axis=0)
    inputs = features[patients] - centre
    gram, moment = inputs.T @ inputs / len(patients), -step * inputs.T @ gradient.numpy()
    solutions = [np.linalg.solve(gram + penalty * np.eye(len(gram)), moment) for penalty in PENALTIES]
    return [lambda rows, solution=solution: constant + (rows - centre) @ solution for solution in solutions]


def fit_ridge(task, split, features, targets):
    """As `linear` is: on the whole training fold, and for each half of the validation patients without that half."""
    calibration = task.calibrate(targets[split.known])
    encoded, halves = task.encode(targets, calibration), split.validation_halves(targets)
    model = ridge_path(task, features, encoded, split.known)[1]
    outputs = model(features)
    for patients in (split.validation[halves == half] for half in (0, 1)):
        others = split.known[~np.isin(split.groups[split.known], split.groups[patients])]
        outputs[patients] = ridge_path(task, features, encoded, others)[1](features[patients])
    return Fit("", split, calibration, outputs, outputs[split.validation], {}), model


def fit_stopped(task, split, features, targets):
    """As a network is: from a random start, on the training patients, with the validation patients choosing."""
    calibration = task.calibrate(targets[split.known])
    encoded, halves = task.encode(targets, calibration), split.validation_halves(targets)
    projection = np.random.default_rng([split.seed, split.fold]).normal(size=(DIM, 2 * DIM)) / DIM**0.5
    hidden = np.tanh(features @ projection)
    path = ridge_path(task, hidden, encoded, split.train)

    def chosen_by(patients):
        return min(
            path, key=lambda model: mean_loss(task, torch.from_numpy(model(hidden[patients])), encoded[patients])
        )

    model = chosen_by(split.validation)
    impartial = model(hidden[split.validation])
    for half in (0, 1):
        impartial[halves == half] = chosen_by(split.validation[halves != half])(
            hidden[split.validation[halves == half]]
        )
    return Fit("", split, calibration, model(hidden), impartial, {}), lambda rows: model(np.tanh(rows @ projection))


def true_metrics(task, scored, models, new_patients, sites_in_a_fold):
    """Each fit scores an equal share of the new patients, in folds of as many sites as the study's."""
    features, _, targets, groups = new_patients
    folds = groups // sites_in_a_fold if sites_in_a_fold else np.arange(len(groups)) % len(models)
    rows = [np.flatnonzero(folds % len(models) == number) for number in range(len(models))]
    parts = [
        task.decode(model(features[own]), fit.calibration)
        for fit, model, own in zip(scored.fits, models, rows, strict=True)
    ]
    order = np.concatenate(rows)
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} | {"fold": folds[order]}
    return {name: values[0] for name, values in task.metrics(np.ones((1, len(order))), targets[order], columns).items()}


def simulate(task_name, scenario, seed, resamples):
    """What one study got right, by the names of `measure`."""
    named_task, error = TASKS[task_name]
    random = np.random.default_rng(seed)
    features, task, targets, groups = draw_patients(random, scenario, named_task, scenario.patients, scenario.sites)
    splitter = Splitter(task.strata(targets), groups, 0.25)
    splits = [split for own in range(scenario.seeds) for split in splitter.folds(scenario.folds, 10 * seed + own)]
    configurations, fits, models = {}, {}, {}
    for name, model, learner in [("linear", "linear", fit_ridge), ("stopped", "attmil", fit_stopped)]:
        fits[name], models[name] = zip(*(learner(task, split, features, targets) for split in splits), strict=True)
        configurations[name] = configure({"extractor": "synthetic", "model": model}, task, name)
    design = Design(task, targets, groups, {}, False, resamples)
    scored = scoring.score(design, configurations, fits)
    rows = {
        (own.name, row["metric"], row.get("versus")): row
        for own, row in metric_rows(design, scored, {})
        if row["scope"] in ("pooled", "difference")
    }
    new_sites = 100 if scenario.sites else 0
    new_patients = draw_patients(random, scenario, named_task, 20 * scenario.patients, new_sites)
    sites_in_a_fold = scenario.sites // scenario.folds
    truth = {own.name: true_metrics(task, own, models[own.name], new_patients, sites_in_a_fold) for own in scored[:2]}
    main, chance = task.main_metric, 0 if task.main_metric == "pearson" else 0.5
    for own in truth.values() if not scenario.signal else ():
        own[main] = chance

    def covers(row, value):
        return row["low"] <= value <= row["high"]

    found = {"trivial": abs(rows["trivial", main, None]["value"] - chance)}
    found["difference"] = covers(rows["stopped", main, "linear"], truth["stopped"][main] - truth["linear"][main])
    found["error"] = covers(rows["linear", error, None], truth["linear"][error])
    for name in models:
        found[name] = covers(rows[name, main, None], truth[name][main])
        found[f"{name} bias"] = rows[name, main, None]["value"] - truth[name][main]
    if not scenario.signal and task.tests:
        found["rejected"] = np.mean([rows[name, "log_rank_p", None]["value"] < 0.05 for name in models])
    if ("linear", "coverage", None) in rows:
        found["predicted"] = rows["linear", "coverage", None]["value"]
    return found


def measure(task_name, scenario, studies, resamples=200, first_seed=0):
    """Means over the studies; but for `trivial`, its largest distance from chance."""
    found = defaultdict(list)
    for seed in range(first_seed, first_seed + studies):
        for name, value in simulate(task_name, scenario, seed, resamples).items():
            found[name].append(value)
    return {name: (np.max if name == "trivial" else np.mean)(values) for name, values in found.items()}


COLUMNS = {
    "linear": ("Covers, ridge", ".1%"),
    "stopped": ("Covers, stopped", ".1%"),
    "difference": ("Covers their difference", ".1%"),
    "error": ("Covers the error", ".1%"),
    "linear bias": ("Bias, ridge", "+.3f"),
    "stopped bias": ("Bias, stopped", "+.3f"),
    "trivial": ("`trivial` from chance", ".3f"),
    "rejected": ("Log-rank rejects", ".1%"),
    "predicted": ("90% prediction interval covers", ".1%"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=400)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    given = parser.parse_args()
    print(f"| Task | Scenario | {' | '.join(title for title, _ in COLUMNS.values())} |\n{'|---' * (2 + len(COLUMNS))}|")
    for scenario in given.scenarios:
        for task in given.tasks:
            found = measure(task, SCENARIOS[scenario], given.studies, first_seed=given.first_seed)
            cells = [format(found[name], style) if name in found else "" for name, (_, style) in COLUMNS.items()]
            print(f"| {task} | {scenario} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
