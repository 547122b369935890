"""A lake's label tables as one row for each patient. A column is merged only when it is asked for."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from slidelake._util.console import log
from slidelake.data.store.identity import Patients
from slidelake.data.store.store import Store
from slidelake.data.store.user_tables import StoredTable, patients_by_cohort, read_user_tables, row_patients
from slidelake.data.tables.merge_columns import Merged, Part, common_type, kind_of, merge, resolve_dashes
from slidelake.errors import counted, some

_KEYS = [pa.field("cohort", pa.string()), pa.field("patient", pa.string())]
_DISPUTES = pa.schema(
    [*_KEYS, ("column", pa.string()), *((name, pa.list_(pa.string())) for name in ("values", "sources"))]
)
_REPORTED_COLUMNS = 20


@dataclass(frozen=True)
class _Column:
    type: pa.DataType
    parts: list[Part]


class Labels:
    """All cohorts' label tables, with their rows matched to patients and their columns to each other."""

    def __init__(self, tables: Iterable[StoredTable], cohorts: Mapping[str, Patients]) -> None:
        numbers: dict[str, dict[str, int]] = {}
        names: dict[str, str] = {}
        parts: dict[str, list[Part]] = {}
        for table in tables:
            owners = row_patients(table, cohorts.get(table.cohort, Patients([])))
            known = numbers.setdefault(table.cohort, {})
            patients = np.array([known.setdefault(owner, len(known)) for owner in owners if owner is not None], int)
            rows = table.rows.filter(pa.array(owners).is_valid()) if None in owners else table.rows
            for name, values in zip(rows.column_names[1:], rows.columns[1:], strict=True):
                part = Part(table.cohort, table.source, table.overrules, patients, values.combine_chunks())
                parts.setdefault(names.setdefault(name.casefold(), name), []).append(part)
        self.patients = {cohort: list(known) for cohort, known in numbers.items()}
        resolved = {name: resolve_dashes(own) for name, own in parts.items()}
        self.columns = {name: _Column(common_type(own), own) for name, own in resolved.items()}
        """Each name is spelt as in the first table that has it."""

    @property
    def fields(self) -> list[pa.Field]:
        """The columns of the `labels` relation."""
        return [*_KEYS, *(pa.field(name, column.type) for name, column in self.columns.items())]

    def merged(self, cohort: str, name: str) -> Merged | None:
        """Merge one column for a cohort, or return None if no table of the cohort has it."""
        column = self.columns[name]
        parts = [part for part in column.parts if part.cohort == cohort]
        return merge(parts, column.type, len(self.patients[cohort])) if parts else None

    def rows(self, cohort: str, names: Sequence[str], reading: int | None = None) -> pa.Table:
        """Return a row for each patient. Disputed values are NULL, unless `reading` numbers one choice of them."""
        patients = self.patients[cohort]
        columns = {"cohort": pa.repeat(cohort, len(patients)), "patient": pa.array(patients, pa.string())}
        choices = [reading or 0] * len(patients)
        for name in (name for name in names if name in self.columns):
            if (merged := self.merged(cohort, name)) is None:
                columns[name] = pa.nulls(len(patients))
                continue
            for patient, dispute in merged.disputes.items() if reading is not None else ():
                choices[patient], choice = divmod(choices[patient], len(dispute.rows))
                merged.chosen[patient] = dispute.rows[choice]
            columns[name] = merged.by_patient()
        return pa.table(columns)

    def disputes(self, names: Iterable[str]) -> pa.Table:
        """Return the rows of the `disputes` relation for these columns."""
        rows = []
        for name, cohort in itertools.product(names, self.patients):
            if merged := self.merged(cohort, name):
                for number, dispute in merged.disputes.items():
                    row = cohort, self.patients[cohort][number], name, _texts(merged, dispute.rows), dispute.sources
                    rows.append(dict(zip(_DISPUTES.names, row, strict=True)))
        return pa.Table.from_pylist(rows, _DISPUTES)


def _texts(merged: Merged, rows: list[int]) -> list[str]:
    values = (merged.values[row].as_py() for row in rows)
    return sorted(str(value).lower() if isinstance(value, bool) else str(value) for value in values)


def read_disputes(store: Store) -> pa.Table:
    """Read the whole `disputes` relation."""
    labels = Labels(read_user_tables(store, "labels"), patients_by_cohort(store))
    return labels.disputes(labels.columns)


def report_merge(store: Store, table: StoredTable) -> dict[str, int]:
    """Log how a table, stored or not, merges with the others. Return each column's number of disputes."""
    own = {name.casefold() for name in table.rows.column_names}
    tables = {
        (old.cohort, old.source): old for old in read_user_tables(store, "labels", lambda name: name.casefold() in own)
    }
    tables[table.cohort, table.source] = table
    cohorts = patients_by_cohort(store)
    labels = Labels(tables.values(), cohorts)
    patients = labels.patients[table.cohort]
    relevant = cohorts[table.cohort].names if table.cohort in cohorts else set(patients)

    mixed = {}
    disputed = {}
    overruled = {}
    counts = {}
    for name, column in labels.columns.items():
        kinds = {kind_of(part.values.type): part for part in column.parts if part.values.type != pa.null()}
        if len(kinds) > 1:
            mixed[name] = " and ".join(f"{kind} in {part.source} of {part.cohort}" for kind, part in kinds.items())
        if (merged := labels.merged(table.cohort, name)) is None:
            continue
        if found := [
            (patients[number], dispute.rows)
            for number, dispute in merged.disputes.items()
            if table.source in dispute.sources and patients[number] in relevant
        ]:
            patient, rows = found[0]
            counts[name] = len(found)
            disputed[name] = f"{counted(len(found), 'patient')} ({patient} has {some(_texts(merged, rows), 2)})"
        if corrected := [number for number in merged.overruled if patients[number] in relevant]:
            (new,), (old,) = (_texts(merged, [rows[corrected[0]]]) for rows in (merged.chosen, merged.overruled))
            overruled[name] = f"{counted(len(corrected), 'patient')} ({patients[corrected[0]]} has {new}, not {old})"

    if mixed:
        log.warning("These columns are text in labels. Use TRY_CAST, or rename one.\n%s", _listed(mixed))
    if overruled:
        log.info("An overruling table decides these values.\n%s", _listed(overruled))
    if disputed:
        log.warning(
            "Rows disagree, so these values are NULL in labels. See the disputes relation, "
            "and resolve them in a table that you add with --overrule.\n%s",
            _listed(disputed),
        )
    return counts


def _listed(columns: dict[str, str]) -> str:
    lines = [f"  {name}: {text}" for name, text in columns.items()]
    more = len(lines) - _REPORTED_COLUMNS
    return "\n".join(lines[:_REPORTED_COLUMNS] + ([f"  and {counted(more, 'more column')}"] if more > 0 else []))
