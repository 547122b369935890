"""A slide's name, and what TCGA and CPTAC names say about a slide, a sample or a patient."""

import os
import re
from dataclasses import dataclass

TIFF_SUFFIXES = {".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff"}
_EXPORT = "Export it as SVS or OME-TIFF with {}"
UNREAD_FORMATS = {
    suffix: f"it is {name}, which slidelake cannot read. {remedy}"
    for suffix, name, remedy in [
        (".i2syntax", "a Philips i2Syntax slide", "Export it as DICOM or TIFF with Philips' software"),
        (".kfb", "a KFBIO slide", _EXPORT.format("KFBIO's converter")),
        (".sdpc", "a Sqray slide", _EXPORT.format("the scanner's software")),
        (".mdsx", "a Motic slide", _EXPORT.format("the scanner's software")),
        (".nd2", "a Nikon ND2 image", "Convert it to OME-TIFF with Bio-Formats"),
        (".lif", "a Leica LIF file", "Convert it to OME-TIFF with Bio-Formats"),
        (".zvi", "a Zeiss ZVI image", "Convert it to OME-TIFF with Bio-Formats"),
        (".jp2", "a JPEG 2000 picture", "Convert it to a tiled TIFF with `vips tiffsave --tile --pyramid`"),
    ]
}
"""The reason for refusing each format that cannot be read, by its extension."""
SLIDE_SUFFIXES = {".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".czi", ".avs", ".vsi"}
SLIDE_SUFFIXES |= {".isyntax", ".zarr", *TIFF_SUFFIXES, *UNREAD_FORMATS}
PICTURE_SUFFIXES = {".png", ".jpg", ".jpeg"}
FEATURE_SUFFIXES = (".h5", ".hdf5", ".parquet", ".pt")
# Tables name these too, though a search of a folder does not take them.
_OTHER_SUFFIXES = {".ome", ".dcm", ".bmp", ".webp", ".npy", ".npz", ".pth", ".pkl"}
_SUFFIXES = {*SLIDE_SUFFIXES, *PICTURE_SUFFIXES, *FEATURE_SUFFIXES, *_OTHER_SUFFIXES}

# R makes names valid by writing dots for dashes, and an X before a digit. cBioPortal's CPTAC tables have that X.
_TCGA = re.compile(
    r"TCGA[-.](?P<site>\w\w)[-.](?P<participant>\w{4})(?![A-Z0-9])"
    r"(?:[-.](?P<sample>\d\d)[A-Z]?(?![A-Z0-9])(?:[-.]\d\d\w?[-.](?P<section>DX|TS|BS|MS))?)?"
)
_CPTAC_2 = re.compile(r"X?(?P<patient>\d\d(?:BR|CO|OV)\d{3})(?![A-Z0-9])(?P<normal>\.N$)?")
# CPTAC 3 mostly numbers its slides of normal tissue from 26 to 30. Its protein tables mark normal samples with `.N`.
_CPTAC_3 = re.compile(r"(?P<patient>C3[LN][-.]\d{5})(?![A-Z0-9])(?P<normal>[-.](?:2[6-9]|30)(?![A-Z0-9])|\.N$)?")

_NORMAL = re.compile(r"\b(normal|nat|healthy|non ?tumou?r(al|ous)?|non ?neoplastic)\b")
_TUMOUR = re.compile(r"\b(tumou?r|cancer|primary|recurren|metasta)")
_TUMOUR_TYPES = {  # GDC's and cBioPortal's
    "primary": re.compile(r"(additional new )?primary( (solid )?tumou?r| blood derived cancer.*)?"),
    "recurrent": re.compile(r"recurren(t|ce)( (solid )?tumou?r| blood derived cancer.*)?"),
    "metastatic": re.compile(r"(additional )?metasta(tic|sis)( tumou?r)?"),
}


@dataclass(frozen=True)
class Barcode:
    """What a TCGA or CPTAC name says. A field is None where the name does not say it."""

    patient: str
    sample_type: str | None = None
    preparation: str | None = None
    site: str | None = None


def slide_name(file: str | os.PathLike[str]) -> str:
    """Take the name from a path to a slide or its features. Only known extensions go: `H21-100.A1` is a name."""
    name = os.fspath(file).rpartition("/")[2]
    while True:
        stem, _, suffix = name.rpartition(".")
        if not stem or f".{suffix.lower()}" not in _SUFFIXES:
            return name
        name = stem


def parse_barcode(name: str) -> Barcode | None:
    """Read a name that starts with a TCGA or CPTAC identifier. Any other name gives None."""
    name = name.upper()
    if tcga := _TCGA.match(name):
        return Barcode(
            patient=f"TCGA-{tcga['site']}-{tcga['participant']}",
            sample_type=tcga["sample"] and _sample_type(int(tcga["sample"])),
            preparation=tcga["section"] and ("diagnostic" if tcga["section"] == "DX" else "frozen"),
            site=tcga["site"],
        )
    if cptac := _CPTAC_2.match(name) or _CPTAC_3.match(name):
        return Barcode(cptac["patient"].replace(".", "-"), cptac["normal"] and "normal")
    return None


def read_sample_type(text: str) -> str | None:
    """Read the sample type in words such as GDC's `Solid Tissue Normal` or TCIA's `tumor_tissue`, if they give one.

    Words that say more of a tumour, such as `liver metastasis` or `tumor margin`, are kept.
    """
    words = re.sub(r"[\W_]+", " ", text.casefold()).strip()
    tumour = _TUMOUR.search(_NORMAL.sub("", words))
    if _NORMAL.search(words):
        return "normal" if not tumour or "adjacent" in words else None
    if not tumour:
        return None
    kinds = (kind for kind, pattern in _TUMOUR_TYPES.items() if pattern.fullmatch(words))
    return next(kinds, "tumor" if words == "tumor tissue" else text.lower())


def _sample_type(code: int) -> str:
    if code in (1, 3, 5, 9):
        return "primary"
    if code in (2, 4, 40):
        return "recurrent"
    if code in (6, 7):
        return "metastatic"
    return "normal" if 10 <= code <= 19 else "other"
