import os
import shutil
from pathlib import Path

import pytest
import tifffile
from PIL import Image

from slidelake.errors import InputError, PartlyFailedError
from slidelake.slides.finding import find_slides
from tests.slides.pictures import leica_slide, small_slide, tissue


def rows(lake, columns):
    return lake.sql(f"SELECT {columns} FROM slides ORDER BY slide").fetchall()


def manifest(folder, text):
    (folder / "manifest.csv").write_text(text)
    return folder / "manifest.csv"


def test_patients_come_from_barcodes_patterns_or_a_warning(lake, folder, caplog):
    small_slide(folder / "deep" / "TCGA-BH-A18V-11A-05-TS1.1f2e.svs", seed=2)
    assert lake.add_slides("c", folder) == {"added": 3}
    assert "No patient was given for 2 new slides" in caplog.text
    assert rows(lake, "patient, sample_type, width, mpp") == [
        ("TCGA-BH-A18V", "normal", 768, 0.5),
        ("a", None, 768, 0.5),
        ("b", None, 768, 0.5),
    ]
    assert lake.add_slides("c", folder) == {"unchanged": 3}
    with pytest.raises(PartlyFailedError, match=r"2 of 3(?s:.*)does not match"):
        lake.add_slides("c", folder, patient_regex=r"-(A\d+)")
    assert rows(lake, "patient")[0] == ("A18",)


def test_what_counts_as_a_slide_in_a_folder(tmp_path):
    for name in ["a.SVS", "._a.svs", "a.png", "m.mrxs", "m/x.tif", "d/1.dcm", "d/2.DCM", "notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [slide.name for slide in find_slides(tmp_path, pictures=False, skipped={})] == ["a.SVS", "d", "m.mrxs"]


def test_scale_is_never_guessed(cli, lake, folder):
    small_slide(folder / "none.svs", seed=2, mpp=None)
    tifffile.imwrite(folder / "screen.tif", tissue(64, 64), tile=(64, 64), resolution=(72, 72))
    status, _, messages = cli("add-slides", "c", folder)
    assert status == 1
    assert "none.svs: it does not state its scale. Give its µm/px with --mpp" in messages
    assert "screen.tif: it states 352.8 µm/px" in messages
    Image.fromarray(tissue(64, 64, seed=3)).save(folder / "picture.png")
    status, _, messages = cli("add-slides", "c", folder, "--mpp", 0.25)
    assert status == 0
    assert "--mpp was not used for 2 slides" in messages
    assert rows(lake, "mpp") == [(0.5,), (0.5,), (0.25,), (0.25,), (0.25,)]
    assert cli("add-slides", "c", folder, "--mpp", 40).status == 2


def test_real_slides_without_a_usable_scale(lake, real_data):
    with pytest.raises(PartlyFailedError) as refused:
        lake.add_slides("c", real_data / "slides")
    dicom, tcga = (cause for path, cause in sorted(refused.value.failures.items()))
    assert "too coarse" in dicom
    assert "does not state its scale" in tcga
    with pytest.raises(InputError, match="too coarse"):
        lake.add_slides("c", next((real_data / "slides" / "dicom_camelyon_jpeg").iterdir()), mpp=0.5)
    assert rows(lake, "slide, round(mpp, 3)") == [("CMU-1-Small-Region", 0.499), ("OS-1-detail", 0.227)]


def test_a_file_that_crashes_openslide_costs_only_itself(lake, folder):
    leica_slide(folder / "whole.scn", tissue(256, 256))
    leica_slide(folder / "crash.scn", tissue(256, 256), objective="")
    with pytest.raises(PartlyFailedError, match=r"crash\.scn: opening it crashes OpenSlide"):
        lake.add_slides("c", folder, mpp=0.5)
    assert rows(lake, "slide") == [("a",), ("b",), ("whole",)]


def test_copies_and_namesakes_are_refused(lake, folder):
    lake.add_slides("c", folder)
    with pytest.raises(InputError, match=r"copy of .*a\.svs"):
        lake.add_slides("c", shutil.copy(folder / "a.svs", folder / "a (1).svs"))
    with pytest.raises(InputError, match="has the same name"):
        lake.add_slides("c", small_slide(folder / "other" / "a.svs", seed=9))
    with pytest.raises(InputError, match=r"copy of .*a\.svs"):
        lake.add_slides("c", shutil.copy(folder / "a.svs", folder / "b.svs"))
    assert rows(lake, "slide") == [("a",), ("b",)]


def test_a_file_with_an_odd_name_or_kind_costs_only_itself(cli, lake, folder):
    small_slide(folder / "plain.svs", seed=2).rename(folder / os.fsdecode(b"caf\xe9.svs"))
    os.mkfifo(folder / "pipe.svs")
    (folder / "link.svs").symlink_to("nowhere")
    (folder / "loop").symlink_to(folder)
    status, _, messages = cli("add-slides", "c", folder)
    assert status == 1
    assert "3 of 5 slides were refused" in messages
    assert r"caf\xe9.svs: its name, or its folder's, is not UTF-8" in messages
    assert rows(lake, "slide") == [("a",), ("b",)]


def test_a_row_that_is_no_path_costs_only_itself(lake, folder):
    odd = ["https://example.org/x.svs", "~$x.svs", "x" * 300, "b\0.svs"]
    with pytest.raises(PartlyFailedError, match="4 of 5 slides were refused"):
        lake.add_slides("c", manifest(folder, "path,patient\n" + "".join(f"{name},p\n" for name in ["a.svs", *odd])))
    assert rows(lake, "slide") == [("a",)]


def test_rows_of_units_and_totals_are_no_slides(lake, folder, caplog):
    caplog.set_level("INFO", "slidelake")
    lake.add_slides("c", manifest(folder, "path,patient,area\n,,mm²\na.svs,p,25\nb.svs,q,50\nTotal,,75\n"))
    assert rows(lake, "patient, area::INT") == [("p", 25), ("q", 50)]
    assert "left out 2 rows" in caplog.text


def test_a_folder_that_cannot_be_read_costs_only_itself(lake, folder, monkeypatch):
    def listdir(path, listdir=os.listdir):  # permissions do not bind root
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    (folder / "locked").mkdir()
    monkeypatch.setattr(Path, "iterdir", lambda path: (path / name for name in listdir(path)))
    with pytest.raises(PartlyFailedError, match=r"1 of 3(?s:.*)locked: it cannot be read .*Permission denied"):
        lake.add_slides("c", folder)


def test_a_manifest_gives_patients_scales_and_its_own_columns(lake, folder):
    table = manifest(folder, "File;Case ID;MPP;Scanner;Year\na.svs;007;0,25;GT450;2020\n.\\b.svs;007;;AT2;2021\n")
    lake.add_slides("c", table)
    expected = [("007", 0.25, "GT450", 2020), ("007", 0.5, "AT2", 2021)]
    assert rows(lake, "patient, mpp, Scanner, Year") == expected
    assert lake.add_slides("c", folder) == {"unchanged": 2}
    lake.add_slides("c", manifest(folder, "path,scanner\nb.svs,S360\n"))
    assert rows(lake, "patient, mpp, Scanner, Year") == [expected[0], ("007", 0.5, "S360", 2021)]


@pytest.mark.parametrize("text", ["case_id,slide_id\np,a\nq,b.1f\n", "PATIENT,FILENAME\np,a.h5\nq,b.1f.h5\n"])
def test_other_tools_tables_are_matched_to_a_folder(lake, folder, text):
    (folder / "b.svs").rename(folder / "b.1f.svs")
    assert lake.add_slides("c", manifest(folder.parent, text), folder) == {"added": 2}
    assert rows(lake, "slide, patient") == [("a", "p"), ("b.1f", "q")]


def test_a_renamed_slide_keeps_all_that_was_said_of_it(lake, folder):
    lake.add_slides("c", manifest(folder, "path,patient,mpp\na.svs,p,0.25\n"))
    renamed = (folder / "a.svs").rename(folder / "z.svs")
    assert lake.add_slides("c", renamed) == {"moved": 1}
    small_slide(renamed, seed=5)
    lake.add_slides("c", manifest(folder, "path,stain\nz.svs,HE\n"))
    assert rows(lake, "slide, patient, mpp, uri, stain") == [("a", "p", 0.25, str(renamed), "HE")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,patient\na.svs,p\n", "Name the column of slide files"),
        ("path,patient\na.svs,p\nb.svs,\n", "row 2 .* has no patient"),
        ("path,patient\na.svs,p\na.svs,q\n", "twice"),
        pytest.param("path" + ",gene" * 1000 + "\na.svs" + ",1" * 1000, "give the table to add-labels", id="wide"),
        ("path,mpp\na.svs,40x\n", "must be µm/px"),
        ("path,mpp\na.svs,40\n", "not the scale of any scanner"),
        ("path,patient\nnowhere.svs,p\n", r"nowhere\.svs: the file is not there"),
    ],
)
def test_a_wrong_manifest_is_explained(lake, folder, text, message):
    with pytest.raises(InputError, match=message):
        lake.add_slides("c", manifest(folder, text))
