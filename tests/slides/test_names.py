import pytest

from slidelake.slides.names import Barcode, parse_barcode


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("TCGA-A1-A0SB-01Z-00-DX1.B34C267B", Barcode("TCGA-A1-A0SB", "primary", "diagnostic", "A1")),
        ("tcga-cr-7395-01a-01-ts1", Barcode("TCGA-CR-7395", "primary", "frozen", "CR")),
        ("TCGA-BH-A18V-11A-05-BSE", Barcode("TCGA-BH-A18V", "normal", "frozen", "BH")),
        ("TCGA-BH-A18V-06", Barcode("TCGA-BH-A18V", "metastatic", None, "BH")),
        ("C3L-00001-21", Barcode("C3L-00001")),
        ("01BR001-0684a407", Barcode("01BR001")),
        ("TCGA-BH-A18VX", None),
        ("biopsy 7", None),
    ],
)
def test_what_a_name_says(name, expected):
    assert parse_barcode(name) == expected


def test_every_real_gdc_name_is_understood(real_data):
    rows = (real_data / "labels" / "gdc_manifest_brca.txt").read_text().splitlines()[1:]
    names = [row.split("\t")[1] for row in rows]
    assert len(names) == 1133
    assert [(it.patient, it.preparation) for it in map(parse_barcode, names)] == [
        (name[:12], "diagnostic") for name in names
    ]
