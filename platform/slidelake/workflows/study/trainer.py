"""What a training worker does: cluster patients, load their bags once, and train stacks of fits."""

import io
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import safetensors.torch
import torch

from slidelake._util import remote
from slidelake._util.console import log
from slidelake.data.store.runs import read_clusters, read_fits, write_clusters
from slidelake.data.store.store import Store
from slidelake.errors import SlidelakeError
from slidelake.training.bags.kmeans import cluster_patients
from slidelake.training.bags.pool import Pool, choose_tier
from slidelake.training.bags.scratch import CAN_SHARE
from slidelake.training.fits import apply, train
from slidelake.training.loop import Peers
from slidelake.training.memory import watch_memory
from slidelake.workflows.study.fit_groups import BagSource, Clustering, FitGroup


@dataclass(frozen=True)
class Node:
    """The machine that a worker shares with others of its job."""

    job: str
    workers: int
    sources: int  # how many different sets of bags the job reads
    memory: float  # in bytes, for all of their bags


class Trainer:
    """Does a worker's part of a study. It keeps the bags of the last source in memory between pieces of work."""

    def __init__(self, store: Store, device: torch.device, *, node: Node, peers: Peers) -> None:
        self._store = store
        self._device = device
        self._node = node
        self._peers = peers
        self._loaded: tuple[str, Pool] | None = None

    def cluster(self, work: Clustering) -> None:
        """Cluster each patient's patches, and store the result."""
        source = work.source
        rows = []
        found = cluster_patients((bag.vectors for bag in source.read(work.patients)), work.k, self._device)
        for patient, labels in zip(work.patients, found, strict=True):
            shared = {"extractor": source.extractor.name, "patient": source.patients[patient][1], "k": work.k}
            shared["clustering"] = source.clustering(patient, work.k)
            parts = source.bags[patient]
            ends = np.cumsum([part.patches for part in parts])
            for part, clusters in zip(parts, np.split(labels, ends[:-1]), strict=True):
                slide = {"cohort": part.cohort, "slide": part.slide, "revision": part.revision}
                patches = {"filter_version": part.filter_version, "patch": part.patch_numbers, "cluster": clusters}
                rows.append(shared | slide | patches)
        write_clusters(self._store, rows)

    def fit(self, work: FitGroup, advance: Callable[[int], None]) -> None:
        """Train and store fits, in halves if they overfill the GPU. `advance` is told how many finished an epoch."""
        keys = list(work.splits)
        pool = self._pool(work.source, work.configuration.bagging.k)
        try:
            rows = self._apply(work, pool) if work.trained else self._train(work, pool, lambda: advance(len(keys)))
        except torch.OutOfMemoryError:
            rows = []  # handled below, once the exception has let go of the tensors
        if rows:
            if self._peers.rank == 0:
                table = self._store["fits"]
                remote.patiently(lambda: table.append(table.rows(rows)), table.uri)
        elif len(keys) == 1 or self._peers.count > 1:
            raise SlidelakeError(f"{work.configuration.model} does not fit on the GPU. Lower bag_size or batch_size.")
        else:
            for half in (keys[: len(keys) // 2], keys[len(keys) // 2 :]):
                self.fit(replace(work, splits={key: work.splits[key] for key in half}), advance)

    def _train(self, work: FitGroup, pool: Pool, advance: Callable[[], None]) -> list[dict[str, Any]]:
        source = work.source
        splits = list(work.splits.values())
        started = time.monotonic()
        peak_memory = watch_memory(self._device)
        trained = train(
            splits, work.configuration, source.task, pool, source.targets, peers=self._peers, advance=advance
        )
        cost = {"seconds": (time.monotonic() - started) / len(splits), "memory_gb": peak_memory() / 1e9 / len(splits)}
        training_count = len(source.bags) - (len(work.external.bags) if work.external else 0)
        rows = []
        for key, fit in zip(work.splits, trained, strict=True):
            parts = np.split(fit.outputs, [training_count]) if work.external else [fit.outputs]
            own, *external = map(_outputs_row, work.output_keys(key), parts)
            record = {"calibration": fit.calibration, "impartial": fit.impartial.tolist(), "curves": fit.curves}
            own |= {"record": json.dumps(record | {"cost": cost}), "checkpoint": safetensors.torch.save(fit.state)}
            rows += [own, *external]
        return rows

    def _apply(self, work: FitGroup, pool: Pool) -> list[dict[str, Any]]:
        stored = read_fits(self._store, list(work.splits), ["checkpoint"])
        states = [safetensors.torch.load(stored[key]["checkpoint"]) for key in work.splits]
        outputs = apply(states, work.configuration, work.source.task, pool)
        return [_outputs_row(work.output_keys(key)[1], each) for key, each in zip(work.splits, outputs, strict=True)]

    def _pool(self, source: BagSource, k: int | None) -> Pool:
        if self._loaded is None or self._loaded[0] != source.digest:
            self._loaded = None  # its memory is needed
            self._loaded = source.digest, self._load(source)
        pool = self._loaded[1]
        if k and k not in pool.clusters:
            keys = [source.clustering(patient, k) for patient in range(len(source.bags))]
            labels = read_clusters(self._store, keys)
            pool.clusters[k] = [
                np.concatenate([labels[key, part.revision] for part in bag])
                for key, bag in zip(keys, source.bags, strict=True)
            ]
        return pool

    def _load(self, source: BagSource) -> Pool:
        node = self._node
        lengths = source.lengths
        dim = source.extractor.dim
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        shared = CAN_SHARE and node.workers > 1
        copies = min(node.workers, node.sources) if shared else node.workers  # each may be on another source
        tier = choose_tier(sum(lengths), dim, self._device, node.memory / copies, math.ceil(node.workers / copies))
        if tier == "disk":
            log.info("The bags of %s exceed --memory, and are read from scratch disk.", source.extractor.name)
        key = f"{node.job}-{source.digest}" if shared else None
        return Pool(source.read(range(len(lengths))), lengths, dim, self._device, tier, shared_as=key)


def _outputs_row(key: str, outputs: np.ndarray) -> dict[str, Any]:
    """Make a row of `fits`. A fit has one for the training patients, and one for each choice of external sets."""
    content = io.BytesIO()
    np.save(content, outputs)
    return {"fit": key, "outputs": content.getvalue()}
