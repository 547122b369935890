import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from PIL import Image

from benchmarks.plain import cosines, plain_vectors
from benchmarks.slides import write_slide
from slidelake.encoders.catalogue import find_encoder
from slidelake.encoders.inference import feed, fp8_check, runner
from slidelake.errors import InputError, PartlyFailedError, SlidelakeError
from tests.encoders.tiny import tiny_network, tiny_record
from tests.slides.mirax import mirax_slide
from tests.slides.pictures import damage, leica_slide, small_slide, tissue


@pytest.fixture
def filled(lake, folder, tiny):
    lake.add_slides("c", folder)
    assert lake.embed("c", tiny).patches == 12
    return lake


def counts(lake, by="slide"):
    return dict(lake.sql(f"SELECT {by}, count(*) FROM patches GROUP BY ALL").fetchall())


def test_a_second_embed_does_nothing_and_loads_neither_torch_nor_ray(filled, tiny):
    script = (
        "import sys, slidelake; lake = slidelake.open(sys.argv[1]);"
        "print(*(lake.embed('c', it).slides for it in sys.argv[2:]), *{'torch', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, filled.uri, tiny, "tiny"], text=True) == "0 0\n"


def test_extractors_share_a_pass_where_their_geometry_agrees(lake, folder, tiny, tmp_path, monkeypatch):
    opened, open_slide = [], feed.open_slide
    monkeypatch.setattr(feed, "open_slide", lambda path: opened.append(path.stem) or open_slide(path))
    others = [tiny_record(tmp_path, "alike", network=tiny_network(1)), tiny_record(tmp_path, "wide", patch_px=512)]
    lake.add_slides("c", folder)
    lake.embed("c", [tiny, *others])
    assert sorted(opened) == ["a", "a", "b", "b"]
    assert counts(lake, "extractor") == {"tiny": 12, "alike": 12, "wide": 2}


def test_a_changed_slide_is_embedded_again_and_a_touched_one_is_not(filled, folder, tiny):
    os.utime(folder / "b.svs", (0, 0))
    small_slide(folder / "a.svs", seed=7, patches=(2, 2))
    assert filled.embed("c", "tiny").slides == 1
    found = filled.sql("SELECT x, y, embedding FROM embeddings_tiny WHERE slide = 'a'").fetchall()
    plain = plain_vectors(tiny_network(), find_encoder(tiny), folder / "a.svs", [row[:2] for row in found], 256)
    assert cosines([row[2] for row in found], plain).min() > 0.9999
    assert counts(filled) == {"a": 4, "b": 6}


def test_moved_slides_are_relinked(filled, folder):
    moved = shutil.move(folder, folder.with_name("archive"))
    assert filled.embed("c", "tiny").slides == 0
    with pytest.raises(PartlyFailedError, match="the file is not there"):
        filled.embed("c", "tiny", name="again")
    assert filled.add_slides("c", moved) == {"moved": 2}
    assert filled.embed("c", "tiny").slides == 0
    assert counts(filled) == {"a": 6, "b": 6}


def test_a_corrected_scale_makes_vectors_stale(filled, folder):
    (folder / "scales.csv").write_text("path,mpp\na.svs,0.25\n")
    filled.add_slides("c", folder / "scales.csv")
    assert counts(filled) == {"b": 6}
    filled.embed("c", "tiny")
    assert counts(filled, "slide || extent") == {"a512": 1, "b256": 6}


def test_failures_are_listed_remembered_and_excluded(cli, lake, folder, tiny):
    damage(folder / "a.svs", 0)
    write_slide(folder / "blank.svs", np.full((512, 512, 3), 240, np.uint8), mpp=0.5)
    embed = ("--no-ray", "embed", "c", "--extractor", tiny)
    cli("add-slides", "c", folder)
    status, _, messages = cli(*embed)
    assert status == 1
    assert "c/a: damaged tiles" in messages
    assert "c/blank: no tissue" in messages
    assert "no tissue" in cli("status").out
    assert counts(lake) == {"b": 6}

    assert cli("exclude", "c", "blank.svs").status == 0
    status, _, messages = cli(*embed, "--max-unreadable", 0.2)
    assert status == 0
    assert "Damaged tiles cost 1 patch" in messages
    assert lake.sql("SELECT slide, patches, unreadable FROM embedded ORDER BY 1").fetchall() == [
        ("a", 5, 1),
        ("b", 6, 0),
    ]
    assert lake.status()["Failed slides"].num_rows == 0
    cli("exclude", "c", "blank", "--undo")
    assert cli(*embed).status == 1


def test_a_slide_that_changes_for_the_worse_is_reported(filled, folder):
    (folder / "a.svs").write_bytes(b"cut short")
    with pytest.raises(PartlyFailedError, match="c/a: it has changed, and it cannot be opened"):
        filled.embed("c", "tiny")


def test_one_name_never_mixes_methods(filled, tiny, tmp_path):
    with pytest.raises(InputError, match="overlap"):
        filled.embed("c", tiny, recipe="overlap=0.5")
    assert filled.embed("c", tiny, recipe="overlap=0.5", name="dense").patches == 2 * 5 * 3
    assert (
        filled.embed("c", "tiny", weights=shutil.copy(tmp_path / "tiny.safetensors", tmp_path / "x.safetensors")).slides
        == 0
    )
    tiny_record(tmp_path, network=tiny_network(1))
    with pytest.raises(InputError, match="weights"):
        filled.embed("c", tiny)


def test_an_encoder_can_be_used_though_imported_vectors_bear_its_name(lake, folder, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["features"], file["coords"] = np.ones((1, 8), np.float32), np.zeros((1, 2), np.int32)
    lake.add_slides("c", folder / "a.svs")
    lake.import_features("c", tmp_path / "a.h5", extractor="resnet18")
    with pytest.raises(InputError, match="--as"):
        lake.embed("c", "resnet18")
    assert lake.embed("c", "resnet18", name="ours", recipe="patch_px=512").patches == 1


def test_shards_cover_the_cohort_once(lake, folder, tiny):
    lake.add_slides("c", folder)
    assert [lake.embed("c", tiny, shard=(index, 3)).slides for index in (1, 0, 2)] == [1, 1, 0]
    assert counts(lake) == {"a": 6, "b": 6}


def test_fp8_is_an_extractor_of_its_own_stored_only_after_its_check(filled, monkeypatch):
    monkeypatch.setattr(runner, "supports_fp8", lambda _: True)
    with monkeypatch.context() as strict:
        strict.setattr(fp8_check, "MEAN_COSINE", 1.0)
        with pytest.raises(SlidelakeError, match="Nothing was stored"):
            filled.embed("c", "tiny", precision="fp8")
    assert filled.sql("SELECT extractor FROM extractors").fetchall() == [("tiny",)]
    filled.embed("c", "tiny", precision="fp8")
    assert counts(filled, "extractor") == {"tiny": 12, "tiny-fp8": 12}


def test_preview_shows_what_embed_will_keep(lake, tiny, tmp_path):
    picture = np.full((512, 1024, 3), 240, np.uint8)
    picture[:, :512] = tissue(512, 512)
    lake.add_slides("c", write_slide(tmp_path / "a.svs", picture, mpp=0.5))
    assert lake.preview("c", tmp_path / "out", extractor="uni") == {"a": 4}
    drawn = np.asarray(Image.open(tmp_path / "out" / "a.jpg")).astype(int)
    outline = np.flatnonzero((drawn[..., 1] > drawn[..., 0] + 80)[len(drawn) // 4]) / drawn.shape[1]
    assert outline.max() == pytest.approx(0.5, abs=0.03)
    edges = lake.preview("c", tmp_path / "out", recipe="hrd-paper")["a"]
    assert edges == lake.embed("c", tiny, recipe="hrd-paper").patches == 1


def test_a_slide_that_crashes_its_preview_costs_only_itself(lake, folder, tmp_path):
    lake.add_slides("c", folder, leica_slide(folder / "a1.scn", tissue(256, 256)), mpp=0.5)
    leica_slide(folder / "a1.scn", tissue(256, 256), objective="")
    with pytest.raises(PartlyFailedError, match=r"1 of 3(?s:.*)a1: the process that read it died"):
        lake.preview("c", tmp_path / "out")
    assert sorted(it.name for it in (tmp_path / "out").iterdir()) == ["a.jpg", "b.jpg", "index.html"]


def test_a_mirax_slide_is_its_file_and_its_folder(lake, tiny, tmp_path):
    path = mirax_slide(tmp_path / "slides" / "m.mrxs", tissue(512, 512), mpp=0.5)
    assert lake.add_slides("c", path.parent) == {"added": 1}
    assert lake.embed("c", tiny).patches == 4
    other = mirax_slide(tmp_path / "other" / "m.mrxs", tissue(768, 512), mpp=0.5)
    shutil.copytree(other.with_suffix(""), path.with_suffix(""), dirs_exist_ok=True)
    assert lake.embed("c", tiny).patches == 6
    shutil.rmtree(other.with_suffix(""))
    with pytest.raises(InputError, match="a folder, m, which is not beside it"):
        lake.add_slides("d", other)
