"""Commands that look after a lake, and examine the machines."""

import sys
from typing import Annotated

import typer
from typer import Argument, Context, Option

from slidelake.cli.common import Cohort, log, open_lake
from slidelake.cli.output import write
from slidelake.errors import InputError, SlidelakeError, counted

app = typer.Typer()

Patients = Annotated[list[str] | None, Option(help="Only this patient. The option may be repeated.")]
Slides = Annotated[list[str] | None, Option(help="Only this slide. The option may be repeated.")]


@app.command()
def status(context: Context) -> None:
    """Show the cohorts, vectors, failures and studies."""
    for title, table in open_lake(context).status().items():
        if table.num_rows:
            print(title)
            write(table)
            print()


@app.command()
def check(context: Context) -> None:
    """Read everything that is stored, and report damage."""
    if problems := open_lake(context).check():
        raise SlidelakeError("\n  ".join(["The lake is not sound:", *problems]))
    print("The lake is sound.")


@app.command()
def recover(context: Context) -> None:
    """Put back the slides of orphaned vectors. `check` reports those."""
    open_lake(context).recover()


@app.command()
def compact(
    context: Context,
    index: Annotated[bool, Option("--index", help="Also build the index for similarity search.")] = False,
    now: Annotated[
        bool, Option("--now", help="Free the last hour's versions too. Nothing else may be running.")
    ] = False,
) -> None:
    """Merge small files, and free the space of old versions."""
    freed_mb = open_lake(context).compact(index=index, now=now) / 1e6
    later = "" if now else " To free the files that this replaced, compact again in an hour."
    log.info("The lake is %s MB %s.%s", f"{abs(freed_mb):,.0f}", "smaller" if freed_mb >= 0 else "larger", later)


@app.command()
def remove(
    context: Context,
    cohort: Annotated[str | None, Argument()] = None,
    patient: Patients = None,
    slide: Slides = None,
    extractor: Annotated[str | None, Option(help="Remove only this extractor's vectors.")] = None,
    labels: Annotated[str | None, Option(metavar="TABLE", help="Remove only this label table.")] = None,
    study: Annotated[str | None, Option(help="Remove this study's runs and fits.")] = None,
    purge: Annotated[bool, Option("--purge", help="Erase it from the lake's history too.")] = False,
    keep: Annotated[
        list[str] | None,
        Option(metavar="PATIENT", help="With --purge, keep this other person, who once had the patient's slide."),
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Do not ask for confirmation.")] = False,
) -> None:
    """Remove a cohort, patient, slide, extractor or study."""
    removal = open_lake(context).removal(
        cohort,
        patients=patient or ...,
        slides=slide or ...,
        extractor=extractor,
        labels=labels,
        study=study,
        purge=purge,
        keep=keep or (),
    )
    log.info("This will:\n  %s", "\n  ".join(removal.effects))
    if not yes and not sys.stdin.isatty():
        raise InputError("Nothing was removed. To go on, add --yes.")
    if yes or typer.confirm("Go on?", abort=True, err=True):
        removal.carry_out()
        log.info("Removed.")


@app.command()
def readmit(context: Context, cohort: Cohort, patient: Patients = None, slide: Slides = None) -> None:
    """Let what was purged from a cohort be added again."""
    open_lake(context).readmit(cohort, patients=patient or ..., slides=slide or ...)
    log.info("They are readmitted. To bring their data back, add the slides and tables again.")


@app.command()
def doctor(
    context: Context,
    extractor: Annotated[
        str | None, Option(metavar="ENCODER", help="The encoder to time. By default, uni on a GPU, or else resnet18.")
    ] = None,
) -> None:
    """Say what this machine or cluster will use, and try it."""
    from slidelake.encoders.catalogue import find_encoder
    from slidelake.runtime.connection import Resources
    from slidelake.workflows.doctor.examine import PROBLEM, examine_machines

    resources = Resources(**{name: value for name, value in context.obj.items() if name != "uri"})
    problems = 0
    for heading, finding in examine_machines(resources, find_encoder(extractor) if extractor else None):
        print(f"{heading:<12}{finding}", flush=True)
        problems += heading == PROBLEM
    if problems:
        raise SlidelakeError(f"{counted(problems, 'machine')} cannot do the work. See above for the cause.")
