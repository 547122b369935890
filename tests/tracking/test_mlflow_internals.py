"""What `tracking/mlflow_internals.py` assumes of MLflow. A failure here means that MLflow has changed.

`test_mlflow_logging.py` has the checks that need a store: moved and copied lakes, and registered models.
"""

import json
import re
from pathlib import Path

import mlflow
import pytest
import yaml
from mlflow.models import Model, ModelSignature
from mlflow.store.model_registry.dbmodels.models import SqlModelVersion
from mlflow.store.tracking.dbmodels.models import SqlExperiment, SqlRun
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from slidelake.tracking import mlflow_internals


@pytest.mark.parametrize("table", [SqlExperiment, SqlRun, SqlModelVersion])
def test_every_path_in_the_tables_that_a_study_fills_is_corrected(table):
    paths = {column.name for column in table.__table__.columns if re.search("location|uri|path|^source$", column.name)}
    assert paths == set(mlflow_internals._PATH_COLUMNS[table.__tablename__])


def test_the_mlmodel_file_is_what_mlflow_would_write():
    defaults = [("patient_regex", "string", ""), ("weights", "string", ""), ("mpp", "double", 0.0)]
    parameters = ParamSchema([ParamSpec(*default) for default in defaults])
    expected = Model(signature=ModelSignature(Schema([ColSpec("string")]), params=parameters))
    mlflow.pyfunc.add_to_model(expected, loader_module="slidelake.tracking.flavour")
    written = Model.from_dict(yaml.safe_load(mlflow_internals.mlmodel_text()))
    assert written.signature == expected.signature
    assert written.flavors == expected.flavors


def test_the_ui_knows_every_key_of_the_saved_view():
    folder = Path(mlflow.__file__).with_name("server") / "js" / "build" / "static" / "js"
    scripts = b"".join(file.read_bytes() for file in folder.glob("*.js"))
    tag, view = mlflow_internals.view_tag(["auroc"], ["model"])
    keys = [tag.removesuffix("leaderboard"), *json.loads(json.loads(view)["state"])]
    keys += re.findall(r"(\w+)=", mlflow_internals.view_link("1"))
    assert [key for key in keys if key.encode() not in scripts] == []
