"""The command that examines a machine or a cluster."""

from typing import Annotated

import typer
from typer import Context, Option

from slidelake.errors import SlidelakeError, counted

app = typer.Typer()


@app.command()
def doctor(
    context: Context,
    extractor: Annotated[
        str | None, Option(metavar="ENCODER", help="The encoder to time; by default uni on a GPU, or else resnet18.")
    ] = None,
) -> None:
    """Say what this machine or cluster will use, and try it."""
    from slidelake.cluster.doctor import PROBLEM, examine_machines
    from slidelake.cluster.session import Resources
    from slidelake.encoders.catalogue import find_encoder

    resources = Resources(**{name: value for name, value in context.obj.items() if name != "uri"})
    problems = 0
    for heading, finding in examine_machines(resources, find_encoder(extractor) if extractor else None):
        print(f"{heading:<12}{finding}", flush=True)
        problems += heading == PROBLEM
    if problems:
        raise SlidelakeError(f"{counted(problems, 'machine')} cannot do the work. See above for the cause.")
