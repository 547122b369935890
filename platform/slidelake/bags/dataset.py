"""Bags as a PyTorch dataset, for users' own models."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset

from slidelake.bags.bag import Patches


class BagDataset(Dataset[dict[str, Any]]):
    """An item is a patient's row, with `features` (patches, dim) and, where known, `positions` (patches, 3)."""

    def __init__(self, rows: Sequence[Mapping[str, Any]], read: Callable[[int], Patches], bag_size: int | None) -> None:
        self.rows, self._read, self._bag_size = rows, read, bag_size

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if (worker := torch.utils.data.get_worker_info()) and not hasattr(worker.dataset, "_spawned"):
            raise RuntimeError('Lance hangs after a fork. Give the DataLoader multiprocessing_context="spawn".')
        vectors, positions = self._read(range(len(self))[index])
        chosen = torch.randperm(len(vectors))[: self._bag_size].sort().values
        item = {**self.rows[index], "features": torch.from_numpy(vectors)[chosen].float()}
        return item if positions is None else item | {"positions": torch.from_numpy(positions)[chosen]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _spawned=True)  # a forked worker inherits the dataset; a spawned one unpickles it
