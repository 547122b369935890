import pytest

from tests.encoders.tiny import tiny_record
from tests.slides.pictures import small_slide


@pytest.fixture
def tiny(tmp_path):
    return tiny_record(tmp_path)


@pytest.fixture
def folder(tmp_path):
    """Slides a and b, of six patches each."""
    for seed, name in enumerate("ab"):
        small_slide(tmp_path / "slides" / f"{name}.svs", seed=seed)
    return tmp_path / "slides"
