"""Commands that query a lake."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Option

from slidelake.cli.common import Cohort, Extractor, open_lake
from slidelake.cli.output import FormatOption, OutOption, write
from slidelake.errors import InputError

app = typer.Typer()
Pairs = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...")]
At = Annotated[str | None, Option(metavar="STUDY", help="Read the lake as this study's latest run saw it.")]


def _parameters(pairs: list[str] | None) -> dict[str, str]:
    if wrong := [pair for pair in pairs or () if "=" not in pair]:
        raise InputError(f"{wrong[0]!r} is not KEY=VALUE. Put quotes around SQL, and around values with spaces.")
    return {key: value for key, _, value in (pair.partition("=") for pair in pairs or ())}


@app.command()
def sql(
    context: Context, query: str, pairs: Pairs = None, format: FormatOption = None, out: OutOption = None, at: At = None
) -> None:
    """Run a SELECT statement. SHOW TABLES lists the relations."""
    lake = open_lake(context)
    write((lake.at(at) if at else lake).sql(query, **_parameters(pairs)), format, out)


@app.command()
def query(
    context: Context,
    name: Annotated[str | None, Argument()] = None,
    pairs: Pairs = None,
    format: FormatOption = None,
    out: OutOption = None,
    at: At = None,
) -> None:
    """Run a named query or a .sql file. Without a name, list the named queries."""
    if name is None:
        from slidelake.data.sql.named_queries import queries

        for named in queries().values():
            parameters = (f"{key}=…" if default is None else f"[{key}=…]" for key, default in named.parameters.items())
            print(" ".join([named.name, *parameters]), named.summary, sep="\n    ")
        return
    lake = open_lake(context)
    write((lake.at(at) if at else lake).query(name, **_parameters(pairs)), format, out)


@app.command()
def similar(
    context: Context,
    cohort: Cohort,
    slide: str,
    patch: int,
    extractor: Extractor,
    k: Annotated[int, Option("-k", help="How many patches to find.")] = 20,
    among: Annotated[str, Option(metavar="SQL", help="A condition on the slides relation.")] = "",
    sheet: Annotated[Path | None, Option(metavar="PNG", help="Save a picture of the hits.")] = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Find the patches most like one, across cohorts."""
    hits = open_lake(context).similar(cohort, slide, patch, extractor=extractor, k=k, among=among, sheet=sheet)
    write(hits, format, out)
