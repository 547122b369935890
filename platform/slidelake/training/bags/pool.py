"""All the patches of a study's patients, loaded once and kept in the fastest place that holds them."""

import mmap
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from slidelake._util.devices import upload
from slidelake.models.bag import Bag, Patches
from slidelake.training.bags.sampling import Bagging, Sampler
from slidelake.training.bags.scratch import ScratchRows, open_shared

Tier = Literal["device", "memory", "disk"]

_BYTES_BESIDE_VECTOR = 18  # positions, cluster and order
_GPU_SHARE = 0.6
_PLANNED_ROWS = 1 << 17
_READERS = 16
_AHEAD_BYTES = 256 << 20


def choose_tier(patches: int, dim: int, device: torch.device, memory: float, sharers: int = 1) -> Tier:
    """Choose where a pool is kept. `sharers` workers share one copy of the vectors in `memory` bytes."""
    vectors = patches * 2 * dim
    beside = patches * _BYTES_BESIDE_VECTOR
    if device.type == "cuda" and vectors + beside <= _GPU_SHARE * torch.cuda.mem_get_info(device)[0]:
        return "device"
    return "memory" if vectors + sharers * beside <= memory else "disk"


def floored(variance: Tensor) -> Tensor:
    """Raise variances a little, so that a feature that is nearly constant in training cannot explode later."""
    return variance + 1e-3 * variance.median() + 1e-12


class Pool:
    """The float16 vectors and the positions of many patients' patches, from which batches of bags are drawn."""

    def __init__(
        self,
        patients: Iterable[Patches],
        lengths: Sequence[int],
        dim: int,
        device: torch.device,
        tier: Tier = "memory",
        *,
        shared_as: str | None = None,
    ) -> None:
        """Load the patients. A machine's pools with the same `shared_as` must hold the same patches, and share a copy.

        Each of them writes all of that copy, so none waits for another, or depends on its surviving.
        """
        self.lengths = np.asarray(lengths, np.int64)
        self.dim = dim
        self.device = device
        self._home = device if tier == "device" else torch.device("cpu")
        total = int(self.lengths.sum())
        self._file = ScratchRows(total, dim, shared_as) if tier == "disk" else None
        if shared_as and tier == "memory":
            self._vectors = self._mapped(shared_as, total)
        else:
            self._vectors = torch.empty(0 if self._file else total, dim, dtype=torch.float16, device=self._home)
        self._positions = torch.zeros(total, 3, device=self._home)
        self.means, self.variances = torch.empty(2, len(lengths), dim).unbind()
        """The mean and the variance of each patient's vectors, as (patients, dim)."""
        self.clusters: dict[int, list[np.ndarray]] = {}
        """Each patient's labels, by k. Whoever samples by cluster fills this first."""
        self._samplers: dict[Bagging, Sampler] = {}
        start = 0
        for number, (vectors, positions) in enumerate(patients):
            rows = slice(start, start := start + len(vectors))
            on_device = torch.tensor(vectors, device=device)
            if self._file:
                self._file.append(vectors)
            else:
                self._vectors[rows] = on_device
            self.means[number], self.variances[number] = _moments(on_device)
            if positions is not None:
                self._positions[rows] = torch.from_numpy(positions)
        assert start == total, "the store gave other patches than were planned"

    def _mapped(self, key: str, rows: int) -> Tensor:
        with open_shared(key, 2 * rows * self.dim, in_memory=True) as file:
            mapping = mmap.mmap(file.fileno(), 0)  # which holds the file open for others to find
        return torch.frombuffer(mapping, dtype=torch.float16).view(rows, self.dim)

    def sampler(self, bagging: Bagging) -> Sampler:
        """Return the sampler for these settings. Only the latest one is kept."""
        if bagging not in self._samplers:
            clusters = self.clusters[bagging.k] if bagging.k else None
            self._samplers = {bagging: Sampler(self.lengths, clusters, bagging, self._home)}
        return self._samplers[bagging]

    def standardisation(self, patients: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the mean and deviation of these patients' patches, each patient counting the same."""
        means = self.means[patients]
        variance = self.variances[patients].mean(0) + means.var(0, correction=0)
        return means.mean(0), floored(variance).sqrt()

    def bags(self, patients: np.ndarray, keys: Tensor, bagging: Bagging, *, few_shapes: bool = False) -> Iterator[Bag]:
        """Yield a float16 batch for each step. `patients` and `keys` are (steps, ...); a batch has their other axes.

        With `few_shapes`, batches are padded by up to a quarter, so that their shapes repeat.
        """
        sampler = self.sampler(bagging)
        widths = sampler.lengths[patients].reshape(len(patients), -1).max(axis=1)
        if few_shapes:
            widths = np.minimum(_rounded_up(widths), sampler.lengths.max())
        steps = self._plan(patients, keys.to(self._home), sampler, widths.tolist())
        if self._home == self.device and not self._file:
            yield from (self._gather(*step) for step in steps)
            return
        with ThreadPoolExecutor(_READERS, "read") as readers:  # a disk is quick only with many requests at once
            pending: deque[tuple[Future[Bag], int]] = deque()
            for step in steps:
                size = 2 * self.dim * step[0].numel()
                pending.append((readers.submit(self._gather, *step), size))
                while len(pending) > _READERS or (len(pending) > 1 and sum(n for _, n in pending) > _AHEAD_BYTES):
                    yield self._upload(pending.popleft()[0].result())
            yield from (self._upload(future.result()) for future, _ in pending)

    def _plan(
        self, patients: np.ndarray, keys: Tensor, sampler: Sampler, widths: list[int]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each step's rows, mask and keys. They are drawn for many steps at once, so none waits on the device."""
        numbers = torch.from_numpy(patients).to(self._home)
        stride = max(1, _PLANNED_ROWS // (patients[0].size * max(widths)))
        for start in range(0, len(patients), stride):
            chunk = slice(start, start + stride)
            drawn = sampler.rows(numbers[chunk].flatten(), keys[chunk].flatten(), max(widths[chunk]))
            rows, masks = (part.view(*numbers[chunk].shape, -1) for part in drawn)
            for row, mask, key, width in zip(rows, masks, keys[chunk], widths[chunk], strict=True):
                yield row[..., :width], mask[..., :width], key

    def _gather(self, rows: Tensor, mask: Tensor, keys: Tensor) -> Bag:
        flat = rows.flatten()
        pinned = self._home != self.device
        features = torch.empty(len(flat), self.dim, dtype=torch.float16, device=self._home, pin_memory=pinned)
        if self._file:
            self._file.take(flat.numpy(), features.view(torch.uint8).numpy())
        elif self._home.type == "cpu":  # NumPy copies whole rows, on this thread alone
            self._vectors.numpy().take(flat.numpy(), axis=0, out=features.numpy(), mode="clip")
        else:
            torch.index_select(self._vectors, 0, flat, out=features)
        positions = self._positions.index_select(0, flat)
        return Bag(features.view(*rows.shape, -1), mask, positions.view(*rows.shape, 3), keys)

    def _upload(self, bag: Bag) -> Bag:
        return Bag(*(upload(part, self.device) for part in bag))


def _rounded_up(widths: np.ndarray) -> np.ndarray:
    """Round up to one of four sizes between each power of two and the next, and to a multiple of 32."""
    unit = np.maximum(32, 2 ** np.log2(widths).astype(np.int64) // 4)
    return -(-widths // unit) * unit


def _moments(vectors: Tensor) -> tuple[Tensor, Tensor]:
    mean = sum(part.float().sum(0) for part in vectors.split(1024)) / len(vectors)
    squares = sum((part - mean).square_().sum(0) for part in vectors.split(1024))
    return torch.as_tensor(mean), torch.as_tensor(squares / len(vectors))
