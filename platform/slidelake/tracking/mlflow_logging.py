"""A run in MLflow: an experiment per study, a parent run per configuration, and a child run per fit."""

import json
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, ViewType
from mlflow.store.artifact.utils.models import get_model_name_and_version

from slidelake._util.settings import digest
from slidelake.data.store import runs
from slidelake.data.store.run_record import ConfigurationRecord
from slidelake.data.store.store import Store
from slidelake.errors import InputError, SlidelakeError
from slidelake.reports.results import Results
from slidelake.tracking import database, view
from slidelake.tracking.client import (
    connected,
    new_attempt,
    open_experiment,
    runs_tagged,
    set_tag,
    unless_done_already,
    was_cut_short,
)
from slidelake.tracking.metric_names import ENDS, SCOPES, Measure, metric_names
from slidelake.tracking.server import Server
from slidelake.tracking.summary import run_summary

_KEY, _RUN, _FILES = "slidelake.key", "slidelake.run", "slidelake.files"
"""Tags: a digest of what was logged, the study's run that logged it, and the run whose report it holds."""
_ATTEMPT, _PARENT = "slidelake.attempt", "mlflow.parentRunId"
_LONGEST_ATTEMPT_MS = 24 * 3600 * 1000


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
        best = {
            population: parents[population, described["best"]] for population, described in results.populations.items()
        }
        for population, winner in best.items():
            set_tag(client.set_tag, winner, _FILES, results.run.id)  # first, so that a purge finds even half of them
            with writer.folder(winner) as folder:
                (folder / "report.html").write_text(report, "utf-8")
                (folder / "run.json").write_text(json.dumps(run_summary(results.run), indent=1))
                save_model(population, folder / "model")
        writer.mark(view.CURRENT, parents.values())
        writer.mark(view.BEST, best.values())
        for key, value in view.view_tags(*_leading_columns(results, writer.metric_names)).items():
            set_tag(client.set_experiment_tag, experiment, key, value)


def _leading_columns(results: Results, names: Mapping[Measure, str]) -> tuple[list[str], list[str]]:
    """The main metric wherever it was measured, and the settings that tell configurations apart."""
    splits = sorted(dict.fromkeys(it.split for it in results.settings), key=lambda split: split != "test")
    main, *external = (names[split, results.main] for split in splits)
    varied = [key for key in results.run.record["study"]["grid"] if results.varied(key)]
    settings = ["population"] * (len(results.populations) > 1) + ["extractor", "model", *varied]
    return [main, f"{main}_low", f"{main}_high", *external], list(dict.fromkeys(settings))


def _delete_with_children(client: mlflow.MlflowClient, experiment: str, parents: Collection[str]) -> None:
    if parents:
        children = [
            run.info.run_id for run in runs_tagged(client, experiment, _RUN) if run.data.tags.get(_PARENT) in parents
        ]
        for run in [*children, *parents]:
            client.delete_run(run)


def _delete_abandoned(client: mlflow.MlflowClient, experiment: str) -> None:
    """What interrupted attempts left. Other unfinished runs may be another process's, which is still writing them."""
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
        self._client, self._experiment, self._store, self._results = client, experiment, store, results
        self._attempt = attempt
        self.metric_names = metric_names((row["split"], row["metric"]) for row in results.rows)
        self._rows: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for row in results.rows:
            self._rows.setdefault((row["population"], row["configuration"]), []).append(row)

    def log_configurations(self) -> dict[tuple[str, str], str]:
        """Returns the parent run of each population and configuration."""
        results = self._results
        keys = {
            (population, name): self._key(population, name)
            for population in results.populations
            for name in results.names
        }
        earlier = self._finished_parents()
        own = {key: self._log_configuration(*place, key) for place, key in keys.items() if key not in earlier}
        # Another process may have logged the same meanwhile. The first to finish counts, and each deletes only its own.
        parents = earlier | own | self._finished_parents()
        _delete_with_children(self._client, self._experiment, set(own.values()) - set(parents.values()))
        return {place: parents[key] for place, key in keys.items()}

    def _finished_parents(self) -> dict[str, str]:
        """By key, the one that finished first.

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

    def _described(self, population: str, name: str) -> ConfigurationRecord:
        without_fits = ConfigurationRecord(settings={"model": name}, fits=[], final=[])  # `trivial` and `selected`
        return self._results.populations[population]["configurations"].get(name, without_fits)

    def _key(self, population: str, name: str) -> str:
        fits = self._described(population, name)["fits"]
        return digest(population, name, fits, dict(self._summary(self._rows[population, name])))

    def _summary(self, rows: list[dict[str, Any]]) -> Iterator[tuple[str, float]]:
        for row in rows:
            suffix = "" if row["split"] in ("training", "validation") else SCOPES.get(row["scope"])
            if suffix is not None:
                name = self.metric_names[row["split"], row["metric"]] + suffix
                yield from ((name + end, row[column]) for column, end in ENDS.items() if row[column] is not None)

    def _log_configuration(self, population: str, name: str, key: str) -> str:
        record, own, rows = self._results.run.record, self._described(population, name), self._rows[population, name]
        several = len(self._results.populations) > 1
        settings = own["settings"] | {"population": population}
        tags = {_KEY: key, _ATTEMPT: self._attempt}
        tags |= {"code_version": record["code_version"], "snapshot": json.dumps(record["snapshot"])}
        series = {metric: [value] for metric, value in self._summary(rows)}
        parent = self._start(f"{population}: {name}" if several else name, settings, tags, series)
        fits = runs.read_fits(self._store, own["fits"], ["record", "checkpoint"])
        for fit, split in zip(own["fits"], record["populations"][population]["splits"], strict=False):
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
        """What is put here becomes the run's artifacts."""
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
            self._client.log_artifacts(run, folder)


def download_model(server: Server, uri: str, folder: Path) -> Path:
    """Fetch a model's files into `folder`, and return where they are. None of the code that it may carry is run."""
    try:
        with connected(server, advice="Check the URI.") as client:
            source = uri
            if uri.startswith("models:/"):  # left to itself, MLflow would ask a new ./mlflow.db
                *name, version = get_model_name_and_version(client, uri)
                if not name:
                    raise SlidelakeError("Give models:/NAME/VERSION, or models:/NAME@ALIAS.")
                source = client.get_model_version_download_uri(name[0], version)
            path = mlflow.artifacts.download_artifacts(source, dst_path=str(folder), tracking_uri=server.uri)
    except (SlidelakeError, OSError) as error:
        raise InputError(f"{uri} could not be fetched. {error}") from None
    return Path(path)


def forget_runs(server: Server, forgotten: Collection[runs.Run]) -> None:
    """Delete these runs, and with the lake's own store their files too: models, and in format 1 patients' names."""
    ids = {run.id for run in forgotten}
    with connected(server) as client:
        for study in {run.study for run in forgotten}:
            experiment = client.get_experiment_by_name(study)
            for it in list(runs_tagged(client, experiment.experiment_id, _RUN, ViewType.ALL)) if experiment else ():
                if ids & {it.data.tags[_RUN], it.data.tags.get(_FILES)}:
                    client.delete_run(it.info.run_id)
                    if server.folder:
                        shutil.rmtree(database.artifacts(server.folder, study) / it.info.run_id, ignore_errors=True)
