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
    except UnicodeEncodeError:  # how Python passes on a command line's bytes that are not UTF-8
        raise InputError(f"{source} is not UTF-8. Type its accented letters again, in a UTF-8 terminal.") from None
