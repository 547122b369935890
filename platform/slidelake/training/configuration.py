"""Everything that decides how a fit is trained. Users write it flat; here it is sorted into groups."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from slidelake._util.settings import Settings
from slidelake.errors import InputError, unknown
from slidelake.models.merging import Merging
from slidelake.models.network import MODELS, Network
from slidelake.tasks.task import Task
from slidelake.training.bags.sampling import Bagging

BASELINE = "linear"
"""The model that every study adds for each extractor: a linear head on a patient's mean vector."""

_COX_BATCH = 32


class Optimiser(Settings):
    """The settings of AdamW and its schedule. The defaults are CAMIL regression's."""

    epochs: int = Field(25, ge=1, le=10_000)
    batch_size: int = Field(1, ge=1, le=4096)
    learning_rate: float = Field(1e-4, gt=0, le=1)
    weight_decay: float = Field(0.01, ge=0, le=1000)
    schedule: Literal["one_cycle", "halving", "cosine"] = "one_cycle"
    clip: float | None = Field(None, gt=0)


class Upsampling(Settings):
    """The settings for drawing patients with rare targets again, by Algorithm 1 of the HRD paper."""

    bins: int = Field(7, ge=2, le=100)
    alpha: float = Field(0.65, gt=0, le=10)
    beta: float = Field(0.25, gt=0, le=10)


class Pretraining(Settings):
    """PathoHR's Intra: self-supervision on the training patients, before their targets are used."""

    objective: Literal["infonce", "masked"] = "infonce"
    pretraining_epochs: int = Field(100, ge=1, le=10_000)
    pretraining_batch_size: int = Field(64, ge=2, le=4096)
    pretraining_bag_size: int = Field(2048, ge=2, le=100_000)
    probe: bool = False
    """Then fit only a linear head, rather than fine-tune."""


class _Choices(Settings):
    model_config = Settings.model_config | {"coerce_numbers_to_str": True}

    extractor: str
    model: str = "attmil"
    loss: str
    standardise: bool = True
    upsampling: bool = False
    merge: bool = False
    pretrain: bool = False


class Configuration(Settings):
    """One point of a study's grid, with every default filled in. A group that is None is not used."""

    extractor: str
    model: str
    loss: str
    standardise: bool
    options: dict[str, Any]
    bagging: Bagging
    optimiser: Optimiser | None
    """None where only a linear head is fitted."""
    upsampling: Upsampling | None
    merging: Merging | None
    pretraining: Pretraining | None

    @property
    def is_baseline(self) -> bool:
        """Whether it reads only each patient's mean vector, so that no setting of bags or training applies."""
        return self.model == BASELINE

    @property
    def needs_positions(self) -> bool:
        """Whether the model or its merging encoder reads the patches' coordinates."""
        return MODELS[self.model].needs_positions or bool(self.merging and self.merging.positions)

    @property
    def max_patches(self) -> int:
        """The most patches that one bag may hold. Merging halves a bag before the model sees it."""
        return int(MODELS[self.model].max_patches * (2 if self.merging else 1))

    def largest_bag(self, patches: int) -> int:
        """Return the size of the largest bag drawn from so many patches, in training or in pretraining."""
        size = patches if self.bagging.bag_size == "all" else self.bagging.bag_size
        return min(patches, max(size, self.pretraining.pretraining_bag_size if self.pretraining else 0))

    def flat(self) -> dict[str, Any]:
        """Return the settings that have an effect, under the names that a study gives them."""
        flat = self.model_dump(include={"extractor", "model", "loss", "standardise"}) | self.options
        if self.is_baseline:
            return flat
        flat |= self.bagging.model_dump(include=self.bagging.relevant())
        groups = {"upsampling": self.upsampling, "merge": self.merging, "pretrain": self.pretraining}
        for switch, group in groups.items():
            flat |= {switch: group is not None} | (group.model_dump() if group else {})
        return flat | (self.optimiser.model_dump() if self.optimiser else {})

    def adapt(self, task: Task) -> Task:
        """Return the task with this configuration's loss."""
        return task.model_copy(update={"loss": self.loss})

    def network(self, dim: int, task: Task) -> Network:
        """Build an untrained network for vectors of `dim` values."""
        return Network(self.model, self.options, self.merging, dim=dim, outputs=self.adapt(task).width)


def baseline_name(extractor: str) -> str:
    """Return what a study calls the baseline configuration of this extractor."""
    return f"{extractor} {BASELINE}"


def without_upsampling(settings: Mapping[str, Any], grid: Mapping[str, Mapping[str, Any]]) -> str | None:
    """Name the configuration that differs only in having no upsampling. Settings are as `flat` gives them."""
    plain = {key: value for key, value in settings.items() if key not in Upsampling.model_fields}
    plain["upsampling"] = False
    return next((name for name, other in grid.items() if other == plain), None)


def configure(given: Mapping[str, Any], task: Task, source: object) -> Configuration:
    """Check flat settings and sort them into groups. Another model's are ignored, so that a grid can span models."""
    groups: list[Any] = [_Choices, Bagging, Optimiser, Upsampling, Merging, Pretraining]
    groups += [model_class.Options for model_class in MODELS.values()]
    known = {name for kind in groups for name in kind.model_fields}
    for name in given.keys() - known:
        raise InputError(f"{source}: {unknown('setting', name, known)}")
    if (model := str(given.get("model", "attmil"))) not in MODELS:
        raise InputError(f"{source}: {unknown('model', model, MODELS)}")
    values = {"loss": task.loss, **MODELS[model].defaults, **given}

    def group(kind: Any, *, wanted: bool = True) -> Any:
        parsed = kind.parse({name: values[name] for name in kind.model_fields if name in values}, source=source)
        return parsed if wanted else None

    choices = group(_Choices)
    deep = model != BASELINE
    if choices.loss not in task.losses:
        raise InputError(f"{source}: this task's loss is {' or '.join(task.losses)}, not {choices.loss}.")
    pretraining = group(Pretraining, wanted=deep and choices.pretrain)
    uses_optimiser = deep and not (pretraining and pretraining.probe)
    if uses_optimiser and choices.loss == "cox" and values.setdefault("batch_size", _COX_BATCH) == 1:
        raise InputError(f"{source}: the Cox loss compares patients, so batch_size cannot be 1. Leave it out.")
    if uses_optimiser and choices.upsampling and task.losses[0] == "hazard":
        raise InputError(f"{source}: upsampling cannot be used with censored times. Leave it out.")
    bagging = group(Bagging) if deep else Bagging()
    return Configuration(
        extractor=choices.extractor,
        model=model,
        loss=choices.loss if uses_optimiser else task.linear_loss,
        standardise=choices.standardise or not deep,
        options=group(MODELS[model].Options).model_dump(),
        bagging=Bagging(**bagging.model_dump(include=bagging.relevant())),
        optimiser=group(Optimiser, wanted=uses_optimiser),
        upsampling=group(Upsampling, wanted=uses_optimiser and choices.upsampling),
        merging=group(Merging, wanted=deep and choices.merge),
        pretraining=pretraining,
    )
