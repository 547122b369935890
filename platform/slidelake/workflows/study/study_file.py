"""A study, as its YAML file gives it."""

import itertools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import Field, PositiveInt, field_validator, model_validator

from slidelake._util.settings import Settings, read_yaml
from slidelake.data.sql.bag_rows import NOT_NORMAL
from slidelake.data.store.run_record import StudyRecord
from slidelake.errors import InputError, unknown
from slidelake.tasks.kinds import NamedTask
from slidelake.tasks.task import Task
from slidelake.training.configuration import BASELINE, Configuration, configure
from slidelake.workflows.embed.request import Request

_MAX_CONFIGURATIONS = 5000
_RESERVED_SPLITS = ("training", "validation", "test")


class Study(Settings):
    """A study's patients, task, grid of configurations and splits."""

    model_config = Settings.model_config | {"coerce_numbers_to_str": True}

    name: str = Field(min_length=1, max_length=200)
    patients: str | dict[str, str]
    external: dict[str, str] = Field(default_factory=dict)
    task: NamedTask
    slides: str = NOT_NORMAL
    patches: str | None = None
    extractors: dict[str, Request] = Field(default_factory=dict)
    grid: dict[str, list[Any]]
    exclude: list[dict[str, Any]] = Field(default_factory=list)
    folds: int = Field(5, ge=0, le=100)
    split: Annotated[str, Field(min_length=1)] | tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    """In place of folds: a column of `patients` that gives the split, or train : validation : test."""
    group_by: str | None = None
    validation_share: float = Field(0.25, ge=0.05, le=0.5)
    seeds: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(default=[0], min_length=1, max_length=100)
    final: Literal["ensemble", "refit"] = "ensemble"
    ids_are_local: bool = False  # whether patients of the same name in two cohorts are different people
    resamples: int = Field(1000, ge=100, le=10_000)

    @field_validator("grid", mode="before")
    @classmethod
    def _lists(cls, grid: Any) -> Any:
        if not isinstance(grid, dict):
            return grid
        if "extractor" not in grid or [] in grid.values():
            raise ValueError("it needs an extractor, and a value for each of its keys")
        return {key: values if isinstance(values, list) else [values] for key, values in grid.items()}

    @field_validator("seeds", mode="before")
    @classmethod
    def _seeds(cls, seeds: Any) -> Any:
        return [seeds] if isinstance(seeds, int) else seeds

    @field_validator("task", mode="before")
    @classmethod
    def _kind_alone(cls, task: Any) -> Any:
        return {"kind": task} if isinstance(task, str) else task

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.folds == 1 or (self.folds == 0 and (self.final != "refit" or not self.external)):
            raise ValueError("folds is 2 or more; or 0, with `final: refit` and an external set")
        if self.split and "folds" in self.model_fields_set:
            raise ValueError("give folds or split, not both")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds names a seed twice")
        if self.external.keys() & set(_RESERVED_SPLITS) or not self.patients:
            raise ValueError("patients needs a query, and an external set cannot be named training, validation or test")
        if (size := math.prod(map(len, self.grid.values()))) > _MAX_CONFIGURATIONS:
            raise ValueError(
                f"the grid has {size:,} configurations, and the limit is {_MAX_CONFIGURATIONS:,}. Split it"
            )
        return self

    @property
    def populations(self) -> dict[str, str]:
        """The query of each population, by name. A single one takes the study's name."""
        return {self.name: self.patients} if isinstance(self.patients, str) else self.patients

    @property
    def extractor_names(self) -> list[str]:
        """The extractors that the grid names, each once."""
        return list(dict.fromkeys(map(str, self.grid["extractor"])))

    def record(self) -> StudyRecord:
        """Return the study as a run's record holds it."""
        return cast(StudyRecord, self.model_dump(mode="json"))

    def configurations(self, task: Task) -> dict[str, Configuration]:
        """Expand the grid, add each extractor's baseline, and name them. `task` has its classes from the data."""
        source = f"The grid of {self.name}"
        for key in {key for rule in self.exclude for key in rule} - self.grid.keys():
            raise InputError(f"exclude in {self.name}: {unknown('grid key', key, self.grid)}")
        cells = (dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values()))
        if not (kept := [cell for cell in cells if not any(_matches(rule, cell) for rule in self.exclude)]):
            raise InputError(f"exclude in {self.name} leaves no configuration. Narrow it.")
        baselines = [{"extractor": cell["extractor"], "model": BASELINE} for cell in kept]
        varied = [key for key, values in self.grid.items() if len(values) > 1 and key not in ("extractor", "model")]
        named = {}
        for configuration in (configure(cell, task, source) for cell in [*kept, *baselines]):
            flat = {} if configuration.is_baseline else configuration.flat()
            settings = [f"{key}={_as_text(flat[key])}" for key in varied if key in flat]
            named[" ".join([configuration.extractor, configuration.model, *settings])] = configuration
        if idle := self.grid.keys() - {key for configuration in named.values() for key in configuration.flat()}:
            raise InputError(
                f"{source}: {min(idle)} has no effect on any configuration. Take it out, or turn on what it is for."
            )
        return named


def _as_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _matches(rule: Mapping[str, Any], cell: Mapping[str, Any]) -> bool:
    return all(cell[key] in (values if isinstance(values, list) else [values]) for key, values in rule.items())


def load_study(given: str | os.PathLike[str] | Mapping[str, Any]) -> Study:
    """Read a study from a mapping or a YAML file. Paths in a file are relative to its folder."""
    if isinstance(given, Mapping):
        return Study.parse(dict(given), source="The study")
    path = Path(given)
    study = Study.parse(read_yaml(path), source=path)
    extractors = {}
    for name, request in study.extractors.items():
        is_file = request.encoder.lower().endswith((".yaml", ".yml"))
        encoder = str(path.parent / request.encoder) if is_file else request.encoder
        weights = request.weights and path.parent / request.weights.expanduser()
        extractors[name] = request.model_copy(update={"encoder": encoder, "weights": weights})
    return study.model_copy(update={"extractors": extractors})
