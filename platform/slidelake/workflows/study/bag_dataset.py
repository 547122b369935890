"""The bags of the patients whom a query names."""

import functools
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from slidelake._util import remote
from slidelake._util.console import log
from slidelake.data.sql.bag_rows import Part, assemble_bags, read_slides
from slidelake.data.sql.session import Session
from slidelake.data.store.store import Store
from slidelake.data.store.upkeep import lease
from slidelake.errors import InputError, SlidelakeError, counted
from slidelake.models.bag import Patches, join_slides


class BagDataset(Dataset[dict[str, Any]]):
    """An item is a patient's row, with `features` (patches, dim) and, where known, `positions` (patches, 3)."""

    def __init__(
        self, snapshot: Store, extractor: str, rows: list[dict[str, Any]], bags: list[list[Part]], bag_size: int | None
    ) -> None:
        self.rows = rows
        self._bags = bags
        self._bag_size = bag_size
        self._snapshot = snapshot
        self._lake = Store(snapshot.root)
        self._extractor = snapshot.extractor(extractor)
        lease(self, [snapshot["slides"], snapshot.vectors(self._extractor)])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if (worker := torch.utils.data.get_worker_info()) and not hasattr(worker.dataset, "_spawned"):
            raise RuntimeError('Lance hangs after a fork. Give the DataLoader multiprocessing_context="spawn".')
        try:
            vectors, positions = self._read(self._snapshot, self._bags[index])
        except OSError as error:
            if remote.is_out_of_reach(error):
                raise
            vectors, positions = self._read(self._lake, self._bags[index])  # the snapshot was freed despite the lease
        chosen = torch.randperm(len(vectors))[: self._bag_size].sort().values
        item = {**self.rows[index], "features": torch.from_numpy(vectors)[chosen].float()}
        return item if positions is None else item | {"positions": torch.from_numpy(positions)[chosen]}

    def _read(self, store: Store, parts: list[Part]) -> Patches:
        if self._lake.extractors().get(self._extractor.name) != self._extractor:
            raise SlidelakeError(f"{self._extractor.name} has been removed from the lake. Call bags again.")
        contents = store.contents(self._extractor)
        for part in parts:
            if (entry := contents.current.get((part.cohort, part.slide))) is None or not part.is_of(entry):
                raise SlidelakeError(f"{part.slide} has been removed from {part.cohort}, or replaced. Call bags again.")
        return join_slides(read_slides(contents, parts))

    def collate_fn(self, bags: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Pad bags with zeros into one batch, whose `mask` (bags, patches) is true for real patches.

        A column of the query becomes a tensor if every patient has a number in it, and otherwise a list.
        """
        batch: dict[str, Any] = {name: [bag[name] for bag in bags] for name in self.rows[0]}
        for name in self._numeric_columns:
            batch[name] = torch.tensor([float(value) if isinstance(value, Decimal) else value for value in batch[name]])
        for name in ("features", "positions"):
            if all(name in bag for bag in bags):
                batch[name] = pad_sequence([bag[name] for bag in bags], batch_first=True)
        lengths = torch.tensor([len(bag["features"]) for bag in bags])
        return batch | {"mask": torch.arange(int(lengths.max())) < lengths[:, None]}

    @functools.cached_property
    def _numeric_columns(self) -> list[str]:
        return [name for name in self.rows[0] if all(isinstance(row[name], int | float | Decimal) for row in self.rows)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _spawned=True)  # a forked worker inherits the dataset; a spawned one unpickles it


def bag_dataset(
    store: Store, extractor: str, patients: str, *, slides: str, patches: str | None, bag_size: int | None
) -> BagDataset:
    """Return a dataset of the patients whom the query `patients` gives, as the lake is now."""
    if bag_size is not None and bag_size < 1:
        raise InputError("bag_size must be at least 1, or None for whole bags.")
    frozen = Store(store.root, store.snapshot())
    session = Session(frozen)
    result = session.table(session.sql(patients))
    if not {"cohort", "patient"} <= set(result.column_names):
        raise InputError("The patients query must give cohort and patient. Select them.")
    rows = {(row["cohort"], row["patient"]): row for row in result.to_pylist()}
    if len(rows) < len(result):
        raise InputError("The patients query gives a patient several rows. Give each one, with SELECT DISTINCT.")
    bags = assemble_bags(session, extractor, list(rows), slides=slides, patches=patches)
    if len(bags) < len(rows):
        log.warning("Left out %s without vectors of %s.", counted(len(rows) - len(bags), "patient"), extractor)
    return BagDataset(frozen, extractor, [rows[patient] for patient in bags], list(bags.values()), bag_size)
