"""The bags of the patients whom a query names."""

import functools

from slidelake.bags.bag import Patches, join_slides
from slidelake.bags.dataset import BagDataset
from slidelake.console import log
from slidelake.errors import InputError, counted
from slidelake.sql.bags import Part, assemble_bags, read_slides
from slidelake.sql.session import Session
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
    read = functools.partial(_read, frozen, frozen.extractor(extractor), list(bags.values()))
    return BagDataset([rows[patient] for patient in bags], read, bag_size)


def _read(store: Store, extractor: StoredExtractor, bags: list[list[Part]], number: int) -> Patches:
    return join_slides(read_slides(store.contents(extractor), bags[number]))
