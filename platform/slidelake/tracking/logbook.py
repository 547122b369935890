"""A run in MLflow: an experiment per study, a parent run per configuration, and a child run per fit."""

import json
import logging
import re
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlflow
import sqlalchemy.exc
from mlflow.entities import Metric, Param, ViewType
from mlflow.store.artifact.utils.models import get_model_name_and_version

from slidelake.errors import InputError, SlidelakeError
from slidelake.prediction.model import Model
from slidelake.reports.results import Results
from slidelake.settings import digest
from slidelake.store import runs
from slidelake.store.store import Store
from slidelake.tracking import database, view
from slidelake.tracking.server import Server
from slidelake.tracking.summary import run_summary

_KEY, _RUN, _FILES = "slidelake.key", "slidelake.run", "slidelake.files"
"""Tags: a digest of what was logged, the study's run that logged it, and the run whose report it holds."""
_SUMMARY_SUFFIX = {"pooled": "", "median": "_median_of_fits"}


@contextmanager
def connected(server: Server, advice: str = "The lake has lost nothing; try again.") -> Iterator[mlflow.MlflowClient]:
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    try:
        if server.folder:
            database.create(server.folder)
            database.follow_lake(server.folder)
        yield mlflow.MlflowClient(server.uri)
    except (mlflow.MlflowException, sqlalchemy.exc.SQLAlchemyError) as error:
        cause = str(error).splitlines()[0].replace(server.uri, server.shown)[:300].rstrip(".")
        raise SlidelakeError(f"MLflow at {server.shown} failed: {cause}. {advice}") from None


def log_run(server: Server, store: Store, results: Results, report: str) -> None:
    """Configurations that are there already, with the same fits and numbers, are not logged again."""
    with connected(server) as client:
        experiment = _experiment(client, server, results.run.study)
        book, best = _Logbook(client, experiment, store, results), []
        current: list[str] = []
        for population, described in results.populations.items():
            parents = {name: book.configuration(population, name) for name in results.names}
            current += parents.values()
            best.append(winner := parents[described["best"]])
            client.set_tag(winner, _FILES, results.run.id)  # first, so that a purge finds even half of them
            with book.folder(winner) as folder:
                (folder / "report.html").write_text(report, "utf-8")
                (folder / "run.json").write_text(json.dumps(run_summary(results.run), indent=1))
                Model.from_run(store, results.run, population=population).save(folder / "model")
        book.mark(view.CURRENT, current)
        book.mark(view.BEST, best)
        for key, value in view.view_tags(*_leading_columns(results)).items():
            client.set_experiment_tag(experiment, key, value)


def _leading_columns(results: Results) -> tuple[list[str], list[str]]:
    """The main metric wherever it was measured, and the settings that tell configurations apart."""
    splits = sorted(dict.fromkeys(it.split for it in results.settings), key=lambda split: split != "test")
    main, *external = (_metric_name({"split": split, "metric": results.main}) for split in splits)
    varied = [key for key in results.run.record["study"]["grid"] if results.varied(key)]
    settings = ["population"] * (len(results.populations) > 1) + ["extractor", "model", *varied]
    return [main, f"{main}_low", f"{main}_high", *external], list(dict.fromkeys(settings))


def _experiment(client: mlflow.MlflowClient, server: Server, name: str) -> str:
    if (experiment := client.get_experiment_by_name(name)) is None:
        location = database.artifacts(server.folder, name).as_uri() if server.folder else None
        return client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"})
    if experiment.lifecycle_stage != "active":
        client.restore_experiment(experiment.experiment_id)
    return str(experiment.experiment_id)


def _search(client: mlflow.MlflowClient, experiment: str, kinds: int = ViewType.ACTIVE_ONLY) -> Iterator[Any]:
    token = None
    while True:
        page = client.search_runs([experiment], f"tags.`{_RUN}` != ''", kinds, page_token=token)
        yield from page
        if not (token := page.token):
            return


class _Logbook:
    def __init__(self, client: mlflow.MlflowClient, experiment: str, store: Store, results: Results) -> None:
        self._client, self._experiment, self._store, self._results = client, experiment, store, results
        self._rows: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for row in results.rows:
            self._rows.setdefault((row["population"], row["configuration"]), []).append(row)
        earlier = list(_search(client, experiment))
        whole = {it.info.run_id for it in earlier if it.info.status == "FINISHED"}
        self._earlier_tags = {it.info.run_id: it.data.tags for it in earlier if it.info.run_id in whole}
        self._logged = {tags[_KEY]: run for run, tags in self._earlier_tags.items() if _KEY in tags}
        for it in earlier:  # what an interrupted attempt left
            if it.data.tags.get("mlflow.parentRunId", it.info.run_id) not in whole:
                client.delete_run(it.info.run_id)

    def configuration(self, population: str, name: str) -> str:
        run, described = self._results.run, self._results.populations[population]
        without_fits = {"settings": {"model": name}, "fits": []}  # `trivial` and `selected`
        own, rows = described["configurations"].get(name, without_fits), self._rows[population, name]
        summary = dict(_summary(rows))
        if (key := digest(population, name, own["fits"], summary)) in self._logged:
            return str(self._logged[key])
        several = len(self._results.populations) > 1
        settings = own["settings"] | {"population": population}
        tags = {_KEY: key, "code_version": run.record["code_version"], "snapshot": json.dumps(run.record["snapshot"])}
        series = {metric: [value] for metric, value in summary.items()}
        parent = self._start(f"{population}: {name}" if several else name, settings, tags, series)
        fits = runs.read_fits(self._store, own["fits"], ["record", "checkpoint"])
        for fit, split in zip(own["fits"], described["splits"], strict=False):
            place = {"seed": split["seed"], "fold": split["fold"]}
            scores = {
                f"fit/{_metric_name(row)}": [row["value"]]
                for row in rows
                if row["scope"] == "fit" and row["value"] is not None and place.items() <= row.items()
            }
            label = f"seed {split['seed']} " + ("refit" if split["fold"] is None else f"fold {split['fold']}")
            curves = json.loads(fits[fit]["record"])["curves"]
            child = self._start(f"{name}, {label}", settings | place, {"mlflow.parentRunId": parent}, scores | curves)
            with self.folder(child) as folder:
                (folder / "checkpoint.safetensors").write_bytes(fits[fit]["checkpoint"])
            self._client.set_terminated(child)
        self._client.set_terminated(parent)
        return parent

    def mark(self, tag: str, marked: Collection[str]) -> None:
        """Give these runs the tag, and take it from all others."""
        had = {run for run, tags in self._earlier_tags.items() if tag in tags}
        for run in had.difference(marked):
            self._client.delete_tag(run, tag)
        for run in set(marked) - had:
            self._client.set_tag(run, tag, "true")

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


def _metric_name(row: dict[str, Any]) -> str:
    name = row["metric"] if row["split"] == "test" else f"{row['split']}.{row['metric']}"
    return re.sub(r"[^\w.-]|\.\.+|^\.", "_", name)


def _summary(rows: list[dict[str, Any]]) -> Iterator[tuple[str, float]]:
    for row in rows:
        suffix = "" if row["split"] in ("training", "validation") else _SUMMARY_SUFFIX.get(row["scope"])
        if suffix is not None:
            ends = (("", "value"), ("_low", "low"), ("_high", "high"))
            yield from ((_metric_name(row) + suffix + end, row[key]) for end, key in ends if row[key] is not None)


def download_model(server: Server, uri: str, folder: Path) -> Model:
    """Only its JSON and tensors are read: none of the code that an MLflow model may carry is run."""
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
    return Model.load(Path(path))


def forget_runs(server: Server, forgotten: Collection[runs.Run]) -> None:
    """Delete these runs, and with the lake's own store their files too: models, and in format 1 patients' names."""
    ids = {run.id for run in forgotten}
    with connected(server) as client:
        for study in {run.study for run in forgotten}:
            experiment = client.get_experiment_by_name(study)
            for it in list(_search(client, experiment.experiment_id, ViewType.ALL)) if experiment else ():
                if ids & {it.data.tags[_RUN], it.data.tags.get(_FILES)}:
                    client.delete_run(it.info.run_id)
                    if server.folder:
                        shutil.rmtree(database.artifacts(server.folder, study) / it.info.run_id, ignore_errors=True)
