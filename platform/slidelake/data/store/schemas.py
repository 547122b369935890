"""The columns of every table. docs/reference/lake.md says what they mean."""

import pyarrow as pa

_TEXT = pa.string()
_INT = pa.int32()
_LONG = pa.int64()
_REAL = pa.float64()
_BYTES = pa.large_binary()
_TIME = pa.timestamp("us", "UTC")
_PATIENT = {"cohort": _TEXT, "patient": _TEXT}
_SLIDE = _PATIENT | {"slide": _TEXT}

SLIDES = pa.schema(
    _SLIDE
    | {"uri": _TEXT, "mpp": _REAL, "width": _LONG, "height": _LONG}
    | {"sample_type": _TEXT, "preparation": _TEXT, "site": _TEXT, "excluded": _TEXT}
    | {"mpp_source": _TEXT, "stamp": _TEXT, "digest": _TEXT, "revision": _LONG}
    | {"whole_digest": _TEXT, "feature_folders": _TEXT, "how_read": _TEXT}
)
FORMER_SLIDES = pa.schema(_SLIDE | {"revision": _LONG, "digest": _TEXT})
PURGED = pa.schema(dict.fromkeys(["salt", "cohort_digest", "group", "digest", "caseless_digest"], _TEXT))
_USER_TABLES = pa.schema({"cohort": _TEXT, "kind": _TEXT, "source": _TEXT, "parquet": _BYTES})
EXTRACTORS = pa.schema({"extractor": _TEXT, "dim": _INT, "imported": pa.bool_(), "record": _TEXT})
FAILURES = pa.schema(_SLIDE | {"extractor": _TEXT, "revision": _LONG, "cause": _TEXT, "time": _TIME})
CLUSTERS = pa.schema(
    _SLIDE
    | {"extractor": _TEXT, "clustering": _TEXT, "k": _INT, "revision": _LONG, "time": _TIME}
    | {"patch": pa.list_(_INT), "cluster": pa.list_(pa.int16()), "filter_version": _INT}
)
FITS = pa.schema({"fit": _TEXT, "record": _TEXT, "outputs": _BYTES, "checkpoint": _BYTES})
RUNS = pa.schema({"run": _TEXT, "study": _TEXT, "time": _TIME, "key": _TEXT, "record": _TEXT})

_RESULT = {"run": _TEXT, "study": _TEXT, "population": _TEXT, "configuration": _TEXT}
_RESULT |= {"extractor": _TEXT, "model": _TEXT, "split": _TEXT, "seed": _INT, "fold": _INT}
PREDICTIONS = pa.schema(
    _RESULT
    | _PATIENT
    | {"target": _REAL, "prediction": _REAL, "time": _REAL, "event": pa.bool_()}
    | {"target_class": _TEXT, "predicted_class": _TEXT, "probabilities": pa.list_(_REAL)}
    | {"low": _REAL, "high": _REAL, "standard_scores": pa.list_(_REAL)}
)
METRICS = pa.schema(
    _RESULT | {"metric": _TEXT, "scope": _TEXT, "versus": _TEXT} | dict.fromkeys(["value", "low", "high"], _REAL)
)
PATCH_SCORES = pa.schema(
    _SLIDE
    | {"study": _TEXT, "extractor": _TEXT, "revision": _LONG, "time": _TIME}
    | {"patch": pa.list_(_INT), "score": pa.list_(pa.float32()), "attention": pa.list_(pa.float32())}
    | {"filter_version": _INT}
)

USER_TABLES = "sheets"
"""This is the name on disk of the Lance table that holds users' own tables."""

TABLES = {
    "slides": SLIDES,
    "former_slides": FORMER_SLIDES,
    "purged": PURGED,
    USER_TABLES: _USER_TABLES,
    "extractors": EXTRACTORS,
    "failures": FAILURES,
    "clusters": CLUSTERS,
    "fits": FITS,
    "runs": RUNS,
    "predictions": PREDICTIONS,
    "metrics": METRICS,
    "patch_scores": PATCH_SCORES,
}

FIRST_FILTER = 1
"""This is the `filter_version` of the first release's tissue filter, which stored none."""
SLIDE_QUALITY = pa.schema(
    {"filter_version": _INT, "tissue_mm2": _REAL, "ink_mm2": _REAL, "blur": _REAL}
    | {"red": _INT, "green": _INT, "blue": _INT}
)
PATCHES = pa.schema(
    _SLIDE
    | {"extractor": _TEXT, "patch": _INT, "x": _INT, "y": _INT, "extent": _INT}
    | {"x_um": pa.float32(), "y_um": pa.float32(), "tissue": pa.float32(), "sharpness": pa.float32()}
    | {"revision": _LONG, "patches": _INT, "unreadable": _INT, "background": _INT}
    | {field.name: field.type for field in SLIDE_QUALITY}
)

# These two are not stored, but computed for SQL.
EMBEDDED_RELATION = pa.schema(
    _SLIDE
    | {"extractor": _TEXT, "patches": _LONG, "unreadable": _LONG, "background": _LONG, "revision": _LONG}
    | {field.name: field.type for field in SLIDE_QUALITY}
)
EXTRACTORS_RELATION = pa.schema(
    {"extractor": _TEXT, "encoder": _TEXT, "dim": _LONG, "imported": pa.bool_(), "mpp": _REAL, "patch_px": _LONG}
    | {"overlap": _REAL, "tissue": _TEXT, "min_tissue": _REAL, "min_region_mm2": _REAL, "max_hole_mm2": _REAL}
    | {"min_edges": _REAL, "brightness": pa.bool_(), "stain": _TEXT, "precision": _TEXT, "weights_digest": _TEXT}
    | {"patch_um": _REAL, "relation": _TEXT, "icc": pa.bool_()}
)


def embeddings(dim: int) -> pa.Schema:
    """Return the columns of a table of vectors that have `dim` values."""
    return PATCHES.append(pa.field("embedding", pa.list_(pa.float16(), dim)))
