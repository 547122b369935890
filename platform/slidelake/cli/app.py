"""The `slidelake` command: its global options, and how it ends."""

import logging
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import slidelake
from slidelake.cli import filling, maintenance, modelling, querying, submit
from slidelake.errors import InputError, SlidelakeError

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for commands in (filling, querying, modelling, submit, maintenance):
    app.add_typer(commands.app)

Option = typer.Option


def _show_version(wanted: bool) -> None:
    if wanted:
        print(slidelake.__version__)
        raise typer.Exit


@app.callback()
def options(
    context: typer.Context,
    lake: Annotated[str, Option(envvar="SLIDELAKE_LAKE", metavar="URI", help="A folder or an s3:// prefix.")] = "lake",
    address: Annotated[
        str | None, Option(envvar="RAY_ADDRESS", help="A Ray cluster, in place of a private one.")
    ] = None,
    cpus: Annotated[int | None, Option(min=1, help="Use at most this many cores.")] = None,
    gpus: Annotated[int | None, Option(min=0, help="Use at most this many GPUs.")] = None,
    autoscale: Annotated[bool, Option("--autoscale", help="Ask the cluster for --gpus, and wait for them.")] = False,
    memory: Annotated[float | None, Option(min=0.001, metavar="GB", help="For bags, on each machine.")] = None,
    scratch: Annotated[Path | None, Option(help="A folder on each machine's own disk, for temporary files.")] = None,
    no_ray: Annotated[bool, Option("--no-ray", help="Work in this process, on one device.")] = False,
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Whole-slide images to a queryable store of patch embeddings and validated patient-level models.

    For research, not diagnosis. Start with `slidelake demo`.
    """
    if scratch and context.invoked_subcommand != "submit":  # a job's is on the cluster
        from slidelake.runtime.connection import use_scratch

        use_scratch(scratch)
    resources = {"cpus": cpus, "gpus": gpus, "autoscale": autoscale, "memory_gb": memory, "ray": not no_ray}
    context.obj = {"uri": lake, "address": address, "scratch": scratch and scratch.absolute(), **resources}


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from slidelake._util.console import stderr

        stderr.print(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else None)


def _interrupt(*_: Any) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # a second one must not cut the last commit short
    raise KeyboardInterrupt


def main() -> None:
    log = logging.getLogger("slidelake")
    log.handlers, log.propagate = [_Messages()], False
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, _interrupt)  # schedulers send it before they kill
    sys.exit(_run())


def _run() -> int:
    try:
        app(prog_name="slidelake")
    except SystemExit as end:
        if end.code != 130:
            raise
        print("Stopped. What was finished is stored; run the same command to go on.", file=sys.stderr)
        return 1
    except SlidelakeError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except OSError as error:
        cause = str(error).split(", /")[0]  # Lance appends a place in its own source
        print(
            f"Error: {cause}\nWhat was finished is stored. Check space, permissions and connections.", file=sys.stderr
        )
        return 1
    return 0
