"""A touch or a copy keeps a slide's vectors wherever that can be proved, and an edit never does."""

import os
import shutil
from unittest import mock

import pytest
import tifffile

from slidelake.data.ingest.slide_table import change_slides
from slidelake.data.store.store import Store
from slidelake.errors import InputError, PartlyFailedError
from slidelake.slides import files
from slidelake.workflows.embed import commits
from slidelake.workflows.embed.actor import Embedder
from tests.slides.pictures import tissue

CHANGED = {"changed (to be embedded again)": 1}
PIXELS = tissue(768, 768)


def write_plain(path, *, edited=False, time=10.5):
    """An uncompressed slide, whose edit lies between the samples."""
    pixels = PIXELS.copy()
    if edited:
        pixels[40:44] = 0
    path.parent.mkdir(exist_ok=True)
    tifffile.imwrite(path, pixels, rowsperstrip=768)
    os.utime(path, (time, time))
    return path


@pytest.fixture
def slide(lake, tmp_path):
    lake.add_slides("c", path := write_plain(tmp_path / "slides" / "s.tif"), mpp=0.5)
    return path


@pytest.fixture
def unhashed(lake, slide, tiny):
    """As the first release, or a killed job, leaves a slide."""
    lake.embed("c", tiny)
    change_slides(Store(lake.uri), "c", lambda rows: rows["s"].update(whole_digest=None))
    return slide


@pytest.fixture
def whole_reads(monkeypatch):
    monkeypatch.setattr(files, "whole_digest", spy := mock.Mock(wraps=files.whole_digest))
    return spy


def has_vectors(lake):
    return bool(lake.sql("FROM embedded").fetchall())


def test_an_edit_between_the_samples_is_told_from_a_touch_or_a_copy(lake, slide, tiny, tmp_path):
    sampled = files.content_digest(slide)
    lake.embed("c", tiny)
    write_plain(slide, time=20)
    assert lake.embed("c", "tiny").slides == 0
    slide.unlink()
    copy = write_plain(tmp_path / "copy" / "s.tif", time=30)
    assert lake.add_slides("c", copy) == {"moved": 1}
    assert has_vectors(lake)
    assert files.content_digest(write_plain(copy, edited=True, time=40)) == sampled
    assert lake.embed("c", "tiny").slides == 1
    write_plain(copy, edited=True, time=50)
    assert lake.embed("c", "tiny").slides == 0


def test_slides_without_vectors_are_not_read_whole(lake, whole_reads, slide, tmp_path, caplog):
    assert lake.add_slides("c", write_plain(slide, time=20)) == {"unchanged": 1}
    slide.unlink()
    assert lake.add_slides("c", write_plain(tmp_path / "renamed.tif", time=30)) == {"moved": 1}
    assert not whole_reads.called
    assert "out of date" not in caplog.text


def test_each_slide_is_hashed_once_and_all_are_recorded_together(lake, folder, tiny, whole_reads, monkeypatch):
    monkeypatch.setattr(commits, "change_slides", records := mock.Mock(wraps=change_slides))
    lake.add_slides("c", folder)
    lake.embed("c", tiny)
    lake.embed("c", tiny, name="again")
    assert lake.add_slides("c", shutil.copytree(folder, folder.with_name("copy"))) == {"moved": 2}
    assert (whole_reads.call_count, records.call_count) == (2, 1)
    stored = Store(lake.uri).slides("c")
    assert [row["whole_digest"] for row in stored] == [files.whole_digest(folder / f"{name}.svs") for name in "ab"]


def test_a_long_job_records_hashes_as_it_goes(lake, folder, tiny, monkeypatch):
    monkeypatch.setattr(commits, "_DIGEST_GAP_S", 0)
    monkeypatch.setattr(commits.DigestRecorder, "__exit__", lambda *_: None)  # as if it were killed
    lake.add_slides("c", folder)
    lake.embed("c", tiny)
    assert [bool(row["whole_digest"]) for row in Store(lake.uri).slides("c")] == [True, True]


def test_a_slide_that_is_edited_while_it_is_embedded_is_not_stored(lake, slide, tiny, monkeypatch):
    def edit_and_write(self, outcome, write=Embedder._write):
        write_plain(slide, edited=True, time=20)
        write(self, outcome)

    with monkeypatch.context() as patch:
        patch.setattr(Embedder, "_write", edit_and_write)
        with pytest.raises(PartlyFailedError, match="written to, or moved, while the job ran"):
            lake.embed("c", tiny)
    assert not has_vectors(lake)
    assert lake.embed("c", "tiny").slides == 1


def test_an_edit_that_is_entered_before_the_commit_leaves_no_vectors_or_digest(lake, slide, tiny, monkeypatch):
    def edit_and_add(self, row, add=commits.DigestRecorder.add):
        lake.add_slides("c", write_plain(slide, edited=True, time=20))
        add(self, row)

    monkeypatch.setattr(commits.DigestRecorder, "add", edit_and_add)
    lake.embed("c", tiny)
    assert not has_vectors(lake)
    assert Store(lake.uri).slides("c")[0]["whole_digest"] is None


@pytest.mark.parametrize("place", ["slides/s.tif", "copy/s.tif", "renamed.tif"])
def test_without_a_hash_an_edit_does_not_pass(lake, unhashed, tmp_path, place, caplog):
    unhashed.unlink()
    assert lake.add_slides("c", write_plain(tmp_path / place, edited=True, time=20)) == CHANGED
    assert "no hash to show that these slides were only touched" in caplog.text
    assert lake.sql("SELECT slide FROM slides").fetchall() == [("s",)]
    assert not has_vectors(lake)


def test_without_a_hash_vectors_stay_wherever_that_can_be_proved(lake, unhashed, tmp_path):
    unhashed.unlink()
    assert lake.add_slides("c", write_plain(tmp_path / "unpacked" / "s.tif", time=10)) == {"moved": 1}
    with pytest.raises(InputError, match="has the same name"):
        lake.add_slides("c", write_plain(tmp_path / "edited" / "s.tif", edited=True, time=20))
    assert lake.add_slides("c", write_plain(tmp_path / "copy" / "s.tif", time=20)) == {"moved": 1}
    assert has_vectors(lake)


def test_reading_a_slide_whole_lets_its_vectors_survive_a_touch(cli, lake, unhashed):
    assert cli("add-slides", "c", unhashed, "--read-whole").status == 0
    assert lake.add_slides("c", write_plain(unhashed, time=20)) == {"unchanged": 1}
    assert has_vectors(lake)


def test_slides_that_differ_only_between_the_samples_are_no_copies(lake, tmp_path):
    write_plain(tmp_path / "slides" / "a.tif")
    write_plain(tmp_path / "slides" / "b.tif", edited=True)
    assert lake.add_slides("c", tmp_path / "slides", mpp=0.5) == {"added": 2}
    os.utime(tmp_path / "slides" / "b.tif")
    with pytest.raises(InputError, match=r"copy of .*b\.tif"):
        lake.add_slides("c", write_plain(tmp_path / "c.tif", edited=True, time=2), mpp=0.5)
