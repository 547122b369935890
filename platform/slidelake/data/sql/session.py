"""Running SQL over a lake. It can read the lake and the user's own files, and can change neither."""

import functools
import re
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import duckdb
import pyarrow as pa

from slidelake.data.sql import named_queries
from slidelake.data.sql.column_use import ColumnUse, column_use
from slidelake.data.sql.failure import sql_errors
from slidelake.data.sql.label_view import LabelView
from slidelake.data.sql.nearest import define_nearest
from slidelake.data.sql.patients import usable_patients
from slidelake.data.sql.relations import Definition, of_extractor, relations
from slidelake.data.sql.syntax import mentions, quoted
from slidelake.data.store.runs import latest_run
from slidelake.data.store.store import Store
from slidelake.errors import InputError

_LISTS_RELATIONS = ("show", "information_schema", "duckdb_views", "duckdb_columns")
_SHOW_TABLES = re.compile(r"\s*show\s+(?P<all>all\s+)?tables[\s;]*", re.IGNORECASE)
_WORD = re.compile(rb"\w+|\S")
_EXPLAIN = re.compile(r"explain (analy[sz]e )?")
_QUERY = re.compile(r"pivot|select|from|with|\(")
_COPY = re.compile(r"\b(as|materialized)( \()+ copy\b|^with .*\) copy \S+ .*\bto\b")


class Session:
    """A DuckDB connection to a lake. It sees each relation as it was when a query first mentioned it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._undefined = relations(store)
        self._searches = False
        self._connection = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                "scheduler_process_partial": True,  # DuckDB sees Ctrl-C only between tasks, so these must be short
                "temp_directory": tempfile.mktemp(prefix="slidelake-sql-"),  # DuckDB makes it, if it spills
            }
        )
        # The lock stops table functions from sending logs or profiles to a file.
        self._connection.execute("SET enable_progress_bar = false; SET lock_configuration = true")

    @functools.cached_property
    def labels(self) -> LabelView:
        """The `labels` relation, which is read when it is first needed."""
        return LabelView(self._connection, self._store)

    def label_use(self, text: str, parameters: Iterable[str] = ()) -> ColumnUse:
        """Work out which columns of `labels` a query uses."""
        return column_use(self._connection, text, parameters, "labels")

    def add(self, name: str, rows: pa.Table) -> None:
        """Let later queries read `rows` under this name."""
        self._connection.register(name, rows)

    def sql(self, text: str, parameters: Mapping[str, Any] | None = None) -> duckdb.DuckDBPyRelation:
        """Prepare one SELECT statement, defining the relations that it mentions."""
        with sql_errors():
            self._require_reading(text)
            if (listing := _SHOW_TABLES.fullmatch(text)) and not listing["all"]:  # names need no definitions
                names = sorted([*relations(self._store), "labels"])
                return self._connection.sql("SELECT unnest($names) AS name", params={"names": names})
            # A parameter may itself be SQL, for DuckDB's `query` function.
            texts = [value for value in (parameters or {}).values() if isinstance(value, str)]
            words = " ".join([text, *texts])
            everything = any(mentions(text, word) for word in _LISTS_RELATIONS)
            for name in [name for name in self._undefined if everything or mentions(words, name)]:
                self._define(name, self._undefined.pop(name))
            if everything or mentions(words, "labels"):
                self.labels.show(ColumnUse(star=True) if everything else self.label_use(text, texts))
            if mentions(words, "nearest") and not self._searches:
                self._searches = True
                define_nearest(self._connection, self._store, lambda sql: Session(self._store).sql(sql))
            result = self._connection.sql(text, params=parameters or None)
            return result.filter("name[1] <> '_'") if listing else result  # hides our own views

    def query(self, name: str, /, **arguments: Any) -> duckdb.DuckDBPyRelation:
        """Run a file from `queries/`.

        There, `embeddings` and `means` are those of the `extractor` argument, and `usable_patients` are the rows of
        the `patients` argument that a study would train on.
        """
        query = named_queries.find_query(name)
        with sql_errors(query.name):
            parameters = query.bind(arguments)
            if parameters.get("extractor"):
                for kind, definition in of_extractor(self._store.extractor(parameters["extractor"])).items():
                    if mentions(query.sql, kind):
                        self._define(kind, definition)
            if mentions(query.sql, "usable_patients"):
                self.add("usable_patients", usable_patients(self, parameters["patients"], parameters["slides"]))
            if parameters.get("cohort") and name in named_queries.queries():  # or a misspelt one would seem to be sound
                self._store.slides(parameters["cohort"])
            if parameters.get("study"):
                latest_run(self._store, parameters["study"])
            statements = self._connection.extract_statements(query.sql)
            used = {key for statement in statements for key in statement.named_parameters}
        return self.sql(query.sql, {key: value for key, value in parameters.items() if key in used})

    @staticmethod
    def table(result: duckdb.DuckDBPyRelation) -> pa.Table:
        """Run a prepared query, and return all its rows."""
        with sql_errors():
            return result.to_arrow_table()

    def _define(self, name: str, definition: Definition) -> None:
        source = definition(self._connection, self._store)
        if isinstance(source, str):
            self._connection.execute(f"CREATE TEMP VIEW {quoted(name)} AS {source}")
        else:
            self._connection.register(name, source)

    def _require_reading(self, text: str) -> None:
        tokens = _tokens(text)
        words = " ".join(tokens.values())
        if explained := _EXPLAIN.match(words):  # EXPLAIN ANALYZE runs its statement
            start = list(tokens)[explained[0].count(" ")]
            return self._require_reading(text.encode()[start:].decode())
        kinds = [statement.type.name for statement in self._connection.extract_statements(text)]
        # DuckDB turns a PIVOT into several statements of its own, and calls `WITH x AS (COPY …) SELECT` a SELECT.
        reads = kinds == ["SELECT"] or (kinds == ["MULTI"] and _QUERY.match(words))
        if not reads or _COPY.search(words):
            raise InputError("Give one SELECT statement: SQL only reads. To save a result, use `slidelake sql --out`.")
        return None


def _tokens(text: str) -> dict[int, str]:
    """Return keywords and signs by their offset in bytes, with `?` for names and constants, and no comments."""
    encoded = text.encode()
    tokens = {}
    for start, kind in duckdb.tokenize(text):
        if kind.name != "comment":
            word = _WORD.match(encoded, start) if kind.name in ("keyword", "operator") else None
            tokens[start] = word[0].decode("ascii", "replace").lower() if word else "?"
    return tokens
