"""Writing a cohort's vectors as other tools' feature files."""

from pathlib import Path
from typing import Any, get_args

import pyarrow as pa

from slidelake._util.console import log, progress
from slidelake._util.outputs import is_formula, replacing, write_csv
from slidelake.data.ingest.feature_formats import STAMP_1_UM, Features, Format, write_features, write_parquet
from slidelake.data.store.store import Store, StoredExtractor
from slidelake.data.store.vectors import as_corners, as_matrix
from slidelake.errors import InputError, SlideError, counted, refuse, some, unknown

_MICRONS_AT_1X = 10.0


def export_features(store: Store, cohort: str, folder: Path, *, extractor: str, format: Format) -> int:
    """Write a file for each slide, and `slides.csv` with their patients. Return the number of slides."""
    if format not in get_args(Format):
        raise unknown("format", format, get_args(Format))
    slides = {row["slide"]: row for row in store.slides(cohort)}
    stored = store.extractor(extractor)
    contents = store.contents(stored)
    entries = [entry for entry in contents.current.values() if entry.cohort == cohort]
    entries = [entry for entry in entries if not slides[entry.slide]["excluded"]]
    if not entries:
        raise InputError(f"{cohort} has no vectors of {extractor}. Embed or import them first.")
    written = []
    failures = {}
    with progress("Exporting", len(entries)) as show:
        # STAMP loses slides unless a patient's rows are adjacent.
        for entry in sorted(entries, key=lambda entry: (entry.patient, entry.slide)):
            rows = contents.table.slide(contents.dataset, entry)
            path = folder / f"{entry.slide}.{'parquet' if format == 'parquet' else 'h5'}"
            features = _features(rows, stored, slides[entry.slide], format)
            try:
                with replacing(path) as draft:
                    if format == "parquet":
                        write_parquet(draft, rows.drop_columns(["revision", "patches"]), features)
                    else:
                        write_features(draft, features, format, entry.slide)
                # STAMP would look for a file with the apostrophe that keeps `-5A.h5` from being a formula.
                written.append((entry.patient, f"./{path.name}" if is_formula(path.name) else path.name))
            except SlideError as error:
                failures[entry.slide] = str(error)
            show(len(written), f"{len(written):,} of {len(entries):,} slides")
    with replacing(folder / "slides.csv") as draft, draft.open("w", newline="", encoding="utf-8") as file:
        write_csv(file, ["PATIENT", "FILENAME"], written)
    log.info("Wrote %s to %s.", counted(len(written), "slide"), folder)
    if left_out := len(slides) - len(entries):
        log.warning("Left out %s, excluded or without vectors of %s.", counted(left_out, "slide"), extractor)
    if scenes := [entry.slide for entry in entries if " at x " in (slides[entry.slide]["how_read"] or "")]:
        log.warning(
            "These slides have several scenes: %s. Their coordinates lie on one canvas, which other tools do not know. "
            "The column `how_read` of `slides` gives each scene's corner.",
            some(scenes),
        )
    if format == "stamp1" and features.patch_um not in (None, STAMP_1_UM):
        log.warning(
            "STAMP 1's files state no patch size, and most tools assume 256 µm. Read these with "
            "`import --patch-um %g`, or prefer --format stamp.",
            features.patch_um,
        )
    refuse(failures, total=len(entries), what="slides were not exported")
    return len(written)


def _features(rows: pa.Table, extractor: StoredExtractor, slide: dict[str, Any], format: Format) -> Features:
    method = extractor.record["method"]
    extent = rows["extent"][0].as_py()
    if not extractor.imported:
        assert method["patch_px"]
        method = {
            "encoder": extractor.name,
            "patch_px": method["patch_px"],
            "patch_um": method["patch_px"] * method["mpp"],
            "magnification": _MICRONS_AT_1X / method["mpp"],
        }
    elif format == "stamp" and not method.get("patch_um") and extent and slide["mpp"]:  # STAMP cannot do without
        method = method | {"patch_um": extent * slide["mpp"]}
    return Features(
        as_matrix(rows["embedding"]),
        as_corners(rows, "x", "y"),
        as_corners(rows, "x_um", "y_um"),
        extent,
        size=(slide["width"], slide["height"]) if slide["width"] else None,
        encoder=method.get("encoder"),
        patch_px=method.get("patch_px"),
        patch_um=method.get("patch_um"),
        magnification=method.get("magnification"),
    )
