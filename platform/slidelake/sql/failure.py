"""DuckDB's errors, as a user should see them."""

from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

from slidelake.errors import InputError


@contextmanager
def sql_errors(source: str = "The query") -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        raise InputError(f"{source} failed. {error}") from None
