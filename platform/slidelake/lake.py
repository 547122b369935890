"""The Python interface. Each method imports what it needs, so that a query waits for neither PyTorch nor Ray."""

from __future__ import annotations

import datetime
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slidelake._util import notebook, remote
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
    from slidelake.workflows.study.run_study import Forecast

AnyPath = str | os.PathLike[str]

_MLFLOW_SCHEMES = ("runs:/", "models:/", "mlflow-artifacts:/")


@dataclass(frozen=True)
class StudyResults:
    """What `Lake.run` returns. A notebook shows it as its leaderboard.

    Attributes
    ----------
    leaderboard : pyarrow.Table
        A row for each set of `patients` and `configuration`, best first. It has the main `metric`'s `value`, its 95%
        interval from `low` to `high`, and the paired difference from the linear baseline as `over_linear`,
        `over_linear_low` and `over_linear_high`. Two more columns hold the same as text, as the console prints it.
    metrics : pyarrow.Table
        Every score of the run.
    report : str
        The path or URI of the HTML report.
    """

    leaderboard: pa.Table
    metrics: pa.Table
    report: str

    @property
    def summary(self) -> pa.Table:
        """The leaderboard as the console prints it, with each value and its interval in one cell."""
        return self.leaderboard.select(range(self.leaderboard.column_names.index("metric")))

    def _repr_html_(self) -> str:
        text_columns = set(self.summary.column_names) - {"patients", "configuration"}
        return notebook.table_html(self.leaderboard.drop_columns(list(text_columns)))


class Lake:
    """A folder or `s3://` prefix that holds cohorts, their vectors and labels, and the results of studies.

    Get one from `slidelake.open`, which describes the parameters.
    """

    def __init__(
        self,
        uri: AnyPath,
        *,
        address: str | None = None,
        cpus: int | None = None,
        gpus: int | None = None,
        autoscale: bool = False,
        memory_gb: float | None = None,
        scratch: AnyPath | None = None,
        ray: bool = True,
    ) -> None:
        self.uri = remote.resolve(uri)
        self._resources = Resources(
            address=address or os.environ.get("RAY_ADDRESS") or None,
            cpus=cpus,
            gpus=gpus,
            autoscale=autoscale,
            memory_gb=memory_gb,
            scratch=scratch,
            ray=ray,
        )
        self._store = Store(self.uri)
        self._commits_are_atomic = False
        notebook.show_tables_as_html()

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
        *paths: AnyPath,
        patient_regex: str | None = None,
        mpp: float | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
        replace: bool = False,
        read_whole: bool = False,
    ) -> dict[str, int]:
        """Add slide files to a cohort. The files stay where they are, and the lake keeps their paths.

        Parameters
        ----------
        cohort : str
            The cohort's name. It is created if it is new.
        *paths : str or path
            Slide files, folders, `s3://` prefixes or manifests, which are tables with a row for each slide.
        patient_regex : str, optional
            A pattern that finds the patient in a slide's name. TCGA and CPTAC names need none.
        mpp : float, optional
            The scale in µm per pixel, for slides that state no believable scale.
        sheet, encoding : str, optional
            A manifest's worksheet and text encoding, as for `add_labels`.
        replace : bool, default=False
            Let these files and their patients take the place of slides of the same names.
        read_whole : bool, default=False
            Hash every byte now, rather than in `embed`, so that a new modification time does not cost a slide
            its vectors.

        Returns
        -------
        dict of str to int
            How many slides were `added`, `moved`, `unchanged` and so on. Those under `purged` were skipped.

        Examples
        --------
        >>> counts = lake.add_slides("demo", "slides", patient_regex="P[0-9]+")
        """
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
        file: AnyPath,
        *,
        id: str | None = None,
        sheet: str | None = None,
        name: str | None = None,
        encoding: str | None = None,
        replace: bool = False,
        overrule: bool = False,
    ) -> LabelsAdded:
        """Add a clinical table to a cohort. Its columns appear in the `labels` relation.

        Parameters
        ----------
        cohort : str
            The cohort's name. Its slides may be added before or after the table.
        file : str or path
            A CSV, TSV, Excel, ODS or Parquet file. The same file added again replaces itself.
        id : str, optional
            The column that names the patient or the slide. By default, the one that matches the most patients.
        sheet : str, optional
            A workbook's worksheet. By default, the first that holds a table.
        name : str, optional
            The table's name in the lake. By default, the file's name.
        encoding : str, optional
            A text file's encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        replace : bool, default=False
            Replace a table of the same name from another folder, rather than keep both.
        overrule : bool, default=False
            Let this table's values stand where other tables disagree.

        Returns
        -------
        LabelsAdded
            It has the `id_column`, how many patients `matched`, the names that are `without_row` or
            `not_in_cohort`, and how many patients are `disputed` in each column.

        Examples
        --------
        >>> unlabelled = lake.add_labels("demo", "labels.csv").without_row
        """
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
        """Keep slides out of embedding and of bags, without removing them.

        Parameters
        ----------
        cohort : str
            The cohort's name.
        *slides : str
            The slides' names.
        reason : str, default="excluded"
            A note, which the `slides` relation shows in its column `excluded`.
        undo : bool, default=False
            Let the slides back in.

        Examples
        --------
        >>> lake.exclude("demo", "P07-HE", reason="out of focus")
        """
        from slidelake.data.ingest.add_slides import exclude_slides

        exclude_slides(self._writable(), cohort, slides, None if undo else reason or "excluded")

    def preview(
        self, cohort: str, folder: AnyPath, *, extractor: str = "resnet18", recipe: str | dict[str, Any] | None = None
    ) -> dict[str, int]:
        """Draw each slide's tissue and the patches that `embed` would cut from it.

        Parameters
        ----------
        cohort : str
            The cohort's name.
        folder : str or path
            Where to write the pictures and `index.html`, which lists the worst slides first.
        extractor : str, default="resnet18"
            The encoder or extractor whose recipe to show.
        recipe : str or dict, optional
            Another recipe, as for `embed`.

        Returns
        -------
        dict of str to int
            The number of patches of each slide.

        Examples
        --------
        >>> patches = lake.preview("demo", "previews", recipe={"min_tissue": 0.5})
        """
        from slidelake.reports.preview import preview
        from slidelake.workflows.embed.request import Request, resolve

        tiling = resolve(Request(encoder=extractor, recipe=recipe), self._existing, check=False).recipe.tiling
        return preview([slide for slide in self._store.slides(cohort) if slide["uri"]], tiling, Path(folder))

    def embed(
        self,
        cohort: str,
        extractor: str | Sequence[str],
        *,
        weights: AnyPath | None = None,
        recipe: str | dict[str, Any] | None = None,
        name: str | None = None,
        precision: str | None = None,
        shard: tuple[int, int] = (0, 1),
        max_unreadable: float = MAX_UNREADABLE,
        timeout: float = TIMEOUT_S,
    ) -> Embedded:
        """Cut a cohort's slides into patches, and store their vectors. Slides that have vectors are skipped.

        Parameters
        ----------
        cohort : str
            The cohort's name.
        extractor : str or list of str
            An encoder's name, `timm:NAME`, a YAML file that describes an encoder, or an extractor of the lake. Give
            a list for several.
        weights : str or path, optional
            The encoder's checkpoint, in place of the hub's. This is for a single extractor.
        recipe : str or dict, optional
            How patches are cut: a preset, changes to the default, or both, as in `"hrd-paper,overlap=0.5"`.
        name : str, optional
            A single extractor's name in the lake. By default, the encoder's name.
        precision : {"default", "fp8"}, optional
            With `"fp8"`, a GPU multiplies in 8 bits. Such vectors get an extractor of their own.
        shard : (int, int), default=(0, 1)
            With `(i, n)`, embed only part i of n parts of the cohort. Parts count from 0.
        max_unreadable : float, default=0.05
            A slide fails if damage costs it more than this share of its patches.
        timeout : float, default=600
            A slide fails if it makes no progress for this many seconds.

        Returns
        -------
        Embedded
            It has the `slides`, `patches` and `seconds`, and the share of the time that devices `waited` for pixels.

        Examples
        --------
        >>> embedded = lake.embed("demo", "resnet18")
        """
        from slidelake.workflows.embed.embed_slides import Limits, embed, shard_of
        from slidelake.workflows.embed.request import Request, resolve

        store = self._writable()
        encoders = [extractor] if isinstance(extractor, str) else extractor
        if len(encoders) > 1 and (weights or name):
            raise InputError(
                "--weights and --as are for one extractor. Embed each on its own, or describe each in YAML."
            )
        options = {"weights": weights, "recipe": recipe, "name": name, "precision": precision}
        extractors = [
            resolve(Request.parse(options | {"encoder": encoder}, source="embed"), store) for encoder in encoders
        ]
        slides = store.slides(cohort)
        if imported := sum(not slide["uri"] for slide in slides):
            log.warning("%s slides came as vectors, with no slide file, so they cannot be embedded.", f"{imported:,}")
        embedded = embed(store, shard_of(slides, *shard), extractors, self._resources, Limits(max_unreadable, timeout))
        if not embedded.slides:
            log.info("There is nothing to embed.")
        return embedded

    def export_features(self, cohort: str, folder: AnyPath, *, extractor: str, format: Format) -> int:
        """Write a cohort's vectors as another tool's feature files, with a table of them in `slides.csv`.

        Parameters
        ----------
        cohort : str
            The cohort's name.
        folder : str or path
            Where to write. Files of the same names are replaced.
        extractor : str
            The extractor whose vectors to write.
        format : {"trident", "stamp", "stamp1", "clam", "parquet"}
            The files' layout: `"trident"`, `"stamp"`, `"stamp1"`, `"clam"` or `"parquet"`.

        Returns
        -------
        int
            The number of feature files.

        Examples
        --------
        >>> files = lake.export_features("demo", "features", extractor="resnet18", format="stamp")
        """
        from slidelake.data.ingest.export_features import export_features

        return export_features(self._existing, cohort, Path(folder), extractor=extractor, format=format)

    def import_features(
        self,
        cohort: str,
        *paths: AnyPath,
        extractor: str,
        patient_regex: str | None = None,
        manifest: AnyPath | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
        mpp: float | None = None,
        patch_um: float | None = None,
        replace: bool = False,
    ) -> dict[str, int]:
        """Import vectors from TRIDENT, STAMP, CLAM or Parquet files, with one file for each slide.

        Parameters
        ----------
        cohort : str
            The cohort's name. It is created if it is new.
        *paths : str or path
            Feature files, or folders of them.
        extractor : str
            A name for these vectors in the lake.
        patient_regex : str, optional
            A pattern that finds the patient in a file's name.
        manifest : str or path, optional
            A table of files and their patients, such as STAMP's slide table.
        sheet, encoding : str, optional
            The manifest's worksheet and text encoding, as for `add_labels`.
        mpp : float, optional
            The slides' scale in µm per pixel, which converts coordinates between pixels and micrometres.
        patch_um : float, optional
            A patch's side in µm, for STAMP 1's files, which do not state it.
        replace : bool, default=False
            Let these files and their patients take the place of slides of the same names.

        Returns
        -------
        dict of str to int
            How many slides were `imported`, `updated` or `there already`. Those under `purged` were skipped.

        Examples
        --------
        >>> counts = lake.import_features("copy", "features", extractor="imported", manifest="features/slides.csv")
        """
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

    def table(self, query: AnyPath, /, **parameters: Any) -> pa.Table:
        """Run SQL or a named query, and return its whole result.

        Parameters
        ----------
        query : str or path
            One `SELECT` statement, the name of a query that ships with slidelake, or the path of a `.sql` file.
        **parameters
            Values for the query's own parameters, which it writes as `$name`.

        Returns
        -------
        pyarrow.Table
            The result, in memory. For one that may not fit, use `sql` or `query`.

        Examples
        --------
        >>> slides = lake.table("SELECT slide, patches FROM embedded WHERE cohort = $cohort", cohort="demo")
        >>> leaderboard = lake.table("leaderboard", study="demo").to_pandas()
        """
        query = os.fspath(query)
        is_named = query.replace("-", "_").isidentifier() or query.endswith(".sql")
        return Session.table(self.query(query, **parameters) if is_named else self.sql(query, **parameters))

    def sql(self, query: str, /, **parameters: Any) -> duckdb.DuckDBPyRelation:
        """Start a SQL query whose result you can stream, or narrow with DuckDB's own methods.

        Parameters
        ----------
        query : str
            One `SELECT` statement.
        **parameters
            Values for the query's own parameters, which it writes as `$name`.

        Returns
        -------
        duckdb.DuckDBPyRelation
            It need not be read to its end. After Ctrl-C it raises DuckDB's own error, not `KeyboardInterrupt`.

        Examples
        --------
        >>> batches = lake.sql("FROM embeddings_resnet18 WHERE patient = $who", who="P01").to_arrow_reader()
        """
        return Session(self._existing).sql(query, parameters)

    def query(self, name: AnyPath, /, **arguments: Any) -> duckdb.DuckDBPyRelation:
        """Start a named query, as `sql` starts one that you write out.

        Parameters
        ----------
        name : str or path
            The name of a query that ships with slidelake, or the path of a `.sql` file.
        **arguments
            Values for the query's own parameters. The command `slidelake query` lists them.

        Returns
        -------
        duckdb.DuckDBPyRelation
            The same kind of result as `sql` gives.

        Examples
        --------
        >>> rows = lake.query("leaderboard", study="demo").fetchall()
        """
        return Session(self._existing).query(os.fspath(name), **arguments)

    def at(self, study: str) -> Lake:
        """Open the lake as a study's latest run saw it, whatever has changed since.

        Parameters
        ----------
        study : str
            The study's name.

        Returns
        -------
        Lake
            A lake that is only for reading.

        Examples
        --------
        >>> labels = lake.at("demo").table("FROM labels")
        """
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
        sheet: AnyPath | None = None,
    ) -> pa.Table:
        """Find the patches, of any cohort, that have the highest cosine similarity to one patch.

        Parameters
        ----------
        cohort, slide : str
            The names of the patch's cohort and slide.
        patch : int
            The patch's number in its slide, from 0.
        extractor : str
            The extractor whose vectors to compare.
        k : int, default=20
            How many patches to find.
        among : str, optional
            A SQL condition on the `slides` relation. Only slides that meet it are searched.
        sheet : str or path, optional
            A PNG or JPEG file in which to save a contact sheet of the patches.

        Returns
        -------
        pyarrow.Table
            Each patch's cohort, patient, slide, number, position and `similarity`, with the most similar first.

        Examples
        --------
        >>> hits = lake.similar("demo", "P01-HE", 12, extractor="resnet18", among="patient <> 'P01'")
        """
        from slidelake.data.sql.nearest import search

        hits = search(
            self._existing, lambda sql: Session(self._store).sql(sql), extractor, cohort, slide, patch, k, among
        )
        if sheet and hits.num_rows:
            from slidelake._util.outputs import replacing
            from slidelake.reports.contact_sheet import hits_sheet

            slides = {(row["cohort"], row["slide"]): row for row in self._store["slides"].read().to_pylist()}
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
        """Make a PyTorch dataset with a bag of vectors for each patient, to train a model of your own.

        Parameters
        ----------
        extractor : str
            The extractor whose vectors to read.
        patients : str
            SQL that gives `cohort`, `patient` and any other columns, with one row for each patient.
        slides, patches : str, optional
            SQL conditions on the relations of those names. By default, only normal tissue is left out.
        bag_size : int, optional
            Draw at most this many patches, anew each time, with PyTorch's random generator. By default, all.

        Returns
        -------
        BagDataset
            An item has the query's columns, `features` (patches, dim) and, where coordinates are known,
            `positions` (patches, 3). The dataset's `collate_fn` pads bags into a batch, and adds their `mask`.

        Examples
        --------
        >>> from torch.utils.data import DataLoader
        >>> bags = lake.bags("resnet18", "SELECT cohort, patient, tumour_percent FROM labels")
        >>> loader = DataLoader(bags, batch_size=8, shuffle=True, collate_fn=bags.collate_fn)
        """
        from slidelake.workflows.study.bag_dataset import bag_dataset

        return bag_dataset(self._existing, extractor, patients, slides=slides, patches=patches, bag_size=bag_size)

    def run(
        self, study: AnyPath | Mapping[str, Any], *, skip_failed: bool = False, data_parallel: bool = False
    ) -> StudyResults:
        """Run a study: embed what it lacks, train the missing fits, score them, write a report and log to MLflow.

        Parameters
        ----------
        study : str, path or dict
            The study's YAML file, or a dictionary with the same keys.
        skip_failed : bool, default=False
            Go on without the slides that fail to embed, rather than stop before training.
        data_parallel : bool, default=False
            Share each batch among the workers, rather than give each worker its own fits.

        Returns
        -------
        StudyResults
            It has the `leaderboard` and all `metrics` as Arrow tables, and the path of the `report`.

        Examples
        --------
        >>> leaderboard = lake.run("study.yaml").leaderboard.to_pandas()
        """
        from slidelake.reports.results import Results
        from slidelake.tracking.server import Server
        from slidelake.workflows.study.publish import publish, report_uri
        from slidelake.workflows.study.run_study import run_study
        from slidelake.workflows.study.study_file import load_study

        parsed = load_study(study)
        store = self._writable()
        server = Server.of(self.uri)
        server.require_reachable()
        results = Results(
            store, run_study(store, parsed, self._resources, skip_failed=skip_failed, data_parallel=data_parallel)
        )
        publish(store, server, results.run)
        return StudyResults(results.leaderboard(), results.table("metrics"), report_uri(store, parsed.name))

    def dry_run(self, study: AnyPath | Mapping[str, Any]) -> Forecast:
        """Check a study, and say what running it would embed and train.

        Parameters
        ----------
        study : str, path or dict
            The study's YAML file, or a dictionary with the same keys.

        Returns
        -------
        Forecast
            It has each extractor's `slides_to_embed`, the `configurations`, the `fits` and the `finished_fits`.

        Examples
        --------
        >>> fits = lake.dry_run("study.yaml").fits
        """
        from slidelake.workflows.study.run_study import forecast
        from slidelake.workflows.study.study_file import load_study

        return forecast(self._existing, load_study(study))

    def export_model(
        self, study: str, folder: AnyPath, *, configuration: str | None = None, population: str | None = None
    ) -> str:
        """Write one of a study's models as a folder, which `predict` can use without the lake.

        Parameters
        ----------
        study : str
            The study's name.
        folder : str or path
            Where to write the model.
        configuration, population : str, optional
            Which of the study's models to write, as for `predict`.

        Returns
        -------
        str
            The name of the model's configuration.

        Examples
        --------
        >>> name = lake.export_model("demo", "model", configuration="resnet18 attmil")
        """
        from slidelake.workflows.predict.saved_model import Model

        store = self._existing
        model = Model.from_run(store, latest_run(store, study), configuration=configuration, population=population)
        model.save(Path(folder))
        return model.card.configuration

    def predict(
        self,
        model: AnyPath,
        *paths: AnyPath,
        out: AnyPath | None = None,
        cohort: str | None = None,
        configuration: str | None = None,
        population: str | None = None,
        patient_regex: str | None = None,
        mpp: float | None = None,
        weights: AnyPath | None = None,
        extractor: str | None = None,
        slides: str | None = None,
        heatmaps: bool = True,
        keep_scores: bool = False,
    ) -> pa.Table:
        """Score patients with a trained model, and draw heatmaps of their slides.

        Parameters
        ----------
        model : str or path
            A study's name, an exported model's folder, or an MLflow model URI such as `models:/hrd@champion`.
        *paths : str or path
            Slide files, folders or a manifest. They are not added to the lake.
        out : str or path, optional
            A folder for `predictions.csv` and each patient's page. By default, no files are written.
        cohort : str, optional
            A cohort of the lake to score, in place of `paths`. Vectors that it lacks are made and kept.
        configuration : str, optional
            Which of a study's models to use. By default, the best on inner validation, which may be `linear`.
        population : str, optional
            Which population's model to use, if the study has several.
        patient_regex : str, optional
            A pattern that finds the patient in a file's name. Slides of one patient get one score.
        mpp : float, optional
            The scale in µm per pixel, for slides that state no believable scale.
        weights : str or path, optional
            Where the encoder's weights are on this machine, if they came from a local file.
        extractor : str, optional
            With `cohort`, the lake's name for the model's extractor, or a new name to embed under.
        slides : str, optional
            A SQL condition in place of the study's `slides`. With `"true"`, every slide is scored.
        heatmaps : bool, default=True
            Write each patient's page, pictures and GeoJSON under `out`.
        keep_scores : bool, default=False
            With `cohort`, keep each patch's score in the lake's `patch_scores` relation.

        Returns
        -------
        pyarrow.Table
            A row for each patient, with the columns of `predictions.csv`.

        Examples
        --------
        >>> scores = lake.predict("demo", "new.svs", out="predictions")
        """
        from slidelake.workflows.predict.predict_slides import Options, predict_cohort, predict_files

        if bool(paths) == bool(cohort):
            raise InputError("Give either slides or --cohort, which names a cohort of the lake.")
        if keep_scores and not cohort:
            raise InputError("--keep-scores needs slides that are in the lake. Add the slides, and give --cohort.")
        loaded = self._load_model(os.fspath(model), configuration=configuration, population=population)
        options = Options(
            Path(out) if out else None, heatmaps, keep_scores, Path(weights) if weights else None, extractor, slides
        )
        if cohort:
            return predict_cohort(loaded, self._writable(), cohort, options, self._resources)
        return predict_files(loaded, paths, options, self._resources, patient_regex=patient_regex, mpp=mpp)

    def _load_model(self, name: str, **choice: str | None) -> Model:
        from slidelake.workflows.predict.saved_model import Model

        is_folder = Path(name, "model.json").exists()
        is_uri = name.startswith(_MLFLOW_SCHEMES)
        if (is_folder or is_uri) and any(choice.values()):
            raise InputError(f"{name} is one model already. --configuration and --population are for a study's name.")
        if is_uri:
            from slidelake.tracking.client import download_model
            from slidelake.tracking.server import Server

            with tempfile.TemporaryDirectory() as folder:
                return Model.load(download_model(Server.of(self.uri), name, Path(folder)))
        if is_folder or (Path(name).is_dir() and self._store["runs"].open() is None):
            return Model.load(Path(name))
        return Model.from_run(self._store, latest_run(self._existing, name), **choice)

    def status(self) -> dict[str, pa.Table]:
        """Summarise what the lake holds, and whether its studies are up to date.

        Returns
        -------
        dict of str to pyarrow.Table
            The tables `Cohorts`, `Label tables`, `Vectors`, `Failed slides` and `Studies`.

        Examples
        --------
        >>> failed = lake.status()["Failed slides"]
        """
        from slidelake.data.sql.status import status

        return notebook.TitledTables(status(self._existing))

    def check(self) -> list[str]:
        """Read every table and vector, to find missing or damaged files and orphaned vectors.

        Returns
        -------
        list of str
            Each problem with its remedy. The list is empty if the lake is sound.

        Examples
        --------
        >>> problems = lake.check()
        """
        from slidelake.data.store.check import check

        return check(self._existing)

    def recover(self) -> int:
        """Put back into the `slides` table the slides whose vectors `check` reports as orphans.

        Returns
        -------
        int
            The number of slides that were recovered.

        Examples
        --------
        >>> slides = lake.recover()
        """
        from slidelake.data.ingest.slide_table import recover_slides

        return recover_slides(self._writable())

    def compact(self, *, index: bool = False, now: bool = False) -> int:
        """Merge small files, and free the space of versions that were replaced over an hour ago.

        Parameters
        ----------
        index : bool, default=False
            Also build the index that makes `similar` fast.
        now : bool, default=False
            Free the last hour's versions too. This is safe only if nothing else is using the lake.

        Returns
        -------
        int
            The bytes freed. This is negative while the lake still holds the old files beside the new ones.

        Examples
        --------
        >>> freed = lake.compact(index=True)
        """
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
        """Plan what `remove` would do, so that you can read it first.

        Parameters
        ----------
        cohort, patients, slides, extractor, labels, study, purge, keep
            As for `remove`.

        Returns
        -------
        Removal
            Its `effects` say what would be removed, and its `carry_out()` removes it.

        Examples
        --------
        >>> effects = lake.removal("demo", patients=["P07"], purge=True).effects
        """
        from slidelake.workflows.remove import plan_removal

        return plan_removal(
            self._writable(), cohort, patients, slides, extractor, labels, study, purge=purge, keep=keep
        )

    def remove(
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
    ) -> None:
        """Remove data from the lake, without asking first. Slide files are never touched.

        An empty name or list is refused. Only leaving out `patients` and `slides` means the whole cohort.

        Parameters
        ----------
        cohort : str, optional
            The cohort to remove from. If nothing else is given, all its slides, vectors and labels are removed.
        patients, slides : list of str, optional
            Lists of names. Only these patients or slides of the cohort are removed.
        extractor : str, optional
            Remove only this extractor's vectors. Without a cohort, remove the extractor itself too.
        labels : str, optional
            Remove only this label table of the cohort.
        study : str, optional
            Remove this study's runs, fits and results. Give it alone.
        purge : bool, default=False
            Also erase the data from earlier versions, and delete the runs that used them.
        keep : list of str, optional
            With `purge`, a list of patients who once had a purged patient's slide, but who are other people.

        Examples
        --------
        >>> lake.remove("demo", patients=["P07"], purge=True)
        """
        self.removal(
            cohort,
            patients=patients,
            slides=slides,
            extractor=extractor,
            labels=labels,
            study=study,
            purge=purge,
            keep=keep,
        ).carry_out()

    def readmit(self, cohort: str, *, patients: Names = ..., slides: Names = ...) -> None:
        """Allow purged patients or slides to be added again. This does not bring their data back.

        Parameters
        ----------
        cohort : str
            The cohort's name.
        patients, slides : list of str, optional
            Lists of their names. By default, all that were purged from the cohort.

        Examples
        --------
        >>> lake.readmit("demo", patients=["P07"])
        """
        from slidelake.workflows.remove import readmit_purged

        readmit_purged(self._writable(), cohort, patients, slides)
