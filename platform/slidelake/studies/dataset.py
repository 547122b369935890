"""The bags of the patients whom a query names."""

from slidelake import remote
from slidelake.bags.bag import Patches, join_slides
from slidelake.bags.dataset import BagDataset
from slidelake.console import log
from slidelake.errors import InputError, SlidelakeError, counted
from slidelake.sql.bags import Part, assemble_bags, read_slides
from slidelake.sql.session import Session
from slidelake.store.leases import lease
from slidelake.store.store import Store, StoredExtractor


def bag_dataset(
    store: Store, extractor: str, patients: str, *, slides: str, patches: str | None, bag_size: int | None
) -> BagDataset:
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
    reader = _BagReader(frozen, frozen.extractor(extractor), list(bags.values()))
    return BagDataset([rows[patient] for patient in bags], reader, bag_size)


class _BagReader:
    """Reads from a snapshot, which it leases. If that is freed all the same, it finds the slides where they now are."""

    def __init__(self, snapshot: Store, extractor: StoredExtractor, bags: list[list[Part]]) -> None:
        self._store, self._extractor, self._bags = snapshot, extractor, bags
        self._lake = Store(snapshot.root)
        lease(self, [snapshot["slides"], snapshot.vectors(extractor)])

    def __call__(self, number: int) -> Patches:
        try:
            return self._read_from(self._store, self._bags[number])
        except OSError as error:
            if remote.is_out_of_reach(error):
                raise
        return self._read_from(self._lake, self._bags[number])

    def _read_from(self, store: Store, parts: list[Part]) -> Patches:
        if self._lake.extractors().get(self._extractor.name) != self._extractor:
            raise SlidelakeError(f"{self._extractor.name} has been removed from the lake. Call bags again.")
        contents = store.contents(self._extractor)
        for part in parts:
            if (entry := contents.current.get((part.cohort, part.slide))) is None or not part.is_of(entry):
                raise SlidelakeError(f"{part.slide} has been removed from {part.cohort}, or replaced. Call bags again.")
        return join_slides(read_slides(contents, parts))
