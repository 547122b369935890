"""Users' own tables. Their columns are arbitrary, so each is kept whole, as Parquet, in one row."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from slidelake.store.store import Store

Kind = Literal["labels", "manifest"]


@dataclass(frozen=True)
class Sheet:
    cohort: str
    kind: Kind
    source: str
    rows: pa.Table
    """The first column is `patient` for labels, and `slide` for a manifest."""


def decode(row: Mapping[str, Any]) -> Sheet:
    return Sheet(row["cohort"], row["kind"], row["source"], pq.ParquetFile(pa.BufferReader(row["parquet"])).read())


def encode(sheet: Sheet) -> dict[str, Any]:
    pq.write_table(sheet.rows, sink := pa.BufferOutputStream())
    return {
        "cohort": sheet.cohort,
        "kind": sheet.kind,
        "source": sheet.source,
        "parquet": sink.getvalue().to_pybytes(),
    }


def read_sheets(store: Store, kind: Kind) -> list[Sheet]:
    return [decode(row) for row in store["sheets"].read().filter(pc.field("kind") == kind).to_pylist()]


def put_sheet(store: Store, sheet: Sheet) -> None:
    """Add a table, in place of the cohort's earlier one of that name."""
    table, row = store["sheets"], encode(sheet)
    same = (
        (pc.field("cohort") == sheet.cohort) & (pc.field("kind") == sheet.kind) & (pc.field("source") == sheet.source)
    )
    table.change(lambda rows: pa.concat_tables([rows.filter(~same), table.rows([row])]))


class Patients:
    """Which patient an identifier in a table means: by name, by name in another case, or by a slide's name."""

    def __init__(self, slides: Iterable[Mapping[str, Any]]) -> None:
        self.names: set[str] = set()
        by_name: dict[str, set[str]] = {}
        by_slide: dict[str, set[str]] = {}
        for slide in slides:
            self.names.add(slide["patient"])
            by_name.setdefault(slide["patient"].casefold(), set()).add(slide["patient"])
            by_slide.setdefault(slide["slide"].casefold(), set()).add(slide["patient"])
        self._aliases = {alias: min(names) for alias, names in (by_slide | by_name).items() if len(names) == 1}

    def find(self, identifier: str) -> str:
        """The patient meant or, where the cohort has none such, the identifier as it is."""
        if identifier in self.names:
            return identifier
        alias = identifier.casefold()
        stem, _, suffix = alias.rpartition(".")
        from_file = self._aliases.get(stem.removesuffix(".ome")) if suffix[:1].isalpha() else None
        return self._aliases.get(alias) or from_file or identifier


def patients_by_cohort(store: Store) -> dict[str, Patients]:
    slides: dict[str, list[dict[str, Any]]] = {}
    for slide in store["slides"].read(["cohort", "patient", "slide"]).to_pylist():
        slides.setdefault(slide["cohort"], []).append(slide)
    return {cohort: Patients(rows) for cohort, rows in slides.items()}
