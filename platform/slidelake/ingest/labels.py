"""Attaching a clinical table to a cohort."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from slidelake.console import log
from slidelake.errors import InputError, counted, some
from slidelake.slides.names import parse_barcode
from slidelake.sql.labels import mixed_columns
from slidelake.sql.session import Session
from slidelake.store.sheets import Patients, Sheet, patients_by_cohort, put_sheet, read_sheets
from slidelake.store.store import Store
from slidelake.tables.reader import UserTable, read_table

_ID_NAME = re.compile(r"patient|case|subject|participant|submitter|barcode|sample|slide|(^|[\W_])p?id$", re.IGNORECASE)
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")
_PREFERENCE = ("primary", None, "recurrent", "metastatic", "other", "normal")


@dataclass(frozen=True)
class LabelsAdded:
    id_column: str
    matched: int
    """Patients of the cohort that the table has a row for."""
    without_row: list[str]
    not_in_cohort: list[str]
    disputed: dict[str, int]
    """For each column, how many of the cohort's patients have values that disagree."""


def add_labels(
    store: Store,
    cohort: str,
    path: Path,
    *,
    id_column: str | None,
    sheet: str | None,
    name: str | None,
    overrule: bool = False,
) -> LabelsAdded:
    table = read_table(path, sheet)
    patients = patients_by_cohort(store).get(cohort, Patients([]))
    key = table.require(id_column, remedy="Name one of those with --id.") if id_column else _find_id(table, patients)
    identifiers, kept = _choose_rows(table.texts[key], patients, path)
    if not kept:
        raise InputError(f"{path} has no patient in its {key} column. Name the right one with --id.")
    columns = {"patient": pa.array(identifiers, pa.string()).take(kept)}
    columns |= table.take(kept).others({key}, reserved={"cohort", "patient"})
    source = name or path.name + (f" [{sheet.casefold()}]" if sheet else "")
    put_sheet(store, Sheet(cohort, "labels", source, pa.table(columns), overrule))

    _warn_of_mixed_types(store, columns)

    listed = {patients.find(identifier) for at in kept if (identifier := identifiers[at])}
    disputes = Session(store).sql(
        'SELECT "column", patient, "values" FROM disputes WHERE cohort = $cohort AND list_contains(sources, $source)',
        {"cohort": cohort, "source": source},
    )
    relevant = [row for row in disputes.fetchall() if row[1] in patients.names or not patients.names]
    added = LabelsAdded(
        id_column=key,
        matched=len(listed & patients.names),
        without_row=sorted(patients.names - listed),
        not_in_cohort=sorted(listed - patients.names),
        disputed=dict(Counter(column for column, *_ in relevant)),
    )
    _report(
        added,
        source,
        cohort,
        {column: f"{patient} has {some(values, 2)}" for column, patient, values in relevant},
    )
    return added


def _warn_of_mixed_types(store: Store, columns: Collection[str]) -> None:
    """`labels` has one column of each name, so words in one table turn another's numbers into text."""
    mixed = mixed_columns(read_sheets(store, "labels"))
    for column in columns:
        if kinds := mixed.get(column.casefold()):
            where = " and ".join(f"{kind} in {sheet.source} of {sheet.cohort}" for kind, sheet in kinds.items())
            log.warning("%s holds %s, so it is text in labels. Use TRY_CAST, or rename one.", column, where)


def _patient(identifier: str, patients: Patients) -> str:
    barcode = parse_barcode(identifier)
    return barcode.patient if barcode and identifier not in patients.names else identifier


def _find_id(table: UserTable, patients: Patients) -> str:
    """A column of numbers must be named like an identifier: a row number can match patients 1, 2, 3 by chance."""

    def fit(column: str) -> tuple[int, int]:
        identifiers = {_patient(text, patients) for text in set(table.texts[column]) if text}
        matched = {patients.find(text) for text in identifiers} & patients.names
        return len(matched), sum(parse_barcode(text) is not None for text in identifiers)

    def meaning(column: str) -> tuple[str | None, ...]:
        return tuple(text and patients.find(_patient(text, patients)) for text in table.texts[column])

    def preference(column: str) -> tuple[bool, int]:
        """A sample's barcode tells which rows are of the primary tumour. Otherwise, the plainest."""
        texts = list(filter(None, table.texts[column]))
        return not any((it := parse_barcode(text)) and it.sample_type for text in texts), sum(map(len, texts))

    fits = {column: fit(column) for column in table.columns if _ID_NAME.search(column)}
    if not any(map(any, fits.values())):
        words = (column for column, values in table.columns.items() if pa.types.is_string(values.type))
        fits |= {column: score for column in words if any(score := fit(column))}
    best = [column for column in fits if fits[column] == max(fits.values())]
    if len(set(map(meaning, best))) == 1:
        return min(best, key=preference)
    if (plain := table.find("patient", "patient_id")) in best:
        return str(plain)
    raise InputError(
        f"{table.path}: it is not clear which of {some(best or table.columns, 12)} names the patient. Say with --id."
    )


def _choose_rows(texts: list[str | None], patients: Patients, path: Path) -> tuple[list[str | None], list[int]]:
    """Each row's patient, and the rows to keep: of a patient's samples, those of the most preferred type."""
    identifiers = [text and _patient(text, patients) for text in texts]
    kinds = [barcode.sample_type if text and (barcode := parse_barcode(text)) else None for text in texts]
    best: dict[str | None, str | None] = {}
    for patient, kind in zip(identifiers, kinds, strict=True):
        best[patient] = min(kind, best.get(patient, kind), key=_PREFERENCE.index)
    kept, dropped = [], Counter[str]()
    for at, (patient, kind) in enumerate(zip(identifiers, kinds, strict=True)):
        if patient is None:
            dropped["with no identifier"] += 1
        elif patient.casefold() in _SUMMARIES and patients.find(patient) not in patients.names:
            dropped["of totals"] += 1
        elif kind == "normal":
            dropped["of normal tissue"] += 1
        elif kind not in (best[patient], None):
            dropped["of a later sample than the one that is kept"] += 1
        else:
            kept.append(at)
    if dropped:
        log.info(
            "%s: left out %s.",
            path.name,
            ", ".join(f"{counted(count, 'row')} {why}" for why, count in dropped.items()),
        )
    if late := [name for name, kind in best.items() if name in patients.names and kind in _PREFERENCE[2:-1]]:
        log.warning("%s: %s have no row of a primary tumour, so a later sample's is used.", path.name, some(late))
    return identifiers, kept


def _report(added: LabelsAdded, source: str, cohort: str, examples: dict[str, str]) -> None:
    total = added.matched + len(added.without_row)
    if not total:
        log.warning("%s is stored, but %s has no slides yet. Check the cohort's name.", source, cohort)
    else:
        tell = log.info if added.matched else log.warning
        tell(
            "%s: %s of the %s of %s matched, by %s.",
            source,
            f"{added.matched:,}",
            counted(total, "patient"),
            cohort,
            added.id_column,
        )
        if added.without_row:
            tell("In the cohort, but not in the table: %s.", some(added.without_row))
        if added.not_in_cohort:
            tell("In the table, but not in the cohort: %s.", some(added.not_in_cohort))
    if added.disputed:
        lines = [
            f"  {column}: {counted(count, 'patient')} ({examples[column]})" for column, count in added.disputed.items()
        ]
        log.warning(
            "Rows disagree, so these values are NULL in labels; see the disputes relation.\n%s",
            "\n".join(lines),
        )
