"""Where MLflow keeps its runs: at `MLFLOW_TRACKING_URI`, or in SQLite inside the lake."""

import os
import sys
import urllib.parse
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from slidelake._util import remote
from slidelake._util.settings import digest
from slidelake.errors import InputError, SlidelakeError

IN_TEMPORARY_FOLDER = "SLIDELAKE_IN_TEMPORARY_FOLDER"
"""The variable that `submit` sets for a job whose working folder Ray deletes afterwards."""

_DATABASES_WITHOUT_FILES = ("postgresql", "mysql", "mssql")
_LOCAL_UI = {
    "MLFLOW_MODEL_CATALOG_URI": "",  # fetched from GitHub otherwise
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
}


def require_lasting(uri: str) -> None:
    """Refuse a tracking URI whose runs or files would be deleted with a cluster job's folder."""
    if (file := _sqlite_file(uri)) and not file.is_absolute():
        raise InputError(
            f"The tracking URI {uri} is relative to the job's folder, which Ray deletes with the runs in it. Give "
            "--tracking-uri a server, or a file's full path on the head, with four slashes: sqlite:////data/mlflow.db."
        )
    if uri.startswith(_DATABASES_WITHOUT_FILES):
        raise InputError(
            "The tracking URI is a database's, which holds no files. MLflow would put the report and the model in the "
            "job's folder, which Ray deletes. Run `mlflow server` on the database, and give --tracking-uri its address."
        )


def artifact_folder(folder: Path, study: str) -> Path:
    """Return where a study's runs keep their files, inside MLflow's folder."""
    return folder / "artifacts" / digest(study)[:16]


def _sqlite_file(uri: str) -> Path | None:
    scheme, _, rest = uri.partition(":///")
    return Path(urllib.parse.unquote(rest.partition("?")[0])) if scheme.partition("+")[0] == "sqlite" else None


@dataclass(frozen=True)
class Server:
    """An MLflow tracking store: a server, a database, or the SQLite file inside a lake."""

    uri: str
    folder: Path | None  # set only for the lake's own store

    @classmethod
    def of(cls, root: str) -> Self:
        """Return the store that `MLFLOW_TRACKING_URI` names, or else the lake's own."""
        if uri := os.environ.get("MLFLOW_TRACKING_URI"):
            os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # two lines a run, among results
            if os.environ.get(IN_TEMPORARY_FOLDER):
                require_lasting(uri)
            file = _sqlite_file(uri)
            if file and not file.is_absolute():  # or else a run from another folder would count as logged
                scheme, _, rest = uri.partition(":///")
                uri = f"{scheme}:///{urllib.parse.quote(str(Path.cwd()))}/{rest}"
            return cls(uri, None)
        if remote.is_remote(root):
            raise InputError(
                f"{root} is a bucket, which cannot hold MLflow's SQLite file. Set MLFLOW_TRACKING_URI to a server, "
                "or to a file's full path, such as sqlite:////data/mlflow.db."
            )
        return cls.own(root)

    @classmethod
    def own(cls, root: str) -> Self:
        """Return the store inside the lake at `root`."""
        folder = Path(root, "mlflow")
        return cls(f"sqlite:///{urllib.parse.quote(str(folder))}/mlflow.db", folder)

    @property
    def shown(self) -> str:
        """The URI without any password, for messages."""
        parts = urllib.parse.urlsplit(self.uri)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @property
    def file(self) -> Path | None:
        """The store's file, if it is SQLite."""
        return _sqlite_file(self.uri)

    def artifacts(self, study: str) -> str | None:
        """Return where a new experiment keeps its files: beside a SQLite file, rather than in the working folder."""
        return artifact_folder(self.folder or self.file.parent / "mlruns", study).as_uri() if self.file else None

    def require_reachable(self) -> None:
        """Check that a server answers, so that a mistake shows before hours of training."""
        if self.uri.startswith(("http://", "https://")):
            import requests

            try:
                if (answer := requests.get(f"{self.uri.rstrip('/')}/health", timeout=15)).status_code >= 500:
                    answer.raise_for_status()  # a proxy answers for a server that is down
            except requests.exceptions.SSLError:
                return  # it is there, and MLflow has its own certificate settings
            except OSError as error:
                raise SlidelakeError(
                    f"MLflow at {self.shown} does not answer ({type(error).__name__}). Check MLFLOW_TRACKING_URI."
                ) from None

    def serve_ui(self, port: int) -> NoReturn:
        """Turn this process into MLflow's UI server, so that Ctrl-C leaves nothing behind."""
        if self.folder and not self.folder.exists():
            raise InputError(f"{self.folder.parent} has no runs to show yet. Start with `slidelake run STUDY.yaml`.")
        options = ["--host=127.0.0.1", f"--port={port}", "--workers=1", "--no-serve-artifacts"]
        options.append("--uvicorn-opts=--no-access-log")
        environment = os.environ | _LOCAL_UI | {"MLFLOW_BACKEND_STORE_URI": self.uri}
        os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *options], environment)
