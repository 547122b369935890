from types import SimpleNamespace

import pytest

from tests.runtime import servers
from tests.runtime.cohort import Cohort, predictions, vectors


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    return Cohort.generate(tmp_path_factory.mktemp("cohort"))


@pytest.fixture(scope="session")
def undisturbed(cohort, tmp_path_factory):
    lake = cohort.lake(tmp_path_factory.mktemp("undisturbed") / "lake", ray=False)
    cohort.train(lake)
    return SimpleNamespace(uri=lake.uri, vectors=vectors(lake), predictions=predictions(lake))


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with servers.Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture
def s3(seaweed, monkeypatch):
    """The S3 server, with this process set up as its client."""
    monkeypatch.setenv("AWS_ALLOW_HTTP", "")  # so that the one that slidelake sets is undone too
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    for name, value in seaweed.environment.items():
        monkeypatch.setenv(name, value)
    return seaweed


@pytest.fixture(scope="session")
def mlflow_server(seaweed, tmp_path_factory):
    with servers.postgres() as database, servers.mlflow(tmp_path_factory.mktemp("mlflow"), database, seaweed) as uri:
        yield uri
