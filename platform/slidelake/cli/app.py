"""The `slidelake` command, with its global options, messages and exit status."""

import logging
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Context, Option

import slidelake
from slidelake.cli import ingestion, maintenance, modelling, querying, submit
from slidelake.cli.common import log
from slidelake.errors import InputError, SlidelakeError

_CTRL_C_STATUS = 130

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for commands in (ingestion, querying, modelling, submit, maintenance):
    app.add_typer(commands.app)


def _show_version(requested: bool) -> None:
    if requested:
        print(slidelake.__version__)
        raise typer.Exit


@app.callback()
def _global_options(
    context: Context,
    lake: Annotated[str, Option(envvar="SLIDELAKE_LAKE", metavar="URI", help="A folder or an s3:// prefix.")] = "lake",
    address: Annotated[
        str | None, Option(envvar="RAY_ADDRESS", help="Use this Ray cluster, rather than start a private one.")
    ] = None,
    cpus: Annotated[int | None, Option(min=1, help="Use at most this many cores.")] = None,
    gpus: Annotated[int | None, Option(min=0, help="Use at most this many GPUs.")] = None,
    autoscale: Annotated[bool, Option("--autoscale", help="Ask the cluster for --gpus, and wait for them.")] = False,
    memory: Annotated[float | None, Option(min=0.001, metavar="GB", help="Each machine's memory for bags.")] = None,
    scratch: Annotated[Path | None, Option(help="A folder on each machine's own disk, for temporary files.")] = None,
    no_ray: Annotated[bool, Option("--no-ray", help="Work in this process, on one device.")] = False,
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Turn whole-slide images into a store of patch embeddings, and into validated patient-level models.

    It is for research, not diagnosis. Start with `slidelake demo`.
    """
    if scratch and context.invoked_subcommand != "submit":  # a job's scratch folder is on the cluster
        from slidelake.runtime.connection import use_scratch

        use_scratch(scratch)
    resources = {"cpus": cpus, "gpus": gpus, "autoscale": autoscale, "memory_gb": memory, "ray": not no_ray}
    context.obj = {"uri": lake, "address": address, "scratch": scratch and scratch.absolute(), **resources}


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from slidelake._util.console import stderr

        stderr.print(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else None)


def _interrupt(*_: Any) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # a second signal must not cut the last commit short
    raise KeyboardInterrupt


def main() -> None:
    """Run the command in `sys.argv`, and exit with 0, with 1 if the work failed, or with 2 if the input is wrong."""
    log.handlers = [_ConsoleHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, _interrupt)  # schedulers send it before they kill
    sys.exit(_run())


def _run() -> int:
    try:
        app(prog_name="slidelake")
    except SystemExit as end:
        if end.code != _CTRL_C_STATUS:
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
