"""Similarity search, with a SQL filter, and as the SQL table function `nearest`."""

from collections.abc import Callable
from typing import Any

import duckdb
import pyarrow as pa

from slidelake.data.sql.failure import sql_errors
from slidelake.data.store.search import nearest_patches
from slidelake.data.store.store import Store

Runner = Callable[[str], duckdb.DuckDBPyRelation]
"""This runs a search's filter, which cannot use the connection that is waiting for the search."""

_HITS = "STRUCT(cohort TEXT, patient TEXT, slide TEXT, patch INT, x INT, y INT, extent INT, similarity DOUBLE)[]"


def search(
    store: Store, run: Runner, extractor: str, cohort: str, slide: str, patch: int, k: int, among: str
) -> pa.Table:
    """Find the `k` patches most like one. `among` is a condition on `slides`, or empty for all."""
    with sql_errors("The search's condition"):
        slides = run(f"SELECT cohort, slide FROM slides WHERE ({among}\n)").fetchall() if among else None
    return nearest_patches(store.contents(store.extractor(extractor)), (cohort, slide), patch, k=k, among=slides)


def define_nearest(connection: duckdb.DuckDBPyConnection, store: Store, run: Runner) -> None:
    """Define the table function `nearest` in a connection."""

    def hits(extractor: str, cohort: str, slide: str, patch: int, k: int, among: str) -> list[dict[str, Any]]:
        return search(store, run, extractor, cohort, slide, patch, k, among).to_pylist()

    connection.create_function("_nearest", hits, return_type=duckdb.sqltype(_HITS), side_effects=True)
    connection.execute("""CREATE TEMP MACRO nearest(extractor, cohort, slide, patch, k := 20, among := '')
        AS TABLE SELECT unnest(_nearest(extractor, cohort, slide, patch, k, among), recursive := true)""")
