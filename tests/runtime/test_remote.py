import errno
import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

import slidelake
from slidelake._util import remote
from slidelake.errors import InputError, PartlyFailedError, SlidelakeError
from tests.runtime.cohort import SLIDES, assert_complete
from tests.runtime.relay import relay
from tests.slides.layouts import section, write_vsi, write_zarr
from tests.slides.mirax import mirax_slide
from tests.slides.pictures import tissue
from tests.store.filling import assert_holds, fill, rows_of, vectors_of, write_h5


def test_other_schemes_are_refused():
    with pytest.raises(InputError, match="neither a path nor an s3://"):
        remote.resolve("gs://bucket/lake")


@pytest.mark.parametrize("place", ["", "s3://", "s3:///lake"])
def test_an_empty_place_is_not_the_working_folder(place):
    with pytest.raises(InputError, match="names no"):
        remote.resolve(place)


def test_a_full_scratch_disk_is_not_waited_for():
    def write():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(OSError, match="No space"):
        remote.patiently(write, "s3://bucket/slide.svs")


def test_only_the_copies_of_dead_processes_are_swept(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (ended := subprocess.Popen("true")).wait()
    dead, *kept = (f"{remote._copies_prefix()}{suffix}" for suffix in (f"{ended.pid}-x", f"{os.getpid()}-x", "notes"))
    for name in (dead, *kept):
        (tmp_path / name).mkdir()
    remote.sweep_copies()
    assert {file.name for file in tmp_path.iterdir()} == set(kept)


@pytest.mark.cluster
def test_a_copy_brings_a_slides_other_files_and_is_deleted(s3, tmp_path):
    (tmp_path / "a b").mkdir()
    for name in ("a b.mrxs", "a b/Data0000.dat", "another.svs"):
        (tmp_path / name).write_text(name)
    with remote.local_copy(f"{s3.upload(tmp_path, 'mirax')}/a b.mrxs") as copy:
        assert sorted(file.read_text() for file in copy.parent.rglob("*.*")) == ["a b.mrxs", "a b/Data0000.dat"]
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
def test_zarr_and_vsi_slides_are_found_among_objects(s3, lake, tmp_path, caplog):
    write_zarr(tmp_path / "slides" / "a.ome.zarr", section())
    write_vsi(tmp_path / "slides" / "b c.vsi", {10001: section(seed=1)})
    (tmp_path / "slides" / "d.png").write_bytes(b"?")
    uri = s3.upload(tmp_path / "slides", "formats")
    assert lake.add_slides("c", uri, mpp=0.5) == {"added": 2}
    assert "d.png: A PNG or JPEG picture on S3" in caplog.text
    assert lake.add_slides("c", f"{uri}/a.ome.zarr", f"{uri}/b c.vsi") == {"unchanged": 2}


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
        return any(now < onsets.setdefault(step, now) + 1.5 for step in steps if re.match(step, request))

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


@pytest.mark.cluster
@pytest.mark.parametrize("fault", ["ignores", "refuses"])
def test_a_server_without_conditional_writes_is_refused_before_anything_is_stored(s3, tmp_path, monkeypatch, fault):
    monkeypatch.setenv("OBJECT_STORE_CLIENT_MAX_RETRIES", "0")

    def answer(request):
        if found := re.match(rb"PUT /(\S+) .*if-none-match", request, re.DOTALL):
            if fault == "refuses":
                return "501 Not Implemented"
            with suppress(OSError):  # with the object gone, the condition holds
                s3.files.delete_file(found[1].decode())
        return None

    features, uri = write_h5(tmp_path / "p1_a.h5", features=vectors_of("p1_a")), f"s3://bucket/{fault}"
    with relay(s3.environment["AWS_ENDPOINT_URL"], answer=answer) as endpoint, monkeypatch.context() as patched:
        patched.setenv("AWS_ENDPOINT_URL", endpoint)
        with pytest.raises(InputError, match="does not keep to conditional writes"):
            slidelake.open(uri).import_features("c", features, extractor="e")
    assert remote.list_files(uri) == []
    slidelake.open(uri).import_features("c", features, extractor="e")
    assert not [file for file in remote.list_files(uri) if "probe" in file.path]


@pytest.mark.cluster
def test_each_bucket_is_asked_in_its_own_region(s3, tmp_path, monkeypatch):
    regions, signed = {"bucket": "eu-north-1", "tables": "ap-south-1"}, set()
    s3.files.create_dir("tables")
    with s3.files.open_output_stream("tables/labels.csv") as stream:
        stream.write(b"patient,age\np1,50\np2,60\n")

    def answer(request):
        if found := re.match(rb"[A-Z]+ /(\w+).*Credential=\w+/\d+/([\w-]+)/", request, re.DOTALL):
            signed.add((found[1].decode(), found[2].decode()))
        elif found := re.match(rb"HEAD /(\w+) ", request):
            return f"403 Forbidden\r\nx-amz-bucket-region: {regions[found[1].decode()]}"
        return None

    with relay(s3.environment["AWS_ENDPOINT_URL"], answer=answer) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        lake = slidelake.open("s3://bucket/regions")
        store = fill(lake.uri, ["p1_a", "p2_a"], gathered=True)
        store.vectors(store.extractor("e")).stage([rows_of("p2_a", vectors_of("p2_a"))])  # for the purge to find
        lake.add_labels("c", "s3://tables/labels.csv")
        lake.remove("c", patients=["p2"], purge=True)
        assert_holds(lake, ["p1_a"])
        lake.remove(extractor="e")
    assert signed == set(regions.items())


@pytest.mark.cluster
def test_failed_reads_are_tried_again_and_never_called_damage(s3, monkeypatch):
    monkeypatch.setenv("OBJECT_STORE_CLIENT_MAX_RETRIES", "0")
    monkeypatch.setattr(remote, "time", SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: away.clear()))
    away, denied = [], []

    def meets(patterns, request):
        return any(re.match(pattern, request) for pattern in patterns)

    def answer(request):
        return "403 Forbidden" if meets(denied, request) else None

    vectors = rb"GET \S*embeddings\S*/data/"
    with relay(s3.environment["AWS_ENDPOINT_URL"], lambda request: meets(away, request), answer=answer) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        fill(uri := "s3://bucket/reads", ["p1_a", "p2_a"])
        for pattern in (vectors, rb"GET \S*slides\S*/data/"):
            away.append(pattern)  # until the first pause
            bags = slidelake.open(uri).bags("e", "SELECT cohort, patient FROM slides")
            assert (bags[0]["features"].numpy() == vectors_of("p1_a")).all()
            assert not away
        away.append(vectors)
        assert slidelake.open(uri).check() == []

        monkeypatch.setattr(remote, "_PATIENCE_S", 0)
        for fault, cause in [(denied, "403 Forbidden"), (away, "error sending request")]:
            fault.append(vectors)
            with pytest.raises(SlidelakeError, match=f"check was not finished.*{cause}"):
                slidelake.open(uri).check()
            with pytest.raises(OSError, match=f"embeddings_e.lance cannot be read.*{cause}"):
                slidelake.open(uri).compact()


@pytest.mark.cluster
def test_the_search_index_is_built_and_used_on_s3(s3, monkeypatch):
    monkeypatch.setattr("slidelake.data.store.search._FEWEST_INDEXED", 100)
    store = fill("s3://bucket/indexed", {slide: vectors_of(slide, 150, 64) for slide in ("p1_a", "p2_a")})
    lake = slidelake.open(store.root)
    scanned = lake.similar("c", "p1_a", 0, extractor="e").select(["slide", "patch"])
    lake.compact(index=True)
    assert store.vectors(store.extractor("e")).open().has_index
    assert lake.similar("c", "p1_a", 0, extractor="e").select(["slide", "patch"]).equals(scanned)
    assert lake.check() == []
