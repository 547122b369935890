"""A model that travels: the ensemble of a configuration's fits, as JSON and safetensors."""

import functools
import json
from collections.abc import Mapping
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
    salt: str
    trained_on: list[str]
    """Digests of the training patients' names: enough to recognise one, without listing them."""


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

    def was_trained_on(self, patient: str) -> bool:
        return _disguise(self.card.salt, patient) in self.card.trained_on

    def save(self, folder: Path) -> None:
        """The folder is also an MLflow model."""
        flavour = {"loader_module": "slidelake.tracking.flavour", "python_version": "3.11"}
        texts = {
            "MLmodel": yaml.safe_dump({"flavors": {"python_function": flavour}}),
            "requirements.txt": f"slidelake>={__version__}\n",
            _CARD: self.card.model_dump_json(indent=1),
        }
        with replacing(folder / _WEIGHTS) as draft:
            draft.write_bytes(
                safetensors.torch.save(self.tensors, {"card": digest(json.loads(texts[_CARD])["calibrations"])})
            )
        for name, text in texts.items():
            with replacing(folder / name) as draft:
                draft.write_text(text, "utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            values = json.loads((folder / _CARD).read_bytes())
            if values["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{folder} has format {values['format_version']}, which is too new. Upgrade slidelake."
                )
            with safetensors.safe_open(folder / _WEIGHTS, "pt") as file:
                if file.metadata()["card"] != digest(values["calibrations"]):
                    raise ValueError("its two files are of different models")
            model = cls(Card.parse(values, source=folder / _CARD), safetensors.torch.load_file(folder / _WEIGHTS))
            model.networks()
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
            trained_on=sorted(
                _disguise(run.key, patient) for patient in _fitted_patients(described, run.record["study"])
            ),
        )
        return cls(card, tensors)


def _fitted_patients(described: Mapping[str, Any], study: Mapping[str, Any]) -> set[str]:
    final = [it for it in described["splits"] if (it["fold"] is None) == (study["final"] == "refit")]
    return {described["patients"][number][1] for it in final for number in it["train"] + it["validation"]}


def _disguise(salt: str, patient: str) -> str:
    return digest(salt, patient.casefold())[:16]
