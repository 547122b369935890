"""The Python interface. Each method imports what it needs, so that a query waits for neither PyTorch nor Ray."""

from __future__ import annotations

import datetime
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slidelake._util import remote
from slidelake._util.console import log
from slidelake.data.sql.bag_rows import NOT_NORMAL
from slidelake.data.sql.session import Session
from slidelake.data.store.atomicity import require_atomic_commits
from slidelake.data.store.runs import latest_run
from slidelake.data.store.store import Store
from slidelake.encoders.inference.job import MAX_UNREADABLE, TIMEOUT_S
from slidelake.errors import InputError
from slidelake.runtime.connection import Resources

if TYPE_CHECKING:
    import duckdb
    import pyarrow as pa

    from slidelake.data.ingest.add_labels import LabelsAdded
    from slidelake.data.ingest.feature_formats import Format
    from slidelake.workflows.embed.embed_slides import Embedded
    from slidelake.workflows.predict.saved_model import Model
    from slidelake.workflows.remove import Names, Removal
    from slidelake.workflows.study.bag_dataset import BagDataset
    from slidelake.workflows.study.preparation import Forecast

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class StudyResults:
    leaderboard: pa.Table
    metrics: pa.Table
    report: str
    """The page's path or URI."""


class Lake:
    def __init__(self, uri: Place, *, address: str | None = None, **resources: Any) -> None:
        self.uri = remote.resolve(uri)
        self._resources = Resources(address or os.environ.get("RAY_ADDRESS") or None, **resources)
        self._store = Store(self.uri)
        self._commits_are_atomic = False

    def __repr__(self) -> str:
        return f"Lake({self.uri!r})"

    @property
    def _existing(self) -> Store:
        if all(self._store[table].open() is None for table in ("slides", "sheets", "extractors")):
            raise InputError(f"There is no lake at {self.uri}. Check --lake, or start one with add-slides or import.")
        return self._store

    def _writable(self, *, new: bool = False) -> Store:
        store = self._store if new else self._existing
        if not self._commits_are_atomic:
            require_atomic_commits(self.uri)
            self._commits_are_atomic = True
        return store

    def add_slides(
        self,
        cohort: str,
        *paths: Place,
        patient_regex: str | None = None,
        mpp: float | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
        replace: bool = False,
        read_whole: bool = False,
    ) -> dict[str, int]:
        """Register files, folders or manifest tables. `read_whole` hashes them now, which `embed` otherwise does."""
        from slidelake.data.ingest.add_slides import add_slides

        return add_slides(
            self._writable(new=True),
            cohort,
            paths,
            patient_regex=patient_regex,
            mpp=mpp,
            sheet=sheet,
            encoding=encoding,
            replace=replace,
            read_whole=read_whole,
        )

    def add_labels(
        self,
        cohort: str,
        file: Place,
        *,
        id: str | None = None,
        sheet: str | None = None,
        name: str | None = None,
        encoding: str | None = None,
        replace: bool = False,
        overrule: bool = False,
    ) -> LabelsAdded:
        """Attach a clinical table. The same file added again replaces itself; another of its name is kept beside it."""
        from slidelake.data.ingest.add_labels import add_labels

        return add_labels(
            self._writable(new=True),
            cohort,
            file,
            id_column=id,
            sheet=sheet,
            name=name,
            encoding=encoding,
            replace=replace,
            overrule=overrule,
        )

    def exclude(self, cohort: str, *slides: str, reason: str = "excluded", undo: bool = False) -> None:
        """Keep slides out of embedding and of bags."""
        from slidelake.data.ingest.add_slides import exclude_slides

        exclude_slides(self._writable(), cohort, slides, None if undo else reason or "excluded")

    def preview(
        self, cohort: str, folder: Place, *, extractor: str = "resnet18", recipe: str | dict[str, Any] | None = None
    ) -> dict[str, int]:
        """Draw the tissue and the patches that an extractor would keep, count them, and write `index.html`."""
        from slidelake.reports.preview import preview
        from slidelake.workflows.embed.request import Request, resolve

        tiling = resolve(Request(encoder=extractor, recipe=recipe), self._existing, check=False).recipe.tiling
        return preview([slide for slide in self._store.slides(cohort) if slide["uri"]], tiling, Path(folder))

    def embed(
        self,
        cohort: str,
        extractor: str | Sequence[str],
        *,
        weights: Place | None = None,
        recipe: str | dict[str, Any] | None = None,
        name: str | None = None,
        precision: str | None = None,
        shard: tuple[int, int] = (0, 1),
        max_unreadable: float = MAX_UNREADABLE,
        timeout: float = TIMEOUT_S,
    ) -> Embedded:
        """Embed whatever is missing. With `shard=(i, n)`, only the i-th of n parts of the cohort, from 0."""
        from slidelake.workflows.embed.embed_slides import Limits, embed, shard_of
        from slidelake.workflows.embed.request import Request, resolve

        store, encoders = self._writable(), [extractor] if isinstance(extractor, str) else extractor
        if len(encoders) > 1 and (weights or name):
            raise InputError(
                "--weights and --as are for one extractor. Embed each on its own, or describe each in YAML."
            )
        given = {"weights": weights, "recipe": recipe, "name": name, "precision": precision}
        wanted = [resolve(Request.parse(given | {"encoder": it}, source="embed"), store) for it in encoders]
        slides = store.slides(cohort)
        if imported := sum(not slide["uri"] for slide in slides):
            log.warning("%s slides came as vectors, with no slide file, so they cannot be embedded.", f"{imported:,}")
        embedded = embed(store, shard_of(slides, *shard), wanted, self._resources, Limits(max_unreadable, timeout))
        if not embedded.slides:
            log.info("Nothing to embed.")
        return embedded

    def import_features(
        self,
        cohort: str,
        *paths: Place,
        extractor: str,
        patient_regex: str | None = None,
        manifest: Place | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
        mpp: float | None = None,
        patch_um: float | None = None,
        replace: bool = False,
    ) -> dict[str, int]:
        """Import TRIDENT, STAMP, CLAM or Parquet feature files."""
        from slidelake.data.ingest.import_features import import_features

        return import_features(
            self._writable(new=True),
            cohort,
            paths,
            extractor=extractor,
            patient_regex=patient_regex,
            manifest=manifest,
            sheet=sheet,
            encoding=encoding,
            mpp=mpp,
            patch_um=patch_um,
            replace=replace,
        )

    def export_features(self, cohort: str, folder: Place, *, extractor: str, format: Format) -> int:
        from slidelake.data.ingest.export_features import export_features

        return export_features(self._existing, cohort, Path(folder), extractor=extractor, format=format)

    def sql(self, query: str, /, **parameters: Any) -> duckdb.DuckDBPyRelation:
        """A DuckDB relation. `parameters` are bound to `$name`."""
        return Session(self._existing).sql(query, parameters)

    def query(self, name: str, /, **arguments: Any) -> duckdb.DuckDBPyRelation:
        """Run a named query, or a `.sql` file."""
        return Session(self._existing).query(name, **arguments)

    def at(self, study: str) -> Lake:
        """The lake as a study's latest run saw it, for reading."""
        lake = Lake(self.uri)
        lake._store = self._store.kept(latest_run(self._existing, study).record["snapshot"])
        return lake

    def similar(
        self,
        cohort: str,
        slide: str,
        patch: int,
        *,
        extractor: str,
        k: int = 20,
        among: str = "",
        sheet: Place | None = None,
    ) -> pa.Table:
        """The patches most like one. `among` is a condition on `slides`; `sheet` is where to save their picture."""
        from slidelake.data.sql.nearest import search

        hits = search(
            self._existing, lambda sql: Session(self._store).sql(sql), extractor, cohort, slide, patch, k, among
        )
        if sheet and hits.num_rows:
            from slidelake._util.outputs import replacing
            from slidelake.reports.contact_sheet import hits_sheet

            slides = {(it["cohort"], it["slide"]): it for it in self._store["slides"].read().to_pylist()}
            with replacing(Path(sheet)) as draft:
                hits_sheet(hits.to_pylist(), slides).save(draft, "jpeg" if draft.suffix in (".jpg", ".jpeg") else "png")
        return hits

    def bags(
        self,
        extractor: str,
        patients: str,
        *,
        slides: str = NOT_NORMAL,
        patches: str | None = None,
        bag_size: int | None = None,
    ) -> BagDataset:
        """A PyTorch dataset of the patients whom a query gives, with its other columns."""
        from slidelake.workflows.study.bag_dataset import bag_dataset

        return bag_dataset(self._existing, extractor, patients, slides=slides, patches=patches, bag_size=bag_size)

    def run(
        self, study: Place | Mapping[str, Any], *, skip_failed: bool = False, data_parallel: bool = False
    ) -> StudyResults:
        """Embed what a study lacks, train the fits that are missing, evaluate, report, and log to MLflow."""
        from slidelake.reports.results import Results
        from slidelake.tracking.server import Server
        from slidelake.workflows.study.publish import publish, report_uri
        from slidelake.workflows.study.run_study import run_study
        from slidelake.workflows.study.study_file import load_study

        parsed, store, server = load_study(study), self._writable(), Server.of(self.uri)
        server.require_reachable()
        results = Results(
            store, run_study(store, parsed, self._resources, skip_failed=skip_failed, data_parallel=data_parallel)
        )
        publish(store, server, results.run)
        return StudyResults(results.leaderboard(), results.table("metrics"), report_uri(store, parsed.name))

    def dry_run(self, study: Place | Mapping[str, Any]) -> Forecast:
        """Check a study, and say what running it would embed and fit."""
        from slidelake.workflows.study.preparation import forecast
        from slidelake.workflows.study.study_file import load_study

        return forecast(self._existing, load_study(study))

    def export_model(
        self, study: str, folder: Place, *, configuration: str | None = None, population: str | None = None
    ) -> str:
        """Write a study's model as a folder, and return the name of its configuration."""
        from slidelake.workflows.predict.saved_model import Model

        store = self._existing
        model = Model.from_run(store, latest_run(store, study), configuration=configuration, population=population)
        model.save(Path(folder))
        return model.card.configuration

    def predict(
        self,
        model: Place,
        *paths: Place,
        out: Place | None = None,
        cohort: str | None = None,
        configuration: str | None = None,
        population: str | None = None,
        patient_regex: str | None = None,
        mpp: float | None = None,
        weights: Place | None = None,
        extractor: str | None = None,
        slides: str | None = None,
        heatmaps: bool = True,
        keep_scores: bool = False,
    ) -> pa.Table:
        """Score files, or a `cohort` of the lake, with a study's name, a model's folder or an MLflow model URI."""
        from slidelake.workflows.predict.predict_slides import Options, predict_cohort, predict_files

        if bool(paths) == bool(cohort):
            raise InputError("Give either slides, or --cohort for one that is in the lake.")
        if keep_scores and not cohort:
            raise InputError(
                "--keep-scores keeps them beside the slides in the lake. Add the slides, and give --cohort."
            )
        loaded = self._model(os.fspath(model), configuration=configuration, population=population)
        options = Options(
            Path(out) if out else None, heatmaps, keep_scores, Path(weights) if weights else None, extractor, slides
        )
        if cohort:
            return predict_cohort(loaded, self._writable(), cohort, options, self._resources)
        return predict_files(loaded, paths, options, self._resources, patient_regex=patient_regex, mpp=mpp)

    def _model(self, name: str, **choice: str | None) -> Model:
        from slidelake.workflows.predict.saved_model import Model

        is_folder, is_uri = (
            Path(name, "model.json").exists(),
            name.startswith(("runs:/", "models:/", "mlflow-artifacts:/")),
        )
        if (is_folder or is_uri) and any(choice.values()):
            raise InputError(f"{name} is one model already. --configuration and --population are for a study's name.")
        if is_uri:
            from slidelake.tracking.mlflow_logging import download_model
            from slidelake.tracking.server import Server

            with tempfile.TemporaryDirectory() as folder:
                return Model.load(download_model(Server.of(self.uri), name, Path(folder)))
        if is_folder or (Path(name).is_dir() and self._store["runs"].open() is None):
            return Model.load(Path(name))
        return Model.from_run(self._store, latest_run(self._existing, name), **choice)

    def status(self) -> dict[str, pa.Table]:
        """The cohorts, their vectors, the slides that failed, and the studies."""
        from slidelake.data.sql.status import status

        return status(self._existing)

    def check(self) -> list[str]:
        """Read everything that is stored. Returns what is wrong, which is usually nothing."""
        from slidelake.data.store.check import check

        return check(self._existing)

    def recover(self) -> int:
        """List again the slides whose vectors `check` reports as orphans, and count them."""
        from slidelake.data.ingest.recovery import recover_slides

        return recover_slides(self._writable())

    def compact(self, *, index: bool = False, now: bool = False) -> int:
        """Tidy the lake and return the bytes freed. `now` frees even what running queries may still be reading."""
        from slidelake.data.store.upkeep import compact

        return compact(self._writable(), grace=datetime.timedelta(hours=0 if now else 1), index=index)

    def removal(
        self,
        cohort: str | None = None,
        *,
        patients: Names = ...,
        slides: Names = ...,
        extractor: str | None = None,
        labels: str | None = None,
        study: str | None = None,
        purge: bool = False,
        keep: Sequence[str] = (),
    ) -> Removal:
        """What `remove` would do: read its `effects`, then call its `carry_out`.

        `keep` names patients who once had a slide of one who is purged, and who are other people.
        """
        from slidelake.workflows.remove import plan_removal

        return plan_removal(
            self._writable(), cohort, patients, slides, extractor, labels, study, purge=purge, keep=keep
        )

    def remove(self, cohort: str | None = None, **what: Any) -> None:
        """Remove a cohort, its `patients`, `slides` or `labels`, an `extractor` or a `study`. Slide files stay.

        An empty name or list is refused: it never stands for the whole cohort.
        """
        self.removal(cohort, **what).carry_out()

    def readmit(self, cohort: str, *, patients: Names = ..., slides: Names = ...) -> None:
        """Let purged `patients` or `slides` be added again. With neither, all that was purged from the cohort."""
        from slidelake.workflows.remove import readmit_purged

        readmit_purged(self._writable(), cohort, patients, slides)
