"""A run in MLflow: an experiment per study, a parent run per configuration, and a child run per fit."""

import itertools
import json
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, ViewType

from slidelake._util.iteration import grouped
from slidelake._util.settings import digest
from slidelake.data.store import runs
from slidelake.data.store.run_record import ConfigurationRecord
from slidelake.data.store.store import Store
from slidelake.reports.results import Results
from slidelake.tracking.client import (
    connected,
    new_attempt,
    open_experiment,
    runs_tagged,
    set_tag,
    unless_done_already,
    was_cut_short,
)
from slidelake.tracking.mlflow_internals import BEST, CURRENT, view_tag
from slidelake.tracking.server import Server, artifact_folder
from slidelake.tracking.summary import run_summary

_KEY = "slidelake.key"  # the tag for a digest of what was logged
_RUN = "slidelake.run"  # the tag for the study's run that logged it
_FILES = "slidelake.files"  # the tag for the study's run whose report and model it holds
_ATTEMPT = "slidelake.attempt"
_PARENT = "mlflow.parentRunId"
_LONGEST_ATTEMPT_MS = 24 * 3600 * 1000

_Measure = tuple[str, str]  # a split and a metric
# What is added to a measure's name for each column of `metrics`, and for each scope that is logged.
_ENDS = {"value": "", "low": "_low", "high": "_high"}
_SCOPES = {"pooled": "", "median": "_median_of_fits"}
_SUFFIXES = {scope + end for scope in _SCOPES.values() for end in _ENDS.values()} - {""}
_LONGEST_NAME = 200  # MLflow takes 250 characters, with `fit/` and the suffixes


def log_run(
    server: Server, store: Store, results: Results, report: str, save_model: Callable[[str, Path], None]
) -> None:
    """Log a run's configurations, but for those that are there already with the same fits and numbers.

    `save_model` writes a population's best model into a folder.
    """
    with connected(server) as client, new_attempt() as attempt:
        experiment = open_experiment(client, server, results.run.study)
        _delete_abandoned(client, experiment)
        writer = _RunWriter(client, experiment, store, results, attempt)
        parents = writer.log_configurations()
        best = {name: parents[name, population["best"]] for name, population in results.populations.items()}
        for population, winner in best.items():
            set_tag(client.set_tag, winner, _FILES, results.run.id)  # first, so that a purge finds even half of them
            with writer.folder(winner) as folder:
                (folder / "report.html").write_text(report, "utf-8")
                (folder / "run.json").write_text(json.dumps(run_summary(results.run), indent=1))
                save_model(population, folder / "model")
        writer.mark(CURRENT, parents.values())
        writer.mark(BEST, best.values())
        set_tag(client.set_experiment_tag, experiment, *_leaderboard_view(results, writer.metric_names))


def _leaderboard_view(results: Results, names: Mapping[_Measure, str]) -> tuple[str, str]:
    """Show the main metric wherever it was measured, and the settings that tell configurations apart."""
    splits = sorted(dict.fromkeys(test_set.split for test_set in results.test_sets), key=lambda split: split != "test")
    main, *external = (names[split, results.main] for split in splits)
    varied = [key for key in results.run.record["study"]["grid"] if results.varied(key)]
    settings = ["population"] * (len(results.populations) > 1) + ["extractor", "model", *varied]
    return view_tag([main, f"{main}_low", f"{main}_high", *external], list(dict.fromkeys(settings)))


def _delete_with_children(client: mlflow.MlflowClient, experiment: str, parents: Collection[str]) -> None:
    if parents:
        logged = runs_tagged(client, experiment, _RUN)
        children = [run.info.run_id for run in logged if run.data.tags.get(_PARENT) in parents]
        for run in [*children, *parents]:
            client.delete_run(run)


def _delete_abandoned(client: mlflow.MlflowClient, experiment: str) -> None:
    """Delete what interrupted attempts left. Other unfinished runs may be those that a process is still writing."""
    long_ago = 1000 * time.time() - _LONGEST_ATTEMPT_MS
    unfinished = [run for run in runs_tagged(client, experiment, _KEY) if run.info.status != "FINISHED"]
    abandoned = {
        run.info.run_id
        for run in unfinished
        if run.info.start_time < long_ago or was_cut_short(run.data.tags.get(_ATTEMPT, ""))
    }
    _delete_with_children(client, experiment, abandoned)


class _RunWriter:
    def __init__(
        self, client: mlflow.MlflowClient, experiment: str, store: Store, results: Results, attempt: str
    ) -> None:
        self._client = client
        self._experiment = experiment
        self._store = store
        self._results = results
        self._attempt = attempt
        self.metric_names = metric_names((row["split"], row["metric"]) for row in results.rows)
        self._rows = grouped(((row["population"], row["configuration"]), row) for row in results.rows)

    def log_configurations(self) -> dict[tuple[str, str], str]:
        """Log what is missing, and return the parent run of each population and configuration."""
        places = itertools.product(self._results.populations, self._results.names)
        keys = {(population, name): self._key(population, name) for population, name in places}
        earlier = self._finished_parents()
        own = {key: self._log_configuration(*place, key) for place, key in keys.items() if key not in earlier}
        # Another process may have logged the same meanwhile. The first to finish counts, and each deletes only its own.
        parents = earlier | own | self._finished_parents()
        _delete_with_children(self._client, self._experiment, set(own.values()) - set(parents.values()))
        return {place: parents[key] for place, key in keys.items()}

    def _finished_parents(self) -> dict[str, str]:
        """Return, for each key, the parent run that finished first.

        One that holds another run's report and model is not used again: they would be out of date, and they cannot be
        replaced, because a registered model may point to them.
        """
        own_run = self._results.run.id
        finished = [
            run
            for run in runs_tagged(self._client, self._experiment, _KEY)
            if run.info.status == "FINISHED" and run.data.tags.get(_FILES, own_run) == own_run
        ]
        finished.sort(key=lambda run: (run.info.end_time, run.info.run_id), reverse=True)
        return {run.data.tags[_KEY]: run.info.run_id for run in finished}

    def _configuration(self, population: str, name: str) -> ConfigurationRecord:
        without_fits = ConfigurationRecord(settings={"model": name}, fits=[], final=[])  # `trivial` and `selected`
        return self._results.populations[population]["configurations"].get(name, without_fits)

    def _key(self, population: str, name: str) -> str:
        fits = self._configuration(population, name)["fits"]
        return digest(population, name, fits, dict(self._summary(self._rows[population, name])))

    def _summary(self, rows: list[dict[str, Any]]) -> Iterator[tuple[str, float]]:
        for row in rows:
            suffix = "" if row["split"] in ("training", "validation") else _SCOPES.get(row["scope"])
            if suffix is not None:
                name = self.metric_names[row["split"], row["metric"]] + suffix
                yield from ((name + end, row[column]) for column, end in _ENDS.items() if row[column] is not None)

    def _log_configuration(self, population: str, name: str, key: str) -> str:
        record = self._results.run.record
        configuration = self._configuration(population, name)
        rows = self._rows[population, name]
        several = len(self._results.populations) > 1
        settings = configuration["settings"] | {"population": population}
        tags = {_KEY: key, _ATTEMPT: self._attempt}
        tags |= {"code_version": record["code_version"], "snapshot": json.dumps(record["snapshot"])}
        series = {metric: [value] for metric, value in self._summary(rows)}
        parent = self._start(f"{population}: {name}" if several else name, settings, tags, series)
        fits = runs.read_fits(self._store, configuration["fits"], ["record", "checkpoint"])
        for fit, split in zip(configuration["fits"], record["populations"][population]["splits"], strict=False):
            place = {"seed": split["seed"], "fold": split["fold"]}
            scores = {
                f"fit/{self.metric_names[row['split'], row['metric']]}": [row["value"]]
                for row in rows
                if row["scope"] == "fit" and row["value"] is not None and place.items() <= row.items()
            }
            label = f"seed {split['seed']} " + ("refit" if split["fold"] is None else f"fold {split['fold']}")
            curves = json.loads(fits[fit]["record"])["curves"]
            child = self._start(f"{name}, {label}", settings | place, {_PARENT: parent}, scores | curves)
            with self.folder(child) as folder:
                (folder / "checkpoint.safetensors").write_bytes(fits[fit]["checkpoint"])
            self._client.set_terminated(child)
        self._client.set_terminated(parent)
        return parent

    def mark(self, tag: str, marked: Collection[str]) -> None:
        """Give these runs the tag, and take it from all others."""
        had = {run.info.run_id for run in runs_tagged(self._client, self._experiment, tag) if _KEY in run.data.tags}
        for run in had.difference(marked):
            with unless_done_already("RESOURCE_DOES_NOT_EXIST"):
                self._client.delete_tag(run, tag)
        for run in set(marked) - had:
            set_tag(self._client.set_tag, run, tag, "true")

    def _start(self, name: str, settings: dict[str, Any], tags: dict[str, str], series: dict[str, list[float]]) -> str:
        run = self._client.create_run(self._experiment, tags=tags | {_RUN: self._results.run.id}, run_name=name)
        now = int(1000 * time.time())
        metrics = [Metric(key, value, now, step) for key, values in series.items() for step, value in enumerate(values)]
        self._client.log_batch(run.info.run_id, metrics, [Param(key, str(value)) for key, value in settings.items()])
        return str(run.info.run_id)

    @contextmanager
    def folder(self, run: str) -> Iterator[Path]:
        """Yield a folder whose files become the run's artifacts."""
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
            self._client.log_artifacts(run, folder)


def forget_runs(server: Server, forgotten: Collection[runs.Run]) -> None:
    """Delete these runs, and with the lake's own store their files too: models, and in format 1 patients' names."""
    ids = {run.id for run in forgotten}
    with connected(server) as client:
        for study in {run.study for run in forgotten}:
            experiment = client.get_experiment_by_name(study)
            for run in list(runs_tagged(client, experiment.experiment_id, _RUN, ViewType.ALL)) if experiment else ():
                if ids & {run.data.tags[_RUN], run.data.tags.get(_FILES)}:
                    client.delete_run(run.info.run_id)
                    if server.folder:
                        shutil.rmtree(artifact_folder(server.folder, study) / run.info.run_id, ignore_errors=True)


def metric_names(measures: Iterable[_Measure]) -> dict[_Measure, str]:
    """Name each measure `SET.NAME`, or `SET/NAME/value` where users' names of sets or classes would clash."""
    distinct = dict.fromkeys(measures)
    claims = grouped((re.sub(r"[^\w.-]|\.\.+|^\.", "_", _plain_name(measure)), measure) for measure in distinct)
    taken = {name + suffix for name in claims for suffix in _SUFFIXES}
    names: dict[_Measure, str] = {}
    for name, claimants in claims.items():
        rightful = [measure for measure in claimants if _plain_name(measure) == name] or claimants
        is_clear = len(rightful) == 1 and name not in taken and len(name) <= _LONGEST_NAME
        names |= {measure: name if is_clear and measure in rightful else _exact_name(measure) for measure in claimants}
    return names


def _plain_name(measure: _Measure) -> str:
    split, metric = measure
    return metric if split == "test" else f"{split}.{metric}"


def _exact_name(measure: _Measure) -> str:
    """Spell a measure with slashes, which no plain name has, and with code points, so that `<50` and `>50` differ."""
    split, metric = (re.sub(r"\W", lambda sign: f"-{ord(sign[0]):X}-", part) or "-" for part in measure)
    if len(split + metric) > _LONGEST_NAME:
        return f"{split[:80]}/{metric[:80]}.{digest(measure)[:16]}/value"
    return f"{split}/{metric}/value"
