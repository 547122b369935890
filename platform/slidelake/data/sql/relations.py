"""The relations that SQL can name. Each is defined only when a query mentions it. `labels` has its own file."""

from collections.abc import Callable
from typing import Any

import duckdb
import pyarrow as pa

from slidelake.data.sql import stream
from slidelake.data.sql.merged_labels import read_disputes
from slidelake.data.sql.stream import Source
from slidelake.data.sql.syntax import literal
from slidelake.data.store.runs import FIRST_SCORING
from slidelake.data.store.schemas import EMBEDDED_RELATION, EXTRACTORS_RELATION, FIRST_FILTER
from slidelake.data.store.store import Store, StoredExtractor
from slidelake.data.store.user_tables import read_user_tables

Connection = duckdb.DuckDBPyConnection
Definition = Callable[[Connection, Store], str | pa.Table | Source]
"""A definition gives a relation as SQL or as Arrow data."""

_INTERNAL = ("stamp", "digest", "revision", "whole_digest", "feature_folders")
"""SQL does not show these columns of the stored slides."""
_LATEST_RUNS = "(SELECT arg_max(run, time) FROM _runs GROUP BY study)"
_SAME_PATCHES = "cohort, patient, slide, extractor, revision, filter_version"
"""While these stay the same, so does the patch that each number means."""


def relations(store: Store) -> dict[str, Definition]:
    """Return the definition of every relation but `labels`, by name."""
    named = {
        extractor.table.replace("embeddings", kind, 1): definition
        for extractor in store.extractors().values()
        for kind, definition in of_extractor(extractor).items()
    }
    return _FIXED | named


def of_extractor(extractor: StoredExtractor) -> dict[str, Definition]:
    """Return the definitions of an extractor's `embeddings` and `means`."""
    return {
        "embeddings": lambda _, store: stream.embeddings(store.contents(extractor)),
        "means": lambda _, store: stream.means(store.contents(extractor)),
    }


def _over(sql: str, *tables: str) -> Definition:
    """Define a relation by SQL over stored tables, which it names with a leading underscore."""

    def define(connection: Connection, store: Store) -> str:
        for name in tables:
            if name == "embedded":
                rows = _embedded(store)
            elif (rows := store[name].open()) is None or len(rows.schema) < len(store[name].schema):
                rows = store[name].read()  # with NULL in the columns that it lacks
            connection.register(f"_{name}", rows)
        return sql

    return define


def _with_filter(table: str) -> str:
    """Return SQL for a table's rows with no NULL in `filter_version`, so that they can be joined on it."""
    return f"(SELECT * REPLACE (coalesce(filter_version, {FIRST_FILTER}) AS filter_version) FROM {table})"


def _embedded(store: Store) -> pa.Table:
    parts = [EMBEDDED_RELATION.empty_table()]
    for extractor in store.extractors().values():
        slides = store.contents(extractor).slides.select(EMBEDDED_RELATION.names)
        if not extractor.imported:
            index = slides.schema.get_field_index("filter_version")
            slides = slides.set_column(index, "filter_version", slides["filter_version"].fill_null(FIRST_FILTER))
        parts.append(slides.cast(EMBEDDED_RELATION))
    return pa.concat_tables(parts)


def _slides(connection: Connection, store: Store) -> str:
    slides = store["slides"].read()
    connection.register("_slides", slides.select([name for name in slides.column_names if name not in _INTERNAL]))
    parts = ["SELECT ''::TEXT cohort, ''::TEXT slide WHERE false"]
    for number, table in enumerate(read_user_tables(store, "manifest")):
        connection.register(f"_manifest_{number}", table.rows)
        parts.append(f"SELECT {literal(table.cohort)} cohort, * FROM _manifest_{number}")
    manifests = " UNION ALL BY NAME ".join(parts)
    return f"FROM _slides LEFT JOIN ({manifests}) USING (cohort, slide)"


def _extractors(_: Connection, store: Store) -> pa.Table:
    rows = []
    for extractor in store.extractors().values():
        row: dict[str, Any] = {"extractor": extractor.name, "dim": extractor.dim, "imported": extractor.imported}
        row |= {"relation": extractor.table, **extractor.record["method"]}
        if not extractor.imported:
            row["encoder"] = extractor.record["extractor"]["encoder"]["name"]
            row["patch_um"] = row["mpp"] * row["patch_px"]
            row.setdefault("icc", False)
        rows.append(row)
    return pa.Table.from_pylist(rows, EXTRACTORS_RELATION)


_FIXED: dict[str, Definition] = {
    "slides": _slides,
    "disputes": lambda _, store: read_disputes(store),
    "extractors": _extractors,
    "embedded": lambda _, store: _embedded(store),
    "patches": lambda _, store: stream.patches(
        [store.contents(extractor) for extractor in store.extractors().values()]
    ),
    "failures": _over(
        """SELECT s.cohort, s.patient, s.slide, f.extractor, f.cause, f.time
        FROM _failures f JOIN _slides s USING (cohort, slide, revision)
        ANTI JOIN _embedded e USING (cohort, slide, extractor) WHERE s.excluded IS NULL""",
        "failures",
        "slides",
        "embedded",
    ),
    "clusters": _over(
        f"""WITH latest AS (
            SELECT *, bool_and(e.slide IS NOT NULL) OVER (PARTITION BY c.clustering) AS fresh
            FROM {_with_filter("_clusters")} c LEFT JOIN {_with_filter("_embedded")} e USING ({_SAME_PATCHES})
            QUALIFY c.time = max(c.time) OVER (PARTITION BY cohort, patient, extractor, k)
        )
        SELECT cohort, patient, slide, extractor, k, unnest(patch) AS patch, unnest(cluster) AS cluster
        FROM latest WHERE fresh""",
        "clusters",
        "embedded",
    ),
    "runs": _over(
        f"""SELECT run, study, time, run IN {_LATEST_RUNS} AS latest, record,
            coalesce(record ->> 'scoring', '{FIRST_SCORING}') AS scoring FROM _runs""",
        "runs",
    ),
    "predictions": _over(
        f"SELECT * EXCLUDE (run) FROM _predictions WHERE run IN {_LATEST_RUNS}", "predictions", "runs"
    ),
    "metrics": _over(f"SELECT * EXCLUDE (run) FROM _metrics WHERE run IN {_LATEST_RUNS}", "metrics", "runs"),
    "patch_scores": _over(
        f"""SELECT study, cohort, patient, slide, extractor,
            unnest(patch) AS patch, unnest(score) AS score, unnest(attention) AS attention FROM (
            FROM {_with_filter("_patch_scores")} s SEMI JOIN {_with_filter("_embedded")} USING ({_SAME_PATCHES})
            WHERE NOT EXISTS (FROM _runs r WHERE r.study = s.study AND r.time > s.time)  -- its model was replaced
            QUALIFY time = max(time) OVER (PARTITION BY study, cohort, slide)
        )""",
        "patch_scores",
        "embedded",
        "runs",
    ),
}
