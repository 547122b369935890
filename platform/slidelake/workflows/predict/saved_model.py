"""A model that travels: the ensemble of a configuration's fits, as JSON and safetensors."""

import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from torch import Tensor

from slidelake._util.console import log
from slidelake._util.outputs import replacing
from slidelake._util.settings import Settings, digest
from slidelake._util.version import __version__
from slidelake.data.store import runs
from slidelake.data.store.schemas import FIRST_FILTER
from slidelake.data.store.store import Store, StoredExtractor
from slidelake.errors import InputError, counted, unknown
from slidelake.models.network import Network
from slidelake.tasks.kinds import AnyTask
from slidelake.tasks.task import Bounds, Calibration, Task
from slidelake.tracking.mlflow_internals import mlmodel_text
from slidelake.training import novelty
from slidelake.training.configuration import Configuration, baseline_name, configure
from slidelake.workflows.predict.conditions import Names, without_names
from slidelake.workflows.predict.training_set import TrainingSet, names_of

FORMAT_VERSION = 2
_CARD = "model.json"
_WEIGHTS = "weights.safetensors"
_CHECKSUM = "weights_sha256"


class Card(Settings):
    """What is written to `model.json`. It leaves the lake, so it holds no name, nor a digest of one."""

    format_version: int = FORMAT_VERSION
    code_version: str
    study: str
    population: str
    configuration: str
    settings: dict[str, Any]
    task: AnyTask
    extractor: StoredExtractor
    slides: str
    patches: str | None
    calibrations: list[Calibration]  # one for each fit of the ensemble
    bounds: Bounds
    salt: str
    trained_on: list[str]  # salted digests of the training slides' fingerprints and, in format 1, of names
    filter_versions: tuple[int, ...] = (FIRST_FILTER,)  # of the tissue filter that cut the training slides


@dataclass(frozen=True)
class Confidential:
    """What a study's model knows only while it is in its lake."""

    names: set[str]  # of the training patients and their imported slides
    slides: str  # the study's conditions, as they were written
    patches: str | None
    withheld: int  # how many names those conditions hold


@dataclass(frozen=True)
class Model:
    """A trained ensemble, with all that is needed to apply it to new slides."""

    card: Card
    tensors: dict[str, Tensor]  # `member.N.NAME` of the networks, and `reference.N.NAME` of the novelty measures
    confidential: Confidential | None = None

    @property
    def conditions(self) -> tuple[str, str | None]:
        """The SQL conditions that choose slides, and patches."""
        source = self.confidential or self.card
        return source.slides, source.patches

    @functools.cached_property
    def configuration(self) -> Configuration:
        """The settings that the fits were trained with."""
        return configure(self.card.settings, self.card.task, "The model")

    @property
    def task(self) -> Task:
        """The task, with the configuration's loss."""
        return self.configuration.adapt(self.card.task)

    def networks(self) -> list[Network]:
        """Build the ensemble's networks, ready to predict."""
        networks = []
        for state in self.states("member"):
            network = self.configuration.network(self.card.extractor.dim, self.card.task)
            network.load_state_dict(state)
            networks.append(network.eval())
        return networks

    def states(self, kind: str) -> list[dict[str, Tensor]]:
        """Return each fit's tensors of one kind, `member` or `reference`."""
        states: dict[int, dict[str, Tensor]] = {}
        for key, tensor in self.tensors.items():
            prefix, number, name = key.split(".", 2)
            if prefix == kind:
                states.setdefault(int(number), {})[name] = tensor
        return [states[number] for number in sorted(states)]

    def was_trained_on(self, slide: Mapping[str, Any], fingerprints: Iterable[str]) -> bool:
        """Tell whether it knows a row of `slides`: by its content or, in its lake or in format 1, by name."""
        names = names_of([slide])
        if self.confidential and not names.isdisjoint(self.confidential.names):
            return True
        return not _salted(self.card.salt, [*fingerprints, *names]).isdisjoint(self._trained_on)

    @functools.cached_property
    def _trained_on(self) -> set[str]:
        return set(self.card.trained_on)

    def save(self, folder: Path) -> None:
        """Write the model into a folder, which is then also an MLflow model."""
        weights = safetensors.torch.save(self.tensors)
        card = self.card.model_dump(mode="json") | {_CHECKSUM: hashlib.sha256(weights).hexdigest()}
        files = {
            _CARD: json.dumps(card, indent=1).encode(),
            _WEIGHTS: weights,
            "MLmodel": mlmodel_text().encode(),
            "requirements.txt": f"slidelake>={__version__}\n".encode(),
        }
        if folder.is_file() or (not (folder / _CARD).exists() and any((folder / name).exists() for name in files)):
            raise InputError(f"{folder} holds files that the model's would replace. Give it a folder of its own.")
        for name, content in files.items():
            with replacing(folder / name) as draft:
                draft.write_bytes(content)
        if self.confidential and self.confidential.withheld:
            log.warning(
                "The study's `slides` and `patches` conditions hold %s, which the exported model does not. "
                "Unlike the study, it treats those patients and slides as any others.",
                counted(self.confidential.withheld, "name"),
            )

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read a model's folder, of this or an earlier format, and check that it is whole."""
        try:
            values = json.loads((folder / _CARD).read_bytes())
            if (version := values["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{folder} has format {version}, which is too new. Upgrade slidelake.")
            weights = (folder / _WEIGHTS).read_bytes()
            if hashlib.sha256(weights).hexdigest() != values.pop(_CHECKSUM):
                raise ValueError(f"{_WEIGHTS} is damaged, or another model's")
            if version == 1:
                upgraded = _from_format_1(values["task"], values["calibrations"], values.pop("margin"))
                values["calibrations"], values["bounds"] = upgraded
            model = cls(Card.parse(values, source=folder / _CARD), safetensors.torch.load(weights))
            if len(model.networks()) != len(model.card.calibrations):
                raise ValueError(f"{_CARD} describes another number of fits")
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"{folder} is not a whole slidelake model ({cause}). Export it again.") from None
        if version == 1:
            log.warning(
                "%s has format 1, from which patients' names can be worked out, and whose probabilities and intervals "
                "are not calibrated. Run its study again, and export the new model.",
                folder,
            )
        return model

    @classmethod
    def from_run(
        cls, store: Store, run: runs.Run, *, population: str | None = None, configuration: str | None = None
    ) -> Self:
        """Assemble a run's model from its stored fits. The default configuration is the best on inner validation."""
        populations = run.record["populations"]
        if population is None and len(populations) > 1:
            raise InputError(f"{run.study} has a model for each of {', '.join(populations)}. Choose with --population.")
        if (population := population or next(iter(populations))) not in populations:
            raise unknown("population", population, populations)
        described = populations[population]
        if (configuration := configuration or described["best"]) not in described["configurations"]:
            raise unknown("configuration", configuration, described["configurations"])
        chosen = described["configurations"][configuration]
        extractor = StoredExtractor(**described["extractors"][chosen["settings"]["extractor"]])
        baseline = described["configurations"][baseline_name(extractor.name)]
        stored = runs.read_fits(store, [*chosen["final"], *baseline["final"]], ["record", "checkpoint"])
        tensors = {
            f"{kind}.{number}.{name}": tensor
            for kind, keys in (("member", chosen["final"]), ("reference", baseline["final"]))
            for number, key in enumerate(keys)
            for name, tensor in safetensors.torch.load(stored[key]["checkpoint"]).items()
            if name.startswith(novelty.PREFIX) == (kind == "reference")
        }
        slides = run.record["study"]["slides"]
        patches = run.record["study"]["patches"]
        training = TrainingSet(store, run, population)
        patients = [name for _, name in run.record["patients"]]
        names = Names.in_lake(training.snapshot, filter(None, [slides, patches]), patients)
        shared_slides, in_slides = without_names(slides, names)
        shared_patches, in_patches = without_names(patches, names) if patches else (None, 0)
        if "scoring" in run.record:
            calibrations = chosen["calibrations"]
            bounds = chosen["bounds"]
        else:
            calibrations = [json.loads(stored[key]["record"])["calibration"] for key in chosen["final"]]
            calibrations, bounds = _from_format_1(described["task"], calibrations, chosen["margin"])
        card = Card(
            code_version=run.record["code_version"],
            study=run.study,
            population=population,
            configuration=configuration,
            settings=chosen["settings"],
            task=described["task"],
            extractor=extractor,
            slides=shared_slides,
            patches=shared_patches,
            calibrations=calibrations,
            bounds=bounds,
            salt=run.id,
            trained_on=sorted(_salted(run.id, training.fingerprints(extractor.name))),
            filter_versions=training.filter_versions(extractor.name),
        )
        return cls(card, tensors, Confidential(training.names(), slides, patches, in_slides + in_patches))


def _from_format_1(
    task: dict[str, Any], calibrations: list[Calibration], margin: float | None
) -> tuple[list[Calibration], Bounds]:
    """Convert a model of format 1. It calibrated no probability, and its intervals had one width, unclipped."""
    if task["kind"] == "regression":
        interval = None if margin is None else {"knots": [0], "below": [margin], "above": [margin], "open": True}
        return [calibration | {"platt": []} for calibration in calibrations], [interval]
    if task["kind"] == "survival":
        return calibrations, [None] * len(task["times"])
    unchanged = {"platt": [[0, 1]] * len(task["classes"]), "point": 0.5}
    return [calibration | unchanged for calibration in calibrations], [None] * len(task["classes"])


def _salted(salt: str, texts: Iterable[str]) -> set[str]:
    """Digest each text with the salt, which keeps two models from showing which slides they have in common."""
    return {digest(salt, text)[:16] for text in texts}
