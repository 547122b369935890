"""DuckDB's errors, as a user should see them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

from slidelake.data.store.table import cause_of
from slidelake.errors import InputError

_FROM_STORE = re.compile(r"(\.lance cannot be read|External error): (?P<cause>.*?)(\. Detail: |$)", re.MULTILINE)
_INTERRUPTED = re.compile(r"^KeyboardInterrupt\b|UDF: KeyboardInterrupt", re.MULTILINE)
"""DuckDB and Arrow pass on what our own scans and functions raise only as text."""


def failure(error: Exception, source: str = "The query") -> BaseException:
    """Return the error to raise. Ctrl-C and a failure in the store are not blamed on the query."""
    if _INTERRUPTED.search(str(error)):
        return KeyboardInterrupt()
    if found := _FROM_STORE.search(str(error)):
        return OSError(f"The lake cannot be read: {cause_of(OSError(found['cause']))}")
    return InputError(f"{source} failed. {error}")


@contextmanager
def sql_errors(source: str = "The query") -> Iterator[None]:
    """Turn DuckDB's errors into ours. `source` begins the message."""
    try:
        yield
    except duckdb.Error as error:
        raise failure(error, source) from None
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # how DuckDB itself reports Ctrl-C
            raise KeyboardInterrupt from None
        raise
    except UnicodeEncodeError:  # how Python passes on a command line's bytes that are not UTF-8
        raise InputError(f"{source} is not UTF-8. Type its accented letters again, in a UTF-8 terminal.") from None
