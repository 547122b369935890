"""A model that travels: the ensemble of a configuration's fits, as JSON and safetensors."""

import functools
import hashlib
import json
import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import yaml
from torch import Tensor

from slidelake.errors import InputError, unknown
from slidelake.models.network import Network
from slidelake.outputs import replacing
from slidelake.settings import Settings, digest
from slidelake.store import runs
from slidelake.store.store import Store, StoredExtractor
from slidelake.tasks.base import Calibration, Task
from slidelake.tasks.choice import AnyTask
from slidelake.training import novelty
from slidelake.training.configuration import Configuration, configure
from slidelake.version import __version__

FORMAT_VERSION = 1
_CARD, _WEIGHTS = "model.json", "weights.safetensors"
_CHECKSUM = "weights_sha256"


class Card(Settings):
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
    calibrations: list[Calibration]
    """One for each member of the ensemble."""
    margin: float | None
    """For regression, half the width of the prediction interval."""
    salt: str
    trained_on: list[str]
    """Digests of the training patients' names and slides: enough to recognise one, without listing them."""


@dataclass(frozen=True)
class Model:
    card: Card
    tensors: dict[str, Tensor]
    """`member.N.NAME` for the networks, and `reference.N.NAME` for what training slides looked like."""

    @functools.cached_property
    def configuration(self) -> Configuration:
        return configure(self.card.settings, self.card.task, "The model")

    @property
    def task(self) -> Task:
        return self.configuration.adapt(self.card.task)

    def networks(self) -> list[Network]:
        networks = []
        for state in self.states("member"):
            networks.append(network := self.configuration.network(self.card.extractor.dim, self.card.task).eval())
            network.load_state_dict(state)
        return networks

    def states(self, kind: str) -> list[dict[str, Tensor]]:
        states: dict[int, dict[str, Tensor]] = {}
        for key, tensor in self.tensors.items():
            own_kind, number, name = key.split(".", 2)
            if own_kind == kind:
                states.setdefault(int(number), {})[name] = tensor
        return [states[number] for number in sorted(states)]

    def was_trained_on(self, slides: Iterable[Mapping[str, Any]]) -> bool:
        """Whether it knows any of these rows of `slides`, by its patient or as a file under any name."""
        return not _disguised(self.card.salt, _names(slides)).isdisjoint(self.card.trained_on)

    def save(self, folder: Path) -> None:
        """The folder is also an MLflow model."""
        if folder.exists() and not (folder / _CARD).exists() and (folder.is_file() or _would_overwrite(folder)):
            raise InputError(f"{folder} holds files that the model's would replace. Give it a folder of its own.")
        weights = safetensors.torch.save(self.tensors)
        card = self.card.model_dump(mode="json") | {_CHECKSUM: hashlib.sha256(weights).hexdigest()}
        files = {
            _CARD: json.dumps(card, indent=1).encode(),
            _WEIGHTS: weights,
            "MLmodel": _describe_for_mlflow().encode(),
            "requirements.txt": f"slidelake>={__version__}\n".encode(),
        }
        for name, content in files.items():
            with replacing(folder / name) as draft:
                draft.write_bytes(content)

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            values = json.loads((folder / _CARD).read_bytes())
            if (version := values["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{folder} has format {version}, which is too new. Upgrade slidelake.")
            weights = (folder / _WEIGHTS).read_bytes()
            if hashlib.sha256(weights).hexdigest() != values.pop(_CHECKSUM):
                raise ValueError(f"{_WEIGHTS} is damaged, or another model's")
            model = cls(Card.parse(values, source=folder / _CARD), safetensors.torch.load(weights))
            if len(model.networks()) != len(model.card.calibrations):
                raise ValueError(f"{_CARD} describes another number of fits")
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"{folder} is not a whole slidelake model ({cause}). Export it again.") from None
        return model

    @classmethod
    def from_run(
        cls, store: Store, run: runs.Run, *, population: str | None = None, configuration: str | None = None
    ) -> Self:
        """By default, the configuration that did best on inner validation."""
        populations = run.record["populations"]
        if population is None and len(populations) > 1:
            raise InputError(f"{run.study} has a model for each of {', '.join(populations)}. Choose with --population.")
        if (population := population or next(iter(populations))) not in populations:
            raise unknown("population", population, populations)
        described = populations[population]
        if (configuration := configuration or described["best"]) not in described["configurations"]:
            raise unknown("configuration", configuration, described["configurations"])
        own = described["configurations"][configuration]
        extractor = own["settings"]["extractor"]
        linear = described["configurations"][f"{extractor} linear"]
        stored = runs.read_fits(store, [*own["final"], *linear["final"]], ["record", "checkpoint"])
        tensors = {
            f"{kind}.{number}.{name}": tensor
            for kind, keys in (("member", own["final"]), ("reference", linear["final"]))
            for number, key in enumerate(keys)
            for name, tensor in safetensors.torch.load(stored[key]["checkpoint"]).items()
            if name.startswith(novelty.PREFIX) == (kind == "reference")
        }
        card = Card(
            code_version=run.record["code_version"],
            study=run.study,
            population=population,
            configuration=configuration,
            settings=own["settings"],
            task=described["task"],
            extractor=described["extractors"][extractor],
            slides=run.record["study"]["slides"],
            patches=run.record["study"]["patches"],
            calibrations=[json.loads(stored[key]["record"])["calibration"] for key in own["final"]],
            margin=own["margin"],
            salt=run.key,
            trained_on=sorted(_disguised(run.key, _fitted_names(store, run, described))),
        )
        return cls(card, tensors)


def _fitted_names(store: Store, run: runs.Run, described: Mapping[str, Any]) -> set[str]:
    """Of the patients that any member was trained or validated on, and of their slides."""
    final = [it for it in described["splits"] if (it["fold"] is None) == (run.record["study"]["final"] == "refit")]
    patients = {tuple(described["patients"][number]) for it in final for number in it["train"] + it["validation"]}
    slides = store["slides"].read().to_pylist()  # not the run's snapshot, which a purge of anyone ends
    return {name for _, name in patients} | _names(it for it in slides if (it["cohort"], it["patient"]) in patients)


def _names(slides: Iterable[Mapping[str, Any]]) -> set[str]:
    """A file is known by its content, and an imported slide by its name."""
    return {name for row in slides for name in (row["patient"], row["digest"] or row["slide"])}


def _disguised(salt: str, names: Iterable[str]) -> set[str]:
    return {digest(salt, name.casefold())[:16] for name in names}


def _would_overwrite(folder: Path) -> bool:
    return any((folder / name).exists() for name in (_WEIGHTS, "MLmodel", "requirements.txt"))


def _describe_for_mlflow() -> str:
    """MLflow drops parameters that a signature does not declare, and each needs a default."""
    defaults = [("patient_regex", "string", ""), ("weights", "string", ""), ("mpp", "double", 0.0)]
    signature = {
        "inputs": json.dumps([{"type": "string"}]),
        "params": json.dumps([{"name": name, "type": kind, "default": default} for name, kind, default in defaults]),
    }
    flavour = {"loader_module": "slidelake.tracking.flavour", "python_version": platform.python_version()}
    return yaml.safe_dump({"flavors": {"python_function": flavour}, "signature": signature})
