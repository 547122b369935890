"""What MLflow calls to load an exported model as a `pyfunc`."""

from pathlib import Path
from typing import Any

import numpy as np

from slidelake.runtime.connection import Resources
from slidelake.workflows.predict.predict_slides import Options, predict_files
from slidelake.workflows.predict.saved_model import Model


class _Predictor:
    def __init__(self, model: Model) -> None:
        self.model = model

    def predict(self, paths: Any, params: dict[str, Any] | None = None) -> Any:
        """Score a list, or one column, of paths, and return a data frame with a row for each patient."""
        given = {name: value for name, value in (params or {}).items() if value}
        options = Options(out=None, weights=Path(given.pop("weights")) if "weights" in given else None)
        return predict_files(self.model, np.ravel(paths).tolist(), options, Resources(ray=False), **given).to_pandas()


def _load_pyfunc(path: str) -> _Predictor:
    return _Predictor(Model.load(Path(path)))
