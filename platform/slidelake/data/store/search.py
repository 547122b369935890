"""Finding the patches most like a given one, by cosine similarity.

LanceDB builds the index. Searches go through the open pylance dataset, which finds the same patches, because
importing LanceDB takes longer than a whole search from the command line.
"""

import functools
import math
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from slidelake._util import remote
from slidelake.data.store.slide_index import SlideKey
from slidelake.data.store.store import Contents
from slidelake.data.store.table import cause_of
from slidelake.data.store.vectors import VectorTable, as_matrix, revisions
from slidelake.errors import InputError

MAX_HITS = 10_000
_INDEX = "embedding_idx"
_FEWEST_INDEXED = 20_000  # below this, a scan is as quick
_PROBES = 6
_CANDIDATES = 400  # the index ranks by one bit a value, so this many are compared exactly


def build_index(table: VectorTable) -> None:
    """Index the vectors if there are enough of them, and otherwise drop any index."""
    dataset = table.create()
    if (rows := dataset.count_rows()) < _FEWEST_INDEXED:
        if dataset.describe_indices():
            dataset.drop_index(_INDEX)
        return
    import lancedb
    from lancedb.index import IvfRq

    # Few and large: scanning bits is quick, and every partition makes assigning float16 rows slower.
    partitions = math.ceil(math.sqrt(rows) / 128)
    config = IvfRq(distance_type="cosine", num_bits=1, num_partitions=partitions, max_iterations=15)
    try:
        lake = lancedb.connect(table.root, storage_options=remote.lance_options(table.uri))
        lake.open_table(table.name).create_index("embedding", config=config, name=_INDEX, replace=True)
    except RuntimeError as error:  # how LanceDB reports a failure to read or write
        raise OSError(f"{table.uri} cannot be indexed: {cause_of(error)}") from None


def lacks_rows(table: VectorTable) -> bool:
    """Return whether rows have been written since the index was built."""
    dataset = table.create()
    return sum(index.num_rows_indexed for index in dataset.describe_indices()) != dataset.count_rows()


def nearest_patches(
    contents: Contents, slide: SlideKey, patch: int, *, k: int, among: Collection[SlideKey] | None = None
) -> pa.Table:
    """Return the `k` most similar other patches, best first. Vectors that the index lacks are scanned."""
    if (entry := contents.current.get(slide)) is None or not 0 <= patch < entry.patches:
        raise InputError(f"{slide[1]} in {slide[0]} has no patch {patch} for this extractor. See the patches relation.")
    if not 1 <= k <= MAX_HITS:
        raise InputError(f"Ask for 1 to {MAX_HITS:,} patches.")
    rows = contents.table.slide(contents.dataset, entry._replace(start=entry.start + patch, patches=1), ["embedding"])
    if not (vector := as_matrix(rows["embedding"])[0]).any():
        raise InputError(f"Patch {patch} of {slide[1]} is all zeros, which is like nothing. Choose another.")
    query = {"column": "embedding", "q": vector, "k": k + 1, "metric": "cosine"}
    where = None
    if among is not None:
        wanted = [contents.current[key] for key in among if key in contents.current]
        where = f"revision IN ({revisions(wanted)})" if wanted else "revision < 0"
        query["use_index"] = sum(candidate.patches for candidate in wanted) >= _FEWEST_INDEXED
    elif contents.stale:
        where = f"revision NOT IN ({revisions(contents.stale.values())})"
    search = functools.partial(
        contents.dataset.to_table,
        columns=["cohort", "patient", "slide", "patch", "x", "y", "extent", "revision", "_distance"],
        nearest=query | {"minimum_nprobes": _PROBES, "refine_factor": max(2, math.ceil(_CANDIDATES / (k + 1)))},
        filter=where,
        prefilter=True,
    )
    hits = contents.table.reading(search).filter(pc.field("_distance").is_valid() & ~pc.field("_distance").is_nan())
    hits = hits.filter((pc.field("revision") != entry.revision) | (pc.field("patch") != patch)).sort_by("_distance")[:k]
    return hits.append_column("similarity", pc.subtract(1.0, hits["_distance"])).drop_columns(["revision", "_distance"])
