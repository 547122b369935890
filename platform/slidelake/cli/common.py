"""The arguments and options that several commands share."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Annotated

import typer

import slidelake

if TYPE_CHECKING:
    from slidelake.lake import Lake

log = logging.getLogger("slidelake")  # importing it from `_util.console` would make --help wait for rich

Cohort = Annotated[str, typer.Argument(metavar="COHORT")]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="A text table's encoding, such as shift_jis.")]
Extractor = Annotated[str, typer.Option(metavar="NAME", help="An extractor of the lake.")]
Mpp = Annotated[float | None, typer.Option(help="The scale in µm per pixel, for slides that do not state it.")]
PatientRegex = Annotated[
    str | None, typer.Option(help="A pattern whose first group, or whole match, is the patient in a slide's name.")
]
Recipe = Annotated[str | None, typer.Option(help="A preset and changes to it, such as hrd-paper,overlap=0.5.")]
Worksheet = Annotated[str | None, typer.Option(help="A workbook's worksheet. By default, the first with a table.")]
Weights = Annotated[str | None, typer.Option(metavar="FILE", help="The encoder's checkpoint, in place of the hub's.")]


def open_lake(context: typer.Context) -> Lake:
    """Open the lake with the options that came before the command."""
    return slidelake.open(**context.obj)
