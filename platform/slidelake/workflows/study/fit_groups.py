"""The pieces of a study's work: whose bags they read, and which fits or clusterings they make."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from slidelake._util.iteration import ahead
from slidelake._util.settings import digest
from slidelake.data.sql.bag_rows import Part, PatientKey, read_slides
from slidelake.data.store.store import Store, StoredExtractor
from slidelake.models.bag import Patches, join_slides
from slidelake.tasks.task import Task
from slidelake.training.configuration import Configuration
from slidelake.training.splits import Split


@dataclass(frozen=True)
class BagSource:
    """A population's patients, as one extractor sees them."""

    snapshot: Store
    extractor: StoredExtractor
    patients: list[PatientKey]
    bags: list[list[Part]]
    targets: np.ndarray
    task: Task

    @property
    def lengths(self) -> list[int]:
        return [sum(part.patches for part in bag) for bag in self.bags]

    def first(self, count: int) -> "BagSource":
        return replace(self, patients=self.patients[:count], bags=self.bags[:count], targets=self.targets[:count])

    def after(self, count: int) -> "BagSource":
        return replace(self, patients=self.patients[count:], bags=self.bags[count:], targets=self.targets[count:])

    def digest(self) -> str:
        """Of its bags."""
        return digest(self.extractor.record["method"], [[part.identity() for part in bag] for bag in self.bags])

    def clustering(self, patient: int, k: int) -> str:
        parts = [part.identity() for part in self.bags[patient]]
        return digest(self.extractor.name, self.extractor.record["method"], self.patients[patient], k, parts)

    def read(self, patients: Sequence[int]) -> Iterator[Patches]:
        contents = self.snapshot.contents(self.extractor)
        return map(join_slides, ahead((read_slides(contents, self.bags[it]) for it in patients), depth=2))


@dataclass(frozen=True)
class Clustering:
    source: int
    k: int
    patients: list[int]


@dataclass(frozen=True)
class External:
    """The external sets' patients. Their outputs are stored apart, so that other sets need no new training."""

    source: int
    """The one that holds them alone."""
    digest: str
    patients: int

    def key(self, fit: str) -> str:
        return digest(fit, self.digest)


@dataclass(frozen=True)
class FitGroup:
    source: int
    configuration: Configuration
    splits: dict[str, Split]
    """By the fit's key."""
    external: External | None = None

    @property
    def trained(self) -> bool:
        """Whether all that is left to do is to apply them to the external sets."""
        return self.external is not None and self.source == self.external.source

    @property
    def stored_keys(self) -> list[str]:
        """Of their rows in the lake."""
        return [*self.splits, *(map(self.external.key, self.splits) if self.external else ())]

    @property
    def epochs(self) -> int:
        if self.trained:
            return 0
        optimiser, pretraining = self.configuration.optimiser, self.configuration.pretraining
        return (optimiser.epochs if optimiser else 0) + (pretraining.pretraining_epochs if pretraining else 0)
