import pytest

from slidelake.slides.names import Barcode, parse_barcode, read_sample_type, slide_name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("TCGA-A1-A0SB-01Z-00-DX1.B34C267B", Barcode("TCGA-A1-A0SB", "primary", "diagnostic", "A1")),
        ("tcga-cr-7395-01a-01-ts1", Barcode("TCGA-CR-7395", "primary", "frozen", "CR")),
        ("TCGA-BH-A18V-11A-05-BSE", Barcode("TCGA-BH-A18V", "normal", "frozen", "BH")),
        ("TCGA-BH-A18V-06", Barcode("TCGA-BH-A18V", "metastatic", None, "BH")),
        ("C3L-00001-21", Barcode("C3L-00001")),
        ("01BR001-0684a407", Barcode("01BR001")),
        ("C3N-00574-26", Barcode("C3N-00574", "normal")),
        ("C3N.00314.N", Barcode("C3N-00314", "normal")),
        ("X01BR001", Barcode("01BR001")),
        ("TCGA.BH.A18V.11A", Barcode("TCGA-BH-A18V", "normal", None, "BH")),
        ("TCGA-BH-A18V.12ab34cd", Barcode("TCGA-BH-A18V", None, None, "BH")),
        ("TCGA-BH-A18VX", None),
        ("biopsy 7", None),
    ],
)
def test_what_a_name_says(name, expected):
    assert parse_barcode(name) == expected


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("s3://bucket/a.b/H21-100.A1", "H21-100.A1"),
        ("H21-100.A1.SVS", "H21-100.A1"),
        ("scan.ome.tiff", "scan"),
        ("features/scan.ome.h5", "scan"),
        ("scan.svs.pt", "scan"),
        ("1.2.840.113", "1.2.840.113"),
        (".svs", ".svs"),
    ],
)
def test_only_known_extensions_are_cut_from_a_name(file, name):
    assert slide_name(file) == name


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        ("normal", ["Solid Tissue Normal", "Blood Derived Normal", "normal_tissue", "NAT", "Tumor-adjacent normal"]),
        ("normal", ["non-tumour", "Non-neoplastic"]),
        ("primary", ["Primary Tumor", "Primary Blood Derived Cancer - Peripheral Blood", "Additional - New Primary"]),
        ("recurrent", ["Recurrent Tumor", "recurrence"]),
        ("metastatic", ["Metastatic", "Additional Metastatic", "metastasis"]),
        ("tumor", ["tumor_tissue", "Tumor"]),
        ("tumor margin", ["Tumor margin"]),
        ("liver metastasis", ["Liver metastasis"]),
        ("non-metastatic", ["Non-metastatic"]),
        (None, ["abnormal", "Solid Tissue", "FFPE", "tumor and normal", ""]),
    ],
)
def test_words_for_sample_types(kind, texts):
    assert [read_sample_type(text) for text in texts] == [kind] * len(texts)


def test_every_real_gdc_name_is_understood(real_data):
    rows = (real_data / "labels" / "gdc_manifest_brca.txt").read_text().splitlines()[1:]
    names = [row.split("\t")[1] for row in rows]
    assert len(names) == 1133
    assert [(it.patient, it.preparation) for it in map(parse_barcode, names)] == [
        (name[:12], "diagnostic") for name in names
    ]
