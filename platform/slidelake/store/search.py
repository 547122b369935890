"""The patches most like a given one, by cosine similarity."""

import math
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from slidelake.errors import InputError
from slidelake.store.store import Contents
from slidelake.store.vectors import SlideKey, VectorTable, as_matrix

MAX_HITS = 10_000
INDEX = "embedding_idx"
_FEWEST_INDEXED = 20_000  # below this, a scan is as quick
_PROBES, _REFINE = 12, 10


def build_index(table: VectorTable) -> None:
    """Index the vectors, if there are enough of them."""
    dataset = table.create()
    if (rows := dataset.count_rows()) < _FEWEST_INDEXED:
        if dataset.describe_indices():
            dataset.drop_index(INDEX)
        return
    dataset.create_index(
        "embedding",
        "IVF_RQ",
        name=INDEX,
        metric="cosine",
        replace=True,
        num_partitions=round(math.sqrt(rows) / 4),
    )


def nearest_patches(
    contents: Contents, slide: SlideKey, patch: int, *, k: int, among: Collection[SlideKey] | None = None
) -> pa.Table:
    """Best first, without the patch itself. Vectors added since indexing are scanned, so none is missed."""
    if (entry := contents.current.get(slide)) is None or not 0 <= patch < entry.patches:
        raise InputError(f"{slide[1]} in {slide[0]} has no patch {patch} for this extractor. See the patches relation.")
    if not 1 <= k <= MAX_HITS:
        raise InputError(f"Ask for 1 to {MAX_HITS:,} patches.")
    rows = contents.table.slide(contents.dataset, entry._replace(start=entry.start + patch, patches=1), ["embedding"])
    unwanted = list(contents.stale.values())
    if among is not None:
        unwanted += [contents.current[key] for key in contents.current.keys() - set(among)]
    query = {"column": "embedding", "q": as_matrix(rows["embedding"])[0], "k": k + 1, "metric": "cosine"}
    hits = contents.dataset.to_table(
        columns=["cohort", "patient", "slide", "patch", "x", "y", "extent", "revision", "_distance"],
        nearest=query | {"minimum_nprobes": _PROBES, "refine_factor": _REFINE},
        filter=f"revision NOT IN ({', '.join(str(it.revision) for it in unwanted)})" if unwanted else None,
        prefilter=True,
    )
    hits = hits.filter((pc.field("revision") != entry.revision) | (pc.field("patch") != patch)).sort_by("_distance")[:k]
    return hits.append_column("similarity", pc.subtract(1.0, hits["_distance"])).drop_columns(["revision", "_distance"])
