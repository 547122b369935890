"""The pieces of a study's work: whose bags they read, and which fits or clusterings they make."""

import functools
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


@dataclass(frozen=True, eq=False)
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
        """The number of patches in each bag."""
        return [sum(part.patches for part in bag) for bag in self.bags]

    def __getitem__(self, rows: slice) -> "BagSource":
        return replace(self, patients=self.patients[rows], bags=self.bags[rows], targets=self.targets[rows])

    @functools.cached_property
    def digest(self) -> str:
        """A digest of the bags' patches and of how their vectors were made."""
        return digest(self.extractor.record["method"], [[part.identity() for part in bag] for bag in self.bags])

    def clustering(self, patient: int, k: int) -> str:
        """Return the key under which a patient's `k` clusters are stored."""
        parts = [part.identity() for part in self.bags[patient]]
        return digest(self.extractor.name, self.extractor.record["method"], self.patients[patient], k, parts)

    def read(self, patients: Sequence[int]) -> Iterator[Patches]:
        """Read these patients' bags in order, a little ahead of their use."""
        contents = self.snapshot.contents(self.extractor)
        return map(join_slides, ahead((read_slides(contents, self.bags[patient]) for patient in patients), depth=2))


@dataclass(frozen=True)
class Clustering:
    """Some patients of one source, whose patches are to be sorted into `k` clusters."""

    source: BagSource
    k: int
    patients: list[int]


@dataclass(frozen=True)
class FitGroup:
    """Fits that share a configuration and differ in their split."""

    source: BagSource
    configuration: Configuration
    splits: dict[str, Split]  # by the fit's key
    external: BagSource | None  # the external sets' patients alone

    @property
    def trained(self) -> bool:
        """Whether all that is left to do is to apply them to the external sets."""
        return self.source is self.external

    def output_keys(self, fit: str) -> list[str]:
        """Return the keys of a fit's rows in `fits`. External sets have their own, so new ones need no training."""
        return [fit, digest(fit, self.external.digest)] if self.external else [fit]

    @property
    def epochs(self) -> int:
        """The number of epochs that each fit has still to run, including pretraining."""
        if self.trained:
            return 0
        optimiser = self.configuration.optimiser
        pretraining = self.configuration.pretraining
        return (optimiser.epochs if optimiser else 0) + (pretraining.pretraining_epochs if pretraining else 0)
