import pytest

from tests.predict.cohort import cohorts, study, train


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """A lake with the study `share`, of attMIL on bags sampled by cluster, and of the linear baseline."""
    made = cohorts(tmp_path_factory.getbasetemp() / "cohorts")
    grid = {"extractor": "tiny", "model": "attmil", "bag_size": 10, "clusters": 3, "epochs": 8, "learning_rate": 0.003}
    train(made.lake, study("share", grid=grid | {"batch_size": 4}))
    return made


@pytest.fixture(scope="session")
def model(world):
    """The attMIL model's folder."""
    world.lake.export_model("share", world.folder / "model", configuration="tiny attmil")
    return world.folder / "model"
