import csv
import os
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from slidelake.errors import InputError, PartlyFailedError
from tests.store.filling import assert_holds, enter, fill, vectors_of, write_h5

EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)
EVERY_FINITE_HALF = EVERY_HALF[np.isfinite(EVERY_HALF)].reshape(2, -1)
VECTORS = vectors_of("s", 2)
PIXELS = np.array([[0, 1024], [51200, 2048]])
STAMP = {"extractor": "net", "unit": "um", "tile_size_um": 256.0, "tile_size_px": 224, "feat_type": "tile"}
TRIDENT = {"patch_size": 512, "patch_size_level0": 1024, "target_magnification": 20, "level0_width": "None"}


def write(path, format, vectors=VECTORS):
    """As each tool would, for 256 µm patches of a slide at 0.25 µm/px."""
    if format == "stamp":
        return write_h5(path, {"/": STAMP}, feats=vectors, coords=np.float32(PIXELS / 4))
    if format == "stamp1":
        return write_h5(path, feats=vectors, coords=PIXELS // 1024 * 224)
    attributes = {"coords": TRIDENT, "features": {"encoder": "net"}} if format == "trident" else {}
    return write_h5(path, attributes, features=vectors.astype(np.float32), coords=PIXELS)


def places(lake, cohort="c"):
    return lake.sql("SELECT x, y, x_um, y_um FROM patches WHERE cohort = $c ORDER BY patch", c=cohort).fetchall()


@pytest.mark.parametrize("format", ["trident", "stamp", "stamp1", "clam", "parquet"])
def test_a_round_trip_is_exact_for_every_float16(lake, tmp_path, format):
    source = write(tmp_path / "s.h5", "stamp" if format == "parquet" else format, EVERY_FINITE_HALF)
    lake.import_features("c", source, extractor="e", mpp=0.25)
    assert places(lake) == [(0, 1024, 0, 256), (51200, 2048, 12800, 512)]
    lake.export_features("c", tmp_path / "out", extractor="e", format=format)
    lake.import_features("d", tmp_path / "out", extractor="e", mpp=0.25)  # so the method survives too
    assert places(lake, "d") == places(lake)
    lake.export_features("d", tmp_path / "again", extractor="e", format="parquet")
    values = pq.read_table(tmp_path / "again" / "s.parquet")["embedding"].combine_chunks().flatten().to_numpy()
    assert values.tobytes() == EVERY_FINITE_HALF.tobytes()
    if format != "parquet":
        with h5py.File(source) as before, h5py.File(tmp_path / "out" / "s.h5") as after:
            assert before.keys() == after.keys()
            for name in before:
                np.testing.assert_array_equal(before[name], after[name])


def test_one_tools_files_become_anothers(lake, cli, tmp_path):
    assert cli("import", "c", write(tmp_path / "s.h5", "trident"), "--extractor", "e", "--mpp", 0.25).status == 0
    assert cli("export", "c", "out", "--extractor", "e", "--format", "stamp").status == 0
    with h5py.File("out/s.h5") as file:
        assert dict(file.attrs).items() >= (STAMP | {"tile_size_px": 512}).items()
        assert (file["feats"].dtype, file["coords"].dtype) == (np.float16, np.float32)
        np.testing.assert_array_equal(file["coords"], PIXELS / 4)


def test_embedded_vectors_are_described_to_trident_and_excluded_slides_stay_out(lake, tmp_path):
    enter(fill(lake.uri, ["p1_a", "p2_a"]), ["p2_a"], excluded="blurred")
    assert lake.export_features("c", tmp_path / "out", extractor="e", format="trident") == 1
    with h5py.File(tmp_path / "out" / "p1_a.h5") as file:
        assert dict(file["coords"].attrs).items() >= {"patch_size": 224, "target_magnification": 20}.items()
        assert (file["features"].dtype, file["coords"].dtype) == (np.float32, np.int64)


def test_an_unknown_scale_is_marked_and_never_guessed(lake, tmp_path, caplog):
    lake.import_features("c", source := write(tmp_path / "s.h5", "stamp"), extractor="e")
    assert "x and y are NULL" in caplog.text
    assert places(lake)[0] == (None, None, 0, 256)
    with pytest.raises(InputError, match="µm/px is not known"):
        lake.export_features("c", tmp_path / "out", extractor="e", format="clam")
    assert not list(tmp_path.glob("out/*.h5"))
    lake.import_features("c", source, extractor="e", mpp=0.5)
    assert places(lake) == [(0, 512, 0, 256), (25600, 1024, 12800, 512)]


def test_clams_tensors_and_marugotos_augmented_rows(lake, tmp_path):
    write(tmp_path / "clam" / "h5_files" / "a.h5", "clam")
    (tmp_path / "clam" / "pt_files").mkdir()
    for slide in "ab":
        torch.save(torch.from_numpy(VECTORS).float(), tmp_path / "clam" / "pt_files" / f"{slide}.pt")
    lake.import_features("c", tmp_path / "clam", extractor="e")
    assert_holds(lake, {"a": VECTORS, "b": VECTORS})
    assert lake.sql("SELECT DISTINCT slide FROM patches WHERE x IS NULL").fetchall() == [("b",)]
    lake.import_features("c", write_h5(tmp_path / "m.h5", feats=VECTORS, augmented=[True, False]), extractor="m")
    assert_holds(lake, {"m": VECTORS[1:]}, "m")


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_bad_files_are_refused_by_name_and_the_rest_imported(lake, tmp_path):
    folder = tmp_path / "in"
    write(folder / "a_good.h5", "clam")
    bad = {
        "NaN": {"features": np.float32([[np.nan] * 8])},
        "65,504": {"features": np.float64([[7e4] * 7 + [1e300]])},
        "too small": {"features": np.float32([[1e-9] * 8])},
        "no patches": {"features": np.zeros(0)},
        "not a row of numbers": {"features": np.ones(8)},
        "coordinates of shape": {"features": VECTORS, "coords": PIXELS[:1]},
        "not places": {"features": VECTORS, "coords": PIXELS * np.nan},
        "dim is 8, not 4": {"features": VECTORS[:, :4]},
        "neither": {"coords": PIXELS},
        "`coords` is not an array of numbers": {"features": VECTORS, "coords": np.array([["a", "b"]] * 2, "S")},
        "`feats` is not an array of numbers": {"feats": 1.5},
        "number of rows": {"feats": VECTORS, "augmented": [False]},
    }
    causes = {write_h5(folder / f"bad{at}.h5", **arrays): cause for at, (cause, arrays) in enumerate(bad.items())}
    causes[write(folder / "other.h5", "trident")] = "encoder is None, not net"
    causes[write_h5(folder / "whole.h5", {"/": {"feat_type": "slide"}}, feats=VECTORS)] = "whole slide"
    sized = {"coords": {"patch_size_level0": 2**40}}
    causes[write_h5(folder / "sized.h5", sized, features=VECTORS, coords=PIXELS)] = "states a size"
    for name, rows, cause in [("vast", 10**11, "and the limit is"), ("unfinished", 99, "never written to the end")]:
        with h5py.File(path := folder / f"{name}.h5", "w") as file:
            file.create_dataset("features", (rows, 8), np.float32, chunks=(2, 8))[:2] = VECTORS
        causes[path] = cause
    torch.save(torch.ones(1, 8).expand(10**11, 8), folder / "expanded.pt")
    causes[folder / "expanded.pt"] = "and the limit is"
    for name, columns, cause in [
        ("ragged", {"embedding": [[1.0], [1.0, 2.0]]}, "not a readable feature file"),
        ("worded", {"embedding": [[1.0] * 8], "x": ["a"], "y": ["b"]}, "not places"),
        ("table", {"patient": ["a"]}, "no `embedding` column"),
    ]:
        pq.write_table(pa.table(columns), path := folder / f"{name}.parquet")
        causes[path] = cause
    os.mkfifo(folder / "pipe.h5")
    (folder / "link.h5").symlink_to("nowhere")
    causes |= dict.fromkeys([folder / "pipe.h5", folder / "link.h5"], "it is not a file")
    write(folder / os.fsdecode(b"caf\xe9.h5"), "clam")
    causes[folder / r"caf\xe9.h5"] = "not UTF-8"
    for name in ("cut.h5", "cut2.parquet", "cut3.pt"):
        (folder / name).write_bytes((folder / "a_good.h5").read_bytes()[:900])
        causes[folder / name] = "Copy or extract it again" if name != "cut3.pt" else "bare tensor"
    torch.save(Payload(tmp_path / "ran"), folder / "code.pt")
    causes[folder / "code.pt"] = "bare tensor"
    with pytest.raises(PartlyFailedError) as refusal:
        lake.import_features("c", folder, extractor="e")
    assert len(refusal.value.failures) == len(causes)
    for path, cause in causes.items():
        assert cause in refusal.value.failures[str(path)]
    assert not (tmp_path / "ran").exists()
    assert_holds(lake, {"a_good": VECTORS})
    assert lake.sql("SELECT slide FROM slides").fetchall() == [("a_good",)]


def test_an_odd_first_file_does_not_shut_the_others_out(lake, tmp_path):
    for slide, dim in {"a": 4, "b": 8, "c": 8}.items():
        write(tmp_path / "in" / f"{slide}.h5", "clam", VECTORS[:, :dim])
    with pytest.raises(PartlyFailedError, match=r"1 of 3(?s:.*)a\.h5: .*dim is 8, not 4"):
        lake.import_features("c", tmp_path / "in", extractor="e")
    assert_holds(lake, {"b": VECTORS, "c": VECTORS})


def test_the_patch_size_of_stamp_1_is_said_or_given(lake, cli, tmp_path):
    write(tmp_path / "s.h5", "stamp1")
    assert "256 µm was taken" in cli("import", "d", "s.h5", "--extractor", "usual").err
    assert "was taken" not in cli("import", "c", "s.h5", "--extractor", "e", "--patch-um", 448, "--mpp", 0.5).err
    assert places(lake) == [(0, 896, 0, 448), (44800, 1792, 22400, 896)]
    assert lake.import_features("c", "s.h5", extractor="e") == {"there already": 1}
    assert "--patch-um 448" in cli("export", "c", "out", "--extractor", "e", "--format", "stamp1").err
    with h5py.File("out/s.h5") as file:
        np.testing.assert_array_equal(file["coords"], PIXELS // 1024 * 224)


def test_names_that_look_like_formulas_survive_export_and_import(lake, tmp_path):
    names = ["'-5A", "-5A", "=1+1", "@x"]
    for name in names:
        write(tmp_path / "in" / f"{name}.h5", "clam")
    lake.import_features("c", tmp_path / "in", extractor="e")
    lake.export_features("c", out := tmp_path / "out", extractor="e", format="clam")
    with (out / "slides.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert all(row["PATIENT"].startswith("'") and (out / row["FILENAME"]).is_file() for row in rows)
    lake.import_features("d", out, extractor="e", manifest=out / "slides.csv")
    found = lake.sql("SELECT slide, patient FROM slides WHERE cohort = 'd' ORDER BY slide").fetchall()
    assert found == [(name, name) for name in names]


def test_wrong_requests_change_nothing(lake, cli, tmp_path):
    fill(lake.uri, ["p1_a"])
    for folder in ("one", "two"):
        write(tmp_path / "in" / folder / "s.h5", "clam")
    for arguments, cause in [
        (["in", "--extractor", "x"], "of the same slide"),
        (["absent", "--extractor", "x"], "no feature files"),
        (["in/one", "--extractor", "e"], "never mixed"),
        (["in/one", "--extractor", "E"], "both be embeddings_e"),
        (["in/one", "--extractor", "x", "--mpp", 0], "not a scale"),
        (["in/one", "--extractor", "x", "--patient-regex", "^P"], "does not match"),
    ]:
        status, _, messages = cli("import", "c", *arguments)
        assert (status, cause in messages) == (2, True), messages
    assert lake.sql("SELECT extractor, slide FROM extractors, slides").fetchall() == [("e", "p1_a")]


def test_importing_again_replaces_only_what_changed(lake, tmp_path):
    for slide in "ab":
        write(tmp_path / "in" / f"{slide}.h5", "clam")
    assert lake.import_features("c", tmp_path / "in", extractor="e") == {"imported": 2}
    write(tmp_path / "in" / "b.h5", "clam", -VECTORS)
    assert lake.import_features("c", tmp_path / "in", extractor="e") == {"there already": 1, "imported": 1}
    assert_holds(lake, {"a": VECTORS, "b": -VECTORS})
    assert lake.check() == []


def test_stamps_slide_table_comes_in_and_goes_out_sorted_by_patient(lake, tmp_path, caplog):
    for slide in ("a", "b.v2", "c"):
        write(tmp_path / "in" / f"{slide}.h5", "stamp")
    (table := tmp_path / "t.csv").write_text(
        "PATIENT,FILENAME,stain\n02,a.h5,HE\n01,b.v2.h5,HE\n02,c.h5,PAS\n03,d.h5,HE\n"
    )
    lake.import_features("c", tmp_path / "in", extractor="e", manifest=table)
    assert "1 slide with no feature file: d" in caplog.text
    assert lake.sql("SELECT patient, slide FROM slides WHERE stain = 'PAS'").fetchall() == [("02", "c")]
    lake.export_features("c", tmp_path / "out", extractor="e", format="stamp")
    with (tmp_path / "out" / "slides.csv").open() as file:
        assert list(csv.reader(file)) == [["PATIENT", "FILENAME"], ["01", "b.v2.h5"], ["02", "a.h5"], ["02", "c.h5"]]
    table.write_text("PATIENT,FILENAME\n01,a.h5\n02,a.h5\n")
    with pytest.raises(InputError, match="to 01 and to 02"):
        lake.import_features("c", tmp_path / "in", extractor="e", manifest=table)
