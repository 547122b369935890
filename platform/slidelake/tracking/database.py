"""MLflow's SQLite file, which is usually inside a lake."""

import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from slidelake._util.settings import digest
from slidelake.errors import SlidelakeError

_FILE = "mlflow.db"
_PLACES = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "model_versions": ["source", "storage_location"],
}


def artifacts(folder: Path, study: str) -> Path:
    return folder / "artifacts" / digest(study)[:16]


def create(file: Path) -> None:
    """Whole or not at all: MLflow takes seconds over it, and cannot go on from a file that it left half made."""
    if file.exists():
        return
    import mlflow

    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as beside:
        mlflow.MlflowClient(f"sqlite:///{scratch}/{_FILE}")
        draft = shutil.copy(Path(scratch, _FILE), beside)
        try:
            os.link(draft, file)  # unlike a rename, it spares the file of a study that got there first
        except OSError:
            if not file.exists():
                Path(draft).rename(file)


def follow_lake(folder: Path) -> dict[str, str]:
    """Mend the absolute paths that MLflow keeps, if the lake was moved or copied. Returns each study's experiment."""
    if not (folder / _FILE).exists():
        return {}
    experiments: dict[str, str] = {}
    try:
        with closing(sqlite3.connect(folder / _FILE, timeout=60)) as database, database:
            rows = database.execute("SELECT experiment_id, name, artifact_location, lifecycle_stage FROM experiments")
            for number, study, old, stage in rows.fetchall():
                here = artifacts(folder, study)
                if old.endswith(f"/artifacts/{here.name}"):  # or else it is the user's own
                    experiments |= {study: str(number)} if stage == "active" else {}
                    if old != here.as_uri():
                        _repoint(database, old, here.as_uri())
    except sqlite3.Error as error:
        raise SlidelakeError(
            f"{folder / _FILE} cannot be used: {error}. If it is damaged, delete {folder} and run each study again."
        ) from None
    return experiments


def _repoint(database: sqlite3.Connection, old: str, new: str) -> None:
    for table, columns in _PLACES.items():
        for column in columns:
            database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old, new))
