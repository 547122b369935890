"""The command `submit`, which runs another command as a job on a cluster."""

import os
import shlex
import urllib.parse
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option

from slidelake.cli.common import log
from slidelake.errors import InputError

app = typer.Typer()
_YAML = (".yaml", ".yml")
_FORWARDED = {"cpus": "--cpus", "gpus": "--gpus", "memory_gb": "--memory", "scratch": "--scratch"}


@app.command(context_settings={"ignore_unknown_options": True})
def submit(
    context: Context,
    command: Annotated[list[str], Argument(metavar="STUDY.yaml | COMMAND...")],
    detach: Annotated[bool, Option("--detach", help="Print the job's id and return, without following it.")] = False,
    tracking_uri: Annotated[
        str | None, Option(envvar="MLFLOW_TRACKING_URI", help="MLflow's URI on the head. By default, the head's own.")
    ] = None,
) -> None:
    """Run a study or another command as a job on a cluster. Give the cluster's dashboard as --address."""
    from slidelake.runtime.jobs_api import Jobs
    from slidelake.tracking.server import IN_TEMPORARY_FOLDER, require_lasting

    if tracking_uri and urllib.parse.urlsplit(tracking_uri).password:
        raise InputError("The tracking URI holds a password, which Ray would show with the job. Set it on the head.")
    command, files = _with_study(command)
    environment = {"MLFLOW_TRACKING_URI": tracking_uri} if tracking_uri else {}
    if files:  # a study runs in a temporary folder that holds its files
        require_lasting(tracking_uri or "")
        environment[IN_TEMPORARY_FOLDER] = "1"  # the head may have a URI of its own
    jobs = Jobs(context.obj["address"])
    job = jobs.submit([*_global_options(context.obj), *command], files, environment)
    where = f"--address {shlex.quote(context.obj['address'])} {job}"
    hint = f"Follow it with `ray job logs --follow {where}`, or stop it with `ray job stop {where}`."
    log.info("Submitted %s. %s", job, hint)
    if detach:
        print(job)
        return
    try:
        jobs.follow(job, lambda text: print(text, end="", flush=True))
    except KeyboardInterrupt:
        log.warning("The job goes on. %s", hint)
        raise typer.Exit(1) from None


def _global_options(options: dict[str, Any]) -> list[str]:
    from slidelake._util import remote

    valued = [f"{option}={options[name]}" for name, option in _FORWARDED.items() if options[name] is not None]
    switches = ["--autoscale"] * options["autoscale"] + ["--no-ray"] * (not options["ray"])
    return [f"--lake={remote.resolve(options['uri'])}", *valued, *switches]


def _with_study(command: list[str]) -> tuple[list[str], dict[Path, Path]]:
    """Return the command as the job runs it, and the files to upload, by their names in the job's folder."""
    if command[0].lower().endswith(_YAML):
        command = ["run", *command]
    given = next((word for word in command[1:] if not word.startswith("-")), None)
    if command[0] != "run" or not given:
        return command, {}
    study = Path(os.path.normpath(Path(given).absolute()))
    files = [study, *_files_named_by(study)]
    root = Path(os.path.commonpath([file.parent for file in files]))
    renamed = [f"./{study.relative_to(root)}" if word == given else word for word in command]
    return renamed, {file.relative_to(root): file for file in files}


def _files_named_by(study: Path) -> list[Path]:
    """Find the encoder records and weights that a study names by relative paths. Full paths are on the cluster."""
    from slidelake._util.settings import read_yaml
    from slidelake.encoders.record import Encoder
    from slidelake.workflows.study.study_file import Study

    def relative_file(owner: Path, name: str | Path | None) -> list[Path]:
        if not name or Path(name).expanduser().is_absolute():
            return []
        if not (file := Path(os.path.normpath(owner.parent / name))).is_file():
            raise InputError(
                f"{owner} names {file}, which is not there. For a file on the cluster, give its full path."
            )
        return [file]

    files = []
    for request in Study.parse(read_yaml(study), source=study).extractors.values():
        files += relative_file(study, request.weights)
        for record in relative_file(study, request.encoder) if request.encoder.lower().endswith(_YAML) else ():
            weights = None if request.weights else Encoder.parse(read_yaml(record), source=record).weights
            files += [record, *relative_file(record, weights)]
    return files
