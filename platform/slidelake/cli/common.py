"""What the commands share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

import slidelake

if TYPE_CHECKING:
    from slidelake.lake import Lake

Cohort = Annotated[str, typer.Argument(metavar="COHORT")]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="Of a table that is text, such as shift_jis.")]
Extractor = Annotated[str, typer.Option(metavar="NAME", help="An extractor of the lake.")]
Mpp = Annotated[float | None, typer.Option(help="µm per pixel, for slides that do not state it.")]
PatientRegex = Annotated[
    str | None, typer.Option(help="Finds the patient in a slide's name: its first group, or all of it.")
]
Recipe = Annotated[str | None, typer.Option(help="A preset and changes to it, such as hrd-paper,overlap=0.5.")]
StoredTable = Annotated[str | None, typer.Option(help="Of a workbook; by default the first.")]
Weights = Annotated[str | None, typer.Option(metavar="FILE", help="The encoder's checkpoint, in place of the hub's.")]


def open_lake(context: typer.Context) -> Lake:
    return slidelake.open(**context.obj)
