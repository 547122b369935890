"""What a training worker does: cluster patients, load their bags once, and train stacks of fits."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from slidelake.bags.bag import Patches, join_slides
from slidelake.bags.clusters import cluster_patients
from slidelake.bags.pool import Pool, choose_tier
from slidelake.bags.sharing import CAN_SHARE
from slidelake.cluster import fit_rows
from slidelake.console import log
from slidelake.errors import SlidelakeError
from slidelake.settings import digest
from slidelake.sql.bags import Part, PatientKey, read_slides
from slidelake.store.clusters import read_clusters, write_clusters
from slidelake.store.store import Store, StoredExtractor
from slidelake.tasks.base import Task
from slidelake.threads import ahead
from slidelake.training.configuration import Configuration
from slidelake.training.fits import apply, train
from slidelake.training.loop import Peers
from slidelake.training.memory import watch_memory
from slidelake.training.splits import Split


@dataclass(frozen=True)
class Source:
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

    def first(self, count: int) -> "Source":
        return replace(self, patients=self.patients[:count], bags=self.bags[:count], targets=self.targets[:count])

    def after(self, count: int) -> "Source":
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
class Fits:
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


@dataclass(frozen=True)
class Node:
    """The machine that a worker shares with others of its job."""

    job: str
    workers: int
    memory: float
    """In bytes, for all of their bags."""


class Trainer:
    def __init__(
        self, store: Store, sources: Sequence[Source], device: torch.device, *, node: Node, peers: Peers
    ) -> None:
        self._store, self._sources, self._device, self._node, self._peers = store, sources, device, node, peers
        self._loaded: tuple[int, Pool] | None = None

    def cluster(self, work: Clustering) -> None:
        source, rows = self._sources[work.source], []
        found = cluster_patients((it.vectors for it in source.read(work.patients)), work.k, self._device)
        for patient, labels in zip(work.patients, found, strict=True):
            shared = {"extractor": source.extractor.name, "patient": source.patients[patient][1], "k": work.k}
            shared["clustering"] = source.clustering(patient, work.k)
            parts = source.bags[patient]
            for part, own in zip(parts, np.split(labels, np.cumsum([it.patches for it in parts])[:-1]), strict=True):
                slide = {"cohort": part.cohort, "slide": part.slide, "revision": part.revision}
                patches = {"filter_version": part.filter_version, "patch": part.patch_numbers, "cluster": own}
                rows.append(shared | slide | patches)
        write_clusters(self._store, rows)

    def fit(self, work: Fits, advance: Callable[[int], None]) -> None:
        """`advance` is told how many fits have just finished an epoch."""
        keys, pool = list(work.splits), self._pool(work.source, work.configuration.bagging.k)
        try:
            rows = self._apply(work, pool) if work.trained else self._train(work, pool, lambda: advance(len(keys)))
        except torch.OutOfMemoryError:
            rows = []  # handled below, once the exception has let go of the tensors
        if rows:
            if self._peers.rank == 0:
                fit_rows.store_rows(self._store, rows)
        elif len(keys) == 1 or self._peers.count > 1:
            raise SlidelakeError(f"{work.configuration.model} does not fit on the GPU. Lower bag_size or batch_size.")
        else:
            for half in (keys[: len(keys) // 2], keys[len(keys) // 2 :]):
                self.fit(replace(work, splits={key: work.splits[key] for key in half}), advance)

    def _train(self, work: Fits, pool: Pool, advance: Callable[[], None]) -> list[fit_rows.Row]:
        source, count = self._sources[work.source], len(work.splits)
        started, peak_memory = time.monotonic(), watch_memory(self._device)
        arguments = list(work.splits.values()), work.configuration, source.task, pool, source.targets
        trained = train(*arguments, peers=self._peers, advance=advance)
        cost = {"seconds": (time.monotonic() - started) / count, "memory_gb": peak_memory() / 1e9 / count}
        own = len(source.bags) - (work.external.patients if work.external else 0)
        rows = []
        for key, fit in zip(work.splits, trained, strict=True):
            rows.append(fit_rows.of_fit(key, replace(fit, outputs=fit.outputs[:own]), cost))
            if work.external:
                rows.append(fit_rows.of_outputs(work.external.key(key), fit.outputs[own:]))
        return rows

    def _apply(self, work: Fits, pool: Pool) -> list[fit_rows.Row]:
        assert work.external
        states = fit_rows.read_states(self._store, list(work.splits))
        outputs = apply(states, work.configuration, self._sources[work.source].task, pool)
        return list(map(fit_rows.of_outputs, map(work.external.key, work.splits), outputs))

    def _pool(self, number: int, k: int | None) -> Pool:
        source = self._sources[number]
        if self._loaded is None or self._loaded[0] != number:
            self._loaded = None  # its memory is needed
            self._loaded = number, self._load(number)
        pool = self._loaded[1]
        if k and k not in pool.clusters:
            keys = [source.clustering(patient, k) for patient in range(len(source.bags))]
            labels = read_clusters(self._store, keys)
            pool.clusters[k] = [
                np.concatenate([labels[key, part.revision] for part in bag])
                for key, bag in zip(keys, source.bags, strict=True)
            ]
        return pool

    def _load(self, number: int) -> Pool:
        source, node = self._sources[number], self._node
        lengths, dim = source.lengths, source.extractor.dim
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        shared = CAN_SHARE and node.workers > 1
        copies = min(node.workers, len(self._sources)) if shared else node.workers  # each may be on another source
        tier = choose_tier(sum(lengths), dim, self._device, node.memory / copies, math.ceil(node.workers / copies))
        if tier == "disk":
            log.info("The bags of %s exceed --memory, and are read from scratch disk.", source.extractor.name)
        key = f"{node.job}-{number}" if shared else None
        return Pool(source.read(range(len(lengths))), lengths, dim, self._device, tier, shared_as=key)
