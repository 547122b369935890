"""Writing a finished run's report, and logging the run, once."""

import shutil
from contextlib import suppress
from pathlib import Path

from slidelake._util import remote
from slidelake._util.console import log
from slidelake._util.outputs import file_name
from slidelake._util.settings import digest
from slidelake.data.store.runs import Run, latest_run, read_runs
from slidelake.data.store.store import Store
from slidelake.tracking.server import Server


def report_uri(store: Store, study: str) -> str:
    """Return where a study's report is in the lake."""
    return f"{store.root}/reports/{file_name(study)}.html"


def _receipts(store: Store, server: Server) -> str:
    """Return the folder of notes on what was logged. It is inside the lake's MLflow folder, and so goes with it."""
    return f"{server.folder or f'{store.root}/reports'}/.logged"


def publish(store: Store, server: Server, run: Run) -> None:
    """Write the run's report and log it to MLflow, unless both were done already."""
    # A receipt spares a finished study the seconds that importing MLflow takes.
    if remote.exists(_receipt(store, server, run)) and remote.exists(report_uri(store, run.study)):
        return
    _write(store, server, run)
    # The report and MLflow's tags must end as the latest run's, whichever process writes them last.
    while (latest := latest_run(store, run.study)).id != run.id:
        log.warning(
            "Another run of %s has finished since this one. SQL, the report and MLflow show that one.", run.study
        )
        run = latest
        _write(store, server, run)


def _write(store: Store, server: Server, run: Run) -> None:
    from slidelake.reports.results import Results
    from slidelake.reports.study_page import study_page
    from slidelake.tracking.mlflow_logging import log_run
    from slidelake.workflows.predict.saved_model import Model

    def save_model(population: str, folder: Path) -> None:
        Model.from_run(store, run, population=population).save(folder)

    results = Results(store, run)
    page = study_page(results)
    remote.write_bytes(report_uri(store, run.study), page.encode())
    log_run(server, store, results, page, save_model)
    remote.write_bytes(_receipt(store, server, run), b"")


def _receipt(store: Store, server: Server, run: Run) -> str:
    return f"{_receipts(store, server)}/{digest(run.id, server.shown)}"


def retract(store: Store, runs: list[Run]) -> None:
    """Delete what was published of runs that are about to be deleted."""
    latest = {run.study: run.id for run in read_runs(store)}
    for run in runs:
        if latest[run.study] == run.id:
            system, path = remote.filesystem(report_uri(store, run.study))
            with suppress(FileNotFoundError):
                system.delete_file(path)
    if runs and remote.exists(f"{store.root}/mlflow"):
        from slidelake.tracking.mlflow_logging import forget_runs

        server = Server.own(store.root)
        forget_runs(server, runs)
        shutil.rmtree(_receipts(store, server), ignore_errors=True)  # a later run may have shared their configurations
