"""Where MLflow keeps its runs: at `MLFLOW_TRACKING_URI`, or in SQLite inside the lake."""

import os
import sys
import urllib.parse
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from slidelake import remote
from slidelake.errors import InputError, SlidelakeError

_LOCAL_UI = {
    "MLFLOW_MODEL_CATALOG_URI": "",  # fetched from GitHub otherwise
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
}


@dataclass(frozen=True)
class Server:
    uri: str
    folder: Path | None
    """Set where it is the lake's own."""

    @classmethod
    def of(cls, root: str) -> Self:
        if uri := os.environ.get("MLFLOW_TRACKING_URI"):
            os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # two lines a run, among results
            return cls(uri, None)
        if remote.is_remote(root):
            raise InputError(
                f"{root} is a bucket, which cannot hold MLflow's SQLite file. Set MLFLOW_TRACKING_URI to a server, "
                "or to a file on this machine such as sqlite:///mlflow.db."
            )
        return cls.own(root)

    @classmethod
    def own(cls, root: str) -> Self:
        folder = Path(root, "mlflow")
        return cls(f"sqlite:///{urllib.parse.quote(str(folder))}/mlflow.db", folder)

    @property
    def shown(self) -> str:
        """Without any password."""
        parts = urllib.parse.urlsplit(self.uri)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def require_reachable(self) -> None:
        """Before hours of work, rather than after."""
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
        """This process becomes the server, so that Ctrl-C leaves nothing behind."""
        if self.folder and not self.folder.exists():
            raise InputError(f"{self.folder.parent} has no runs to show yet. Start with `slidelake run STUDY.yaml`.")
        options = ["--host=127.0.0.1", f"--port={port}", "--workers=1", "--no-serve-artifacts"]
        options.append("--uvicorn-opts=--no-access-log")
        environment = os.environ | _LOCAL_UI | {"MLFLOW_BACKEND_STORE_URI": self.uri}
        os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *options], environment)
