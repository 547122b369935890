import errno
import os
import re
import shutil
import subprocess
import tempfile
import time

import pytest

from slidelake import remote
from slidelake.errors import InputError, PartlyFailedError
from tests.cluster.cohort import SLIDES, assert_complete
from tests.cluster.relay import relay
from tests.slides.mirax import mirax_slide
from tests.slides.pictures import tissue


def test_other_schemes_are_refused():
    with pytest.raises(InputError, match="neither a path nor an s3://"):
        remote.resolve("gs://bucket/lake")


def test_a_full_scratch_disk_is_not_waited_for():
    def fill():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(OSError, match="No space"):
        remote.patiently(fill, "s3://bucket/slide.svs")


def test_only_the_copies_of_dead_processes_are_swept(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (ended := subprocess.Popen("true")).wait()
    dead, *kept = (f"{remote._copies_prefix()}{it}" for it in (f"{ended.pid}-x", f"{os.getpid()}-x", "notes"))
    for name in (dead, *kept):
        (tmp_path / name).mkdir()
    remote.sweep_copies()
    assert {it.name for it in tmp_path.iterdir()} == set(kept)


@pytest.mark.cluster
def test_a_copy_brings_a_slides_other_files_and_is_deleted(s3, tmp_path):
    (tmp_path / "a b").mkdir()
    for name in ("a b.mrxs", "a b/Data0000.dat", "another.svs"):
        (tmp_path / name).write_text(name)
    with remote.local_copy(f"{s3.upload(tmp_path, 'mirax')}/a b.mrxs") as copy:
        assert sorted(it.read_text() for it in copy.parent.rglob("*.*")) == ["a b.mrxs", "a b/Data0000.dat"]
    assert not copy.parent.exists()


@pytest.mark.cluster
def test_slides_of_several_files_are_found_and_their_changes_noticed(s3, lake, real_data, tmp_path):
    mirax_slide(tmp_path / "slides" / "a b.mrxs", tissue(512, 512), mpp=0.5)
    shutil.copytree(real_data / "slides" / "dicom_camelyon_jpeg", tmp_path / "slides" / "1.2.840")
    with pytest.raises(PartlyFailedError, match=r"several/1\.2\.840: at 28\.97 µm/px it is an overview"):
        lake.add_slides("c", uri := s3.upload(tmp_path / "slides", "several"))
    s3.upload(mirax_slide(tmp_path / "other.mrxs", tissue(768, 512), mpp=0.5).with_suffix(""), "several/a b")
    assert lake.add_slides("c", f"{uri}/a b.mrxs") == {"changed (to be embedded again)": 1}


@pytest.mark.cluster
def test_wrong_keys_are_not_waited_for(s3, cli, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        remote.patiently(lambda: remote.exists("s3://bucket/ready"), "s3://bucket")
    ended = cli("--lake", "s3://bucket/lake", "status")
    assert ended.status == 1
    assert "mistyped" not in ended.err


@pytest.mark.cluster
def test_a_bucket_without_a_tracking_server_gets_a_clear_answer(s3, cohort, cli):
    lake = cohort.register("s3://bucket/untracked")
    ended = cli("--lake", lake.uri, "run", cohort.study)
    assert ended.status == 2
    assert "Set MLFLOW_TRACKING_URI" in ended.err


@pytest.mark.cluster
def test_embedding_on_s3_waits_out_outages(s3, cohort, undisturbed, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("OBJECT_STORE_CLIENT_MAX_RETRIES", "0")  # or Lance's own retries would outlast these outages
    slides, copies, onsets = s3.upload(cohort.folder / "slides", "outage"), [], {}
    steps = []

    def is_away(request):
        """For each step, from its first request on."""
        copies.append(len(list(tmp_path.glob("slidelake-*"))) * bool(steps))
        now = time.monotonic()
        return any(now < onsets.setdefault(it, now) + 1.5 for it in steps if re.match(it, request))

    with relay(s3.environment["AWS_ENDPOINT_URL"], is_away) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        lake = cohort.register("s3://bucket/outage-lake", slides)
        lake.embed("c", cohort.encoder, shard=(0, len(SLIDES)))  # makes the table
        steps += [rb"GET /bucket/outage/", rb"PUT \S*embeddings\S*/data/", rb"PUT \S*embeddings\S*/_versions/"]
        lake.embed("c", cohort.encoder)
        assert_complete(lake, undisturbed.vectors)
    assert len(onsets) == len(steps)
    assert "does not answer" in caplog.text
    assert 0 < max(copies) < len(SLIDES)
    assert not list(tmp_path.glob("slidelake-*"))
