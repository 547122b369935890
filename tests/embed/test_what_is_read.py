"""What `add-slides` and `embed` tell the user of the files that they pass over, and of the pixels that they read."""

import shutil

import imagecodecs
import pytest
import tifffile

from slidelake.data.ingest.slide_table import change_slides
from slidelake.data.store.store import Store
from slidelake.errors import InputError, PartlyFailedError
from slidelake.slides.finding import find_objects
from tests.slides.layouts import as_ycbcr, resolution, section, write_ome, write_tiles, write_vsi, write_zarr
from tests.slides.pictures import tissue

SCAN = tissue(512, 256)


def tagged(path, mpp, *, seed=0):
    tifffile.imwrite(path, tissue(256, 256, seed=seed), tile=(128, 128), **resolution(mpp))
    return path


def column(lake, name):
    return dict(lake.sql(f"SELECT slide, {name} FROM slides").fetchall())


def test_a_folder_scan_adds_or_names_every_file_that_looks_like_a_slide(lake, tmp_path, caplog):
    (folder := tmp_path / "scans").mkdir()
    for seed, name in enumerate(["a.qptiff", "b.ome.btf", "c.TIF", "d.svs.part"]):
        tagged(folder / name, 0.5, seed=seed)
    write_zarr(folder / "e.ome.zarr", section(128, 128))
    write_vsi(folder / "f.vsi", {10001: section(128, 128)})
    (folder / "IM0001").write_bytes(bytes(128) + b"DICM")
    with (folder / "j.tmap").open("wb") as unknown:
        unknown.truncate(30_000_000)
    for name in ("a.kfb", "g.kfb", "h.png", "i.ndpi.gz", "notes.docx", "c.TIF.xml"):
        (folder / name).write_bytes(b"?")
    with pytest.raises(PartlyFailedError) as refusal:
        lake.add_slides("c", folder)
    assert column(lake, "mpp") == dict.fromkeys("abce", 0.5)
    assert "g.kfb: it is a KFBIO slide" in str(refusal.value)
    assert "f.vsi: it does not state its scale" in str(refusal.value)
    assert "Passed over 6 files" in caplog.text
    assert all(name in caplog.text for name in ("a.kfb", "d.svs.part", "h.png", "i.ndpi.gz", "j.tmap", "IM0001"))

    shutil.move(folder / "e.ome.zarr", tmp_path)
    assert lake.add_slides("c", tmp_path / "e.ome.zarr") == {"moved": 1}


def test_an_export_names_the_slides_whose_coordinates_span_scenes(lake, tmp_path, tiny, caplog):
    two = write_ome(tmp_path / "two.ome.tif", ("A", 0.5, SCAN), ("B", 0.5, section()))
    lake.add_slides("c", two, tagged(tmp_path / "one.tif", 0.5))
    lake.embed("c", tiny)
    lake.export_features("c", tmp_path / "features", extractor="tiny", format="trident")
    assert "several scenes: two." in caplog.text


def test_objects_are_grouped_into_slides_by_their_names():
    keys = ["a.qptiff", "b.zarr/0/0", "b.zarr/0/1", "c/1.dcm", "d.vsi", "_d_/stack1/frame.jpg", "e.png", "notes.txt"]
    passed_over = {}
    found = set(find_objects([f"s3://scans/{key}" for key in keys], passed_over))
    assert found == {f"s3://scans/{key}" for key in ("a.qptiff", "b.zarr", "c", "d.vsi")}
    assert list(passed_over) == ["s3://scans/e.png"]


@pytest.mark.parametrize("stated", [0.0505, 0.025, 352.8])
def test_a_scale_that_no_scanner_has_is_refused_until_the_true_one_is_given(lake, tmp_path, stated):
    with pytest.raises(InputError, match=r"a\.tif: it states .* no scanner's\. Give its µm/px with --mpp"):
        lake.add_slides("c", path := tagged(tmp_path / "a.tif", stated))
    lake.add_slides("c", path, mpp=0.5)
    assert column(lake, "mpp") == {"a": 0.5}


def test_a_scale_far_from_its_cohorts_is_pointed_out(lake, tmp_path, caplog):
    lake.add_slides("c", *(tagged(tmp_path / f"{n}.tif", mpp, seed=n) for n, mpp in enumerate([0.23, 0.25, 0.5])))
    assert "far from" not in caplog.text
    lake.add_slides("c", tagged(tmp_path / "odd.tif", 2.5, seed=9))
    assert "is 0.25 µm/px, and these slides are far from it: odd (2.5)." in caplog.text


def test_what_was_chosen_is_said_and_recorded(lake, tmp_path, caplog):
    path = write_ome(tmp_path / "a.ome.tif", ("label", None, section()), ("20x", 0.5, SCAN))
    lake.add_slides("c", path, tagged(tmp_path / "b.tif", 0.5))
    assert "a: read '20x'; left out 'label'." in caplog.text
    assert column(lake, "how_read") == {"a": "read '20x'; left out 'label'", "b": ""}


def as_the_first_release_left_it(lake, **changes):
    def edit(rows):
        for name, row in rows.items():
            row.update({"how_read": None} | changes.get(name, {}))

    change_slides(Store(lake.uri), "c", edit)


def test_only_the_slides_that_the_first_release_misread_are_embedded_again(lake, tmp_path, tiny, caplog):
    scenes = write_ome(tmp_path / "scenes.ome.tif", ("A", 0.5, SCAN), ("B", 0.5, tissue(256, 256, seed=1)))
    lake.add_slides("c", scenes, write_ome(tmp_path / "plain.ome.tif", ("A", 0.5, SCAN), ("label", None, section())))
    assert lake.embed("c", tiny).slides == 2
    as_the_first_release_left_it(lake, scenes={"width": 512})
    caplog.clear()
    assert lake.embed("c", tiny).slides == 1
    assert "reading of these slides have changed: scenes." in caplog.text
    assert dict(lake.sql("SELECT slide, patches FROM embedded").fetchall()) == {"plain": 2, "scenes": 3}
    assert lake.embed("c", tiny).slides == 0
    assert lake.add_slides("c", scenes) == {"unchanged": 1}


def test_a_slide_that_the_first_release_should_have_refused_is_named(lake, tmp_path, tiny, monkeypatch):
    salmon = write_tiles(tmp_path / "salmon.tif", as_ycbcr(section()), imagecodecs.zlib_encode, compression="zlib")
    with monkeypatch.context() as unverified:
        unverified.setattr("slidelake.slides.samples.require_white_glass", lambda *_: None)
        lake.add_slides("c", salmon, tagged(tmp_path / "tenfold.tif", 0.05), mpp=0.5)
    as_the_first_release_left_it(lake, tenfold={"mpp": 0.05, "mpp_source": "file"})
    with pytest.raises(PartlyFailedError) as failure:
        lake.embed("c", tiny)
    assert "salmon: an earlier release accepted it, but its glass is salmon" in str(failure.value)
    assert "tenfold: an earlier release accepted it, but it states 0.05 µm/px" in str(failure.value)


def test_vectors_made_with_and_without_icc_never_share_a_name(lake, tmp_path, tiny):
    lake.add_slides("c", tagged(tmp_path / "a.tif", 0.5))
    lake.embed("c", tiny)
    with pytest.raises(InputError, match="icc"):
        lake.embed("c", tiny, recipe="icc=true")
    assert lake.sql("SELECT icc FROM extractors").fetchall() == [(False,)]
