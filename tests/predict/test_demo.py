"""The demo itself runs in tests/test_wheel.py."""

import numpy as np
import pytest

from slidelake.slides.synthetic import draw_slide


@pytest.mark.parametrize("place", ["mine", "mine/notes.txt"])
def test_the_demo_keeps_out_of_a_user_s_files(cli, tmp_path, place):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").touch()
    ended = cli("demo", place)
    assert (ended.status, "a folder of its own" in ended.err) == (2, True)
    assert [file.name for file in (tmp_path / "mine").iterdir()] == ["notes.txt"]


def test_more_tumour_is_drawn_as_more_nuclei():
    nuclei = [(draw_slide(np.random.default_rng(0), share, 512)[..., 0] < 130).mean() for share in (0.1, 0.5, 0.9)]
    assert 2 * nuclei[0] < nuclei[1] < nuclei[2] / 1.4
