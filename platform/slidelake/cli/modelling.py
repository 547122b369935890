"""Commands that train models and apply them."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Option

import slidelake
from slidelake.cli.common import Mpp, PatientRegex, Weights, log, open_lake
from slidelake.cli.output import write

app = typer.Typer()
Configuration = Annotated[str | None, Option(help="Which model. By default, the best on inner validation.")]
Population = Annotated[str | None, Option(help="Which population's model, if the study has several.")]


@app.command()
def demo(context: Context, folder: Annotated[Path, Argument(metavar="[DIR]")] = Path("slidelake-demo")) -> None:
    """Run the whole job on a small synthetic cohort."""
    from slidelake.demo.tour import next_steps, run_demo

    for result in run_demo(slidelake.open(**context.obj | {"uri": folder / "lake"}), folder):
        write(result)
        print(flush=True)
    log.info("%s", next_steps(folder))


@app.command()
def run(
    context: Context,
    study: Annotated[Path, Argument(metavar="STUDY.yaml")],
    dry_run: Annotated[bool, Option("--dry-run", help="Check it, and say what it would embed and fit.")] = False,
    skip_failed: Annotated[bool, Option("--skip-failed", help="Go on without the slides that fail.")] = False,
    data_parallel: Annotated[bool, Option("--data-parallel", help="Share each batch among the workers.")] = False,
) -> None:
    """Embed what a study lacks, train, evaluate and report."""
    if dry_run:
        forecast = open_lake(context).dry_run(study)
        for extractor, count in forecast.slides_to_embed.items():
            print(f"Would embed {count:,} slides with {extractor}.")
        print(f"Would train {forecast.fits - forecast.finished_fits:,} of {forecast.fits:,} fits, for:")
        print(*(f"  {name}" for name in forecast.configurations), sep="\n")
        return
    results = open_lake(context).run(study, skip_failed=skip_failed, data_parallel=data_parallel)
    write(results.summary)
    log.info("Report: %s", results.report)


@app.command()
def export_model(
    context: Context,
    study: str,
    folder: Annotated[Path, Argument(metavar="DIR")],
    configuration: Configuration = None,
    population: Population = None,
) -> None:
    """Write a study's model as a folder that needs no lake."""
    name = open_lake(context).export_model(study, folder, configuration=configuration, population=population)
    log.info("Wrote %s to %s.", name, folder)


@app.command()
def predict(
    context: Context,
    model: Annotated[str, Argument(help="A study's name, a model's folder, or an MLflow model URI.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where to write predictions.csv and a folder for each patient.")],
    paths: Annotated[list[str] | None, Argument(metavar="[PATH]...")] = None,
    cohort: Annotated[str | None, Option(help="Score this cohort of the lake, in place of files.")] = None,
    configuration: Configuration = None,
    population: Population = None,
    patient_regex: PatientRegex = None,
    mpp: Mpp = None,
    weights: Weights = None,
    extractor: Annotated[str | None, Option(help="The lake's name for the model's extractor, if it differs.")] = None,
    slides: Annotated[str | None, Option(metavar="SQL", help="A condition in place of the study's `slides`.")] = None,
    heatmaps: Annotated[bool, Option(help="Write each patient's page, pictures and GeoJSON.")] = True,
    keep_scores: Annotated[bool, Option("--keep-scores", help="Keep patches' scores in the lake.")] = False,
) -> None:
    """Score slides, and show what the model looked at."""
    scores = open_lake(context).predict(
        model,
        *(paths or []),
        out=out,
        cohort=cohort,
        configuration=configuration,
        population=population,
        patient_regex=patient_regex,
        mpp=mpp,
        weights=weights,
        extractor=extractor,
        slides=slides,
        heatmaps=heatmaps,
        keep_scores=keep_scores,
    )
    write(scores)


@app.command()
def ui(context: Context, port: Annotated[int, Option(min=1, max=65535)] = 5000) -> None:
    """Serve the MLflow UI, which only this machine can reach."""
    from slidelake._util import remote
    from slidelake.tracking.mlflow_internals import follow_lake, view_link
    from slidelake.tracking.server import Server

    server = Server.of(remote.resolve(context.obj["uri"]))
    if server.uri.startswith("http"):
        print(server.shown)
        return
    for study, experiment in follow_lake(server).items():
        print(f"{study}: http://127.0.0.1:{port}/{view_link(experiment)}", flush=True)
    server.serve_ui(port)
