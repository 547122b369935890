"""Commands that bring slides, labels and vectors into a lake, and export vectors from it."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Option

from slidelake.cli.common import Cohort, Encoding, Extractor, Mpp, PatientRegex, Recipe, Weights, Worksheet, open_lake
from slidelake.cli.output import write
from slidelake.errors import InputError

app = typer.Typer()
Paths = Annotated[list[str], Argument(metavar="PATH...")]
Replace = Annotated[
    bool, Option("--replace", help="Let these files and their patients take the place of slides of the same names.")
]
Precision = StrEnum("Precision", ["default", "fp8"])
FileFormat = StrEnum("FileFormat", ["trident", "stamp", "stamp1", "clam", "parquet"])


@app.command()
def add_slides(
    context: Context,
    cohort: Cohort,
    paths: Paths,
    patient_regex: PatientRegex = None,
    mpp: Mpp = None,
    sheet: Worksheet = None,
    encoding: Encoding = None,
    replace: Replace = False,
    read_whole: Annotated[
        bool, Option("--read-whole", help="Hash each file now, so that a new modification time keeps its vectors.")
    ] = False,
) -> None:
    """Register slide files, folders or a manifest table."""
    open_lake(context).add_slides(
        cohort,
        *paths,
        patient_regex=patient_regex,
        mpp=mpp,
        sheet=sheet,
        encoding=encoding,
        replace=replace,
        read_whole=read_whole,
    )


@app.command()
def add_labels(
    context: Context,
    cohort: Cohort,
    file: str,
    id: Annotated[str | None, Option(metavar="COLUMN", help="The column that names the patient.")] = None,
    sheet: Worksheet = None,
    name: Annotated[str | None, Option("--as", help="The table's name. By default, the file's name.")] = None,
    encoding: Encoding = None,
    replace: Annotated[bool, Option("--replace", help="Replace a table of this name from another folder.")] = False,
    overrule: Annotated[bool, Option("--overrule", help="Let its values stand where other tables disagree.")] = False,
) -> None:
    """Attach a clinical table: CSV, TSV, xlsx or Parquet."""
    open_lake(context).add_labels(
        cohort, file, id=id, sheet=sheet, name=name, encoding=encoding, replace=replace, overrule=overrule
    )


@app.command()
def encoders() -> None:
    """List the encoders that are known by name."""
    import pyarrow as pa

    from slidelake.encoders.catalogue import ENCODERS

    rows = [
        {
            "encoder": encoder.name,
            "million parameters": encoder.million_parameters,
            "dim": encoder.dim,
            "patch_px": encoder.patch_px,
            "mpp": encoder.mpp,
            "licence": encoder.licence,
            "weights": encoder.download or f"{encoder.hub}{' (gated)' * encoder.gated}",
        }
        for encoder in ENCODERS.values()
    ]
    write(pa.Table.from_pylist(rows))


@app.command()
def fetch(names: Annotated[list[str], Argument(metavar="ENCODER...")]) -> None:
    """Download encoders' weights, and check that they load."""
    from slidelake.encoders.catalogue import find_encoder
    from slidelake.encoders.weights import load_weights

    for encoder in [find_encoder(name) for name in names]:
        print(encoder.name, load_weights(encoder).digest)


@app.command()
def preview(
    context: Context,
    cohort: Cohort,
    folder: Annotated[Path, Argument(metavar="DIR")],
    extractor: Annotated[
        str, Option(metavar="NAME", help="The encoder or extractor whose recipe to show.")
    ] = "resnet18",
    recipe: Recipe = None,
) -> None:
    """Draw each slide's tissue and patches before embedding. An index page lists the worst slides first."""
    open_lake(context).preview(cohort, folder, extractor=extractor, recipe=recipe)


@app.command()
def embed(
    context: Context,
    cohort: Cohort,
    extractor: Annotated[list[str], Option(metavar="NAME...", help="Encoders, timm:NAME, YAML records or extractors.")],
    more: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    weights: Weights = None,
    recipe: Recipe = None,
    name: Annotated[str | None, Option("--as", metavar="NAME", help="The extractor's name in the lake.")] = None,
    precision: Annotated[Precision | None, Option(help="With fp8, a GPU multiplies in 8 bits.")] = None,
    shard: Annotated[str, Option(metavar="I/N", help="Embed only part I of N, counted from 0.")] = "0/1",
    max_unreadable: Annotated[float, Option(min=0, max=1, help="A slide fails if it loses over this share.")] = 0.05,
    timeout: Annotated[float, Option(min=1, help="A slide fails after this many seconds without progress.")] = 600,
) -> None:
    """Embed the slides of a cohort that have no vectors yet."""
    index, _, count = shard.partition("/")
    if not (index.isdecimal() and count.isdecimal()):
        raise InputError(f"--shard {shard} is not a part and a number of parts. Give I/N, such as 0/8.")
    open_lake(context).embed(
        cohort,
        [*extractor, *(more or [])],
        weights=weights,
        recipe=recipe,
        name=name,
        precision=precision and precision.value,
        shard=(int(index), int(count)),
        max_unreadable=max_unreadable,
        timeout=timeout,
    )


@app.command()
def exclude(
    context: Context,
    cohort: Cohort,
    slides: Annotated[list[str], Argument(metavar="SLIDE...")],
    reason: Annotated[str, Option(help="A note for the column slides.excluded.")] = "excluded",
    undo: Annotated[bool, Option("--undo", help="Let the slides back in.")] = False,
) -> None:
    """Keep slides out of embedding and of bags."""
    open_lake(context).exclude(cohort, *slides, reason=reason, undo=undo)


@app.command("import")
def import_features(
    context: Context,
    cohort: Cohort,
    paths: Paths,
    extractor: Annotated[str, Option(metavar="NAME", help="A name for these vectors.")],
    patient_regex: PatientRegex = None,
    manifest: Annotated[
        str | None, Option(metavar="FILE", help="A table of files and patients, such as STAMP's slide table.")
    ] = None,
    sheet: Worksheet = None,
    encoding: Encoding = None,
    mpp: Mpp = None,
    patch_um: Annotated[
        float | None, Option(help="A patch's side in µm, for STAMP 1's files, which do not state it.")
    ] = None,
    replace: Replace = False,
) -> None:
    """Import TRIDENT, STAMP, CLAM or Parquet feature files."""
    open_lake(context).import_features(
        cohort,
        *paths,
        extractor=extractor,
        patient_regex=patient_regex,
        manifest=manifest,
        sheet=sheet,
        encoding=encoding,
        mpp=mpp,
        patch_um=patch_um,
        replace=replace,
    )


@app.command()
def export(
    context: Context,
    cohort: Cohort,
    folder: Annotated[Path, Argument(metavar="DIR")],
    extractor: Extractor,
    format: Annotated[FileFormat, Option()],
) -> None:
    """Write a cohort's vectors as another tool's feature files."""
    open_lake(context).export_features(cohort, folder, extractor=extractor, format=format.value)  # type: ignore[arg-type]
