"""Running SQL over a lake. It can read the lake and the user's own files, and can change neither."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import duckdb
import pyarrow as pa

from slidelake.errors import InputError
from slidelake.sql import library
from slidelake.sql.nearest import define_nearest
from slidelake.sql.relations import Definition, embeddings, relations
from slidelake.sql.text import mentions, quoted
from slidelake.store.store import Store

_LISTS_RELATIONS = ("show", "information_schema", "duckdb_views", "duckdb_columns")


@contextmanager
def sql_errors(source: str = "The query") -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        raise InputError(f"{source} failed. {error}") from None


class Session:
    """Sees each relation as it was when first mentioned."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._undefined, self._searches = relations(store), False
        self._connection = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                "temp_directory": tempfile.mktemp(prefix="slidelake-sql-"),  # DuckDB makes it, if it spills
            }
        )
        self._connection.execute("SET enable_progress_bar = false")

    def add(self, name: str, rows: pa.Table) -> None:
        self._connection.register(name, rows)

    def sql(self, text: str, parameters: Mapping[str, Any] | None = None) -> duckdb.DuckDBPyRelation:
        with sql_errors():
            self._require_reading(text)
            # A parameter may itself be SQL, for DuckDB's `query` function.
            words = " ".join([text, *(v for v in (parameters or {}).values() if isinstance(v, str))])
            everything = any(mentions(text, word) for word in _LISTS_RELATIONS)
            for name in [name for name in self._undefined if everything or mentions(words, name)]:
                self._define(name, self._undefined.pop(name))
            if mentions(words, "nearest") and not self._searches:
                self._searches = True
                define_nearest(self._connection, self._store, lambda sql: Session(self._store).sql(sql))
            return self._connection.sql(text, params=parameters or None)

    def query(self, name: str, /, **arguments: Any) -> duckdb.DuckDBPyRelation:
        """Run a file from `queries/`. There, `embeddings` is the relation of the `extractor` argument."""
        query = library.find_query(name)
        parameters = query.bind(arguments)
        if parameters.get("extractor"):
            self._define("embeddings", embeddings(self._store.extractor(parameters["extractor"])))
        used = self._connection.extract_statements(query.sql)[0].named_parameters
        return self.sql(query.sql, {key: value for key, value in parameters.items() if key in used})

    @staticmethod
    def table(result: duckdb.DuckDBPyRelation) -> pa.Table:
        with sql_errors():
            return result.to_arrow_table()

    def _define(self, name: str, definition: Definition) -> None:
        source = definition(self._connection, self._store)
        if isinstance(source, str):
            self._connection.execute(f"CREATE TEMP VIEW {quoted(name)} AS {source}")
        else:
            self._connection.register(name, source)

    def _require_reading(self, text: str) -> None:
        tokens = [text[start:].split(None, 1)[0].lower() for start, _ in duckdb.tokenize(text)[:2]]
        if tokens[:1] == ["explain"]:  # EXPLAIN ANALYZE runs its statement
            start = duckdb.tokenize(text + " ;")[2 if tokens[1:] == ["analyze"] else 1][0]
            return self._require_reading(text[start:])
        # DuckDB turns PIVOT into several statements of its own, so judge it by what it is wrapped in.
        statements = self._connection.extract_statements(text)
        kinds = [statement.type.name for statement in statements]
        pivots = kinds == ["MULTI"] and tokens[0].startswith(("pivot", "select", "from", "with", "("))
        if kinds != ["SELECT"] and not (pivots and not mentions(text, "copy")):
            raise InputError("Give one SELECT statement: SQL only reads. To save a result, use --format and --out.")
        return None
