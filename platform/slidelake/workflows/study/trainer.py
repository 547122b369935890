"""What a training worker does: cluster patients, load their bags once, and train stacks of fits."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from slidelake._util.console import log
from slidelake.data.store.runs import read_clusters, write_clusters
from slidelake.data.store.store import Store
from slidelake.errors import SlidelakeError
from slidelake.training.bags.kmeans import cluster_patients
from slidelake.training.bags.pool import Pool, choose_tier
from slidelake.training.bags.scratch import CAN_SHARE
from slidelake.training.fits import apply, train
from slidelake.training.loop import Peers
from slidelake.training.memory import watch_memory
from slidelake.workflows.study import fit_rows
from slidelake.workflows.study.fit_groups import BagSource, Clustering, FitGroup


@dataclass(frozen=True)
class Node:
    """The machine that a worker shares with others of its job."""

    job: str
    workers: int
    memory: float
    """In bytes, for all of their bags."""


class Trainer:
    def __init__(
        self, store: Store, sources: Sequence[BagSource], device: torch.device, *, node: Node, peers: Peers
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

    def fit(self, work: FitGroup, advance: Callable[[int], None]) -> None:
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

    def _train(self, work: FitGroup, pool: Pool, advance: Callable[[], None]) -> list[fit_rows.Row]:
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

    def _apply(self, work: FitGroup, pool: Pool) -> list[fit_rows.Row]:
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
