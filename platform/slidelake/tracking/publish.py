"""Writing a finished run's report, and logging the run, once."""

import shutil
from contextlib import suppress

from slidelake import remote
from slidelake.outputs import file_name
from slidelake.reports.results import Results
from slidelake.settings import digest
from slidelake.store.runs import Run, read_runs
from slidelake.store.store import Store
from slidelake.tracking.server import Server


def report_uri(store: Store, study: str) -> str:
    return f"{store.root}/reports/{file_name(study)}.html"


def _receipts(store: Store, server: Server) -> str:
    """Inside the lake's own MLflow folder, so that they go when it does."""
    return f"{server.folder or f'{store.root}/reports'}/.logged"


def publish(store: Store, server: Server, results: Results) -> None:
    # A receipt spares a finished study the seconds that importing MLflow takes.
    report = report_uri(store, results.run.study)
    receipt = f"{_receipts(store, server)}/{digest(results.run.id, server.shown)}"
    if remote.exists(receipt) and remote.exists(report):
        return
    from slidelake.reports.study import study_page
    from slidelake.tracking.logbook import log_run

    remote.write_bytes(report, (page := study_page(results)).encode())
    log_run(server, store, results, page)
    remote.write_bytes(receipt, b"")


def retract(store: Store, runs: list[Run]) -> None:
    """Delete what was published of runs that are about to be deleted."""
    latest = {run.study: run.id for run in read_runs(store)}
    for run in runs:
        if latest[run.study] == run.id:
            system, path = remote.filesystem(report_uri(store, run.study))
            with suppress(FileNotFoundError):
                system.delete_file(path)
    if runs and remote.exists(f"{store.root}/mlflow"):
        from slidelake.tracking.logbook import forget_runs

        forget_runs(server := Server.own(store.root), runs)
        shutil.rmtree(_receipts(store, server), ignore_errors=True)  # a later run may have shared their configurations
