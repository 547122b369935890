"""Arrow tables shown as HTML in a notebook."""

import html
import sys

import numpy as np
import pyarrow as pa

_SHOWN_ROWS = 50
_SHOWN_CHARACTERS = 300


def table_html(table: pa.Table) -> str:
    """Render a table's first rows, and say how many it has."""
    import pandas as pd

    columns = [_shortened(column) for column in table.slice(0, _SHOWN_ROWS).columns]
    frame = pa.table(columns, table.column_names).to_pandas(types_mapper=pd.ArrowDtype)  # keeps integers with NULLs
    with np.printoptions(threshold=6, edgeitems=2):  # a cell may hold a whole vector
        markup = frame.to_html(index=False, border=0, float_format="{:.7g}".format)  # or 3e-7 would show as 0.0
    if len(table) > _SHOWN_ROWS:
        markup += f"<p>These are the first {_SHOWN_ROWS} of {len(table):,} rows.</p>"
    return markup


def _shortened(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cut long texts, such as a run's whole record."""
    import pyarrow.compute as pc

    if not pa.types.is_string(column.type):
        return column
    return pc.replace_substring_regex(column, f"(?s)^(.{{{_SHOWN_CHARACTERS}}}).+", "\\1…")


def show_tables_as_html() -> None:
    """Tell a running IPython how to show Arrow tables, unless its user has done so.

    Arrow's table has no HTML form of its own, and Python code cannot make an instance of a subclass that has one.
    """
    if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        formatter = shell.display_formatter.formatters["text/html"]
        if pa.Table not in formatter:
            formatter.for_type(pa.Table, table_html)


class TitledTables(dict[str, pa.Table]):
    """A dictionary of tables, which a notebook shows under their titles. Empty ones are not shown."""

    def _repr_html_(self) -> str:
        return "".join(f"<h4>{html.escape(title)}</h4>{table_html(table)}" for title, table in self.items() if table)
