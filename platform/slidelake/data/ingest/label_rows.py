"""Which column of a label table names the patient, and which of its rows count."""

import re
from collections import Counter
from dataclasses import dataclass

import pyarrow as pa

from slidelake._util.console import log
from slidelake.data.store.identity import KeyedBy, Lookup, Patients, is_summary, without_decimals
from slidelake.data.store.purged import Purged
from slidelake.data.tables.reader import UserTable
from slidelake.errors import InputError, counted, some
from slidelake.slides.names import parse_barcode

_ID_NAME = re.compile(r"patient|case|subject|participant|submitter|barcode|sample|slide|(^|[\W_])p?id$", re.IGNORECASE)
_PREFERENCE = ("primary", None, "recurrent", "metastatic", "other", "normal")


@dataclass(frozen=True)
class IdColumn:
    """A column of identifiers, and the patient that each one means."""

    name: str
    keyed_by: KeyedBy
    identifiers: list[str | None]
    patients: list[str | None]
    matches: list[str | None]
    """This gives each row's patient, if the cohort has them."""

    @property
    def fit(self) -> tuple[int, int]:
        """How many of the cohort's patients it names, and how many patients' barcodes it holds."""
        barcodes = {barcode.patient for text in set(self.identifiers) if text and (barcode := parse_barcode(text))}
        return len(set(self.matches) - {None}), len(barcodes)

    def contradicts(self, other: "IdColumn") -> bool:
        """Return whether the two columns give any row to different patients of the cohort."""
        return any(one and two and one != two for one, two in zip(self.matches, other.matches, strict=True))


def choose_id_column(table: UserTable, patients: Patients, name: str | None) -> IdColumn:
    """Read the named column as identifiers, or find the one that names the cohort's patients best."""
    if name:
        column = _read_column(table, table.require(name, remedy="Name one of those with --id."), patients)
    else:
        column = _find_column(table, patients)
    if column.keyed_by == "either" and (ambiguous := patients.ambiguous(filter(None, column.identifiers))):
        raise InputError(
            f"{table.path}: {column.name} could name patients or slides, and {ambiguous[0]} is both a patient and "
            "another's slide. Rename the column `patient` or `slide`."
        )
    return column


def _read_column(table: UserTable, name: str, patients: Patients) -> IdColumn:
    shown = _as_column(name, without_decimals(table.texts(name)), patients)
    if any(shown.matches) or not pa.types.is_integer(table.columns[name].type):
        return shown
    # A workbook may show the number 1 as `001`, and the slides may be named either way.
    numbers = _as_column(name, table.columns[name].cast(pa.string()).to_pylist(), patients)
    return numbers if any(numbers.matches) else shown


def _as_column(name: str, identifiers: list[str | None], patients: Patients) -> IdColumn:
    present = [text for text in identifiers if text]
    keyed_by = patients.keyed_by(name, present)
    meanings = dict(zip(present, patients.of_column(present, keyed_by), strict=True))
    meant = [meanings[text] if text else None for text in identifiers]
    return IdColumn(name, keyed_by, identifiers, meant, [text if text in patients.names else None for text in meant])


def _find_column(table: UserTable, patients: Patients) -> IdColumn:
    """Find the column that fits best. One of numbers must be named like an identifier, or it may count rows."""
    columns = [_read_column(table, name, patients) for name in table.columns if _ID_NAME.search(name)]
    if not any(any(column.fit) for column in columns):
        words = (name for name, values in table.columns.items() if pa.types.is_string(values.type))
        columns += [column for name in words if any((column := _read_column(table, name, patients)).fit)]
    fits = {column.name: column.fit for column in columns}
    best = [column for column in columns if fits[column.name] == max(fits.values())]
    of_patients = [column for column in columns if column.keyed_by == "patient"]
    matched = any(any(column.matches) for column in best)
    if len({tuple(column.matches if matched else column.patients) for column in best}) == 1:
        chosen = min(best, key=_preference)
        if chosen in of_patients or not (rivals := [other for other in of_patients if other.contradicts(chosen)]):
            return chosen
        best += rivals
    elif plain := [column for column in best if column.name == table.find("patient", "patient_id", "case_id")]:
        return plain[0]
    names = [column.name for column in best] or table.columns
    raise InputError(f"{table.path}: it is not clear which of {some(names, 12)} names the patient. Say with --id.")


def _preference(column: IdColumn) -> tuple[bool, bool, int]:
    """Rank first a column of samples' barcodes, which tell the primary tumour, and then the plainest."""
    texts = list(filter(None, column.identifiers))
    tells_samples = any((barcode := parse_barcode(text)) and barcode.sample_type for text in texts)
    return not tells_samples, column.keyed_by != "patient", sum(map(len, texts))


def purged_rows(column: IdColumn, patients: Patients, purged: Purged) -> set[int]:
    """Return the positions of the rows that name a purged patient or slide."""

    def is_purged(identifier: str, patient: str | None) -> bool:
        as_slide = column.keyed_by != "patient" and purged.has_file(identifier)
        if patient in patients.names:
            as_patient = column.keyed_by != "slide" and purged.has_exactly(("patient", identifier))
            return patient != identifier and (as_slide or as_patient)
        if identifier.isdigit() and column.keyed_by != "either":  # slide 1 is not patient 1
            return (column.keyed_by, identifier) in purged
        return as_slide or purged.has_identifier(identifier) or ("patient", patient or identifier) in purged

    rows = enumerate(zip(column.identifiers, column.patients, strict=True))
    return {index for index, (identifier, patient) in rows if identifier and is_purged(identifier, patient)}


def choose_rows(column: IdColumn, patients: Patients, sample_types: Lookup, skipped: set[int], file: str) -> list[int]:
    """Return the rows to keep, and log the others. Of a patient's samples, the most preferred type is kept."""

    def sample_type(identifier: str | None) -> str | None:
        if not identifier or not (barcode := parse_barcode(identifier)) or not barcode.sample_type:
            return None
        kind = sample_types.get(identifier) or barcode.sample_type  # a manifest may have corrected the name
        return kind if kind in _PREFERENCE else None

    rows = enumerate(zip(column.identifiers, column.patients, strict=True))
    samples = [(index, text, patient, sample_type(text)) for index, (text, patient) in rows if index not in skipped]
    best: dict[str | None, str | None] = {}
    for _, _, patient, kind in samples:
        best[patient] = min(kind, best.get(patient, kind), key=_PREFERENCE.index)
    kept = []
    dropped = Counter[str]()
    for index, identifier, patient, kind in samples:
        if identifier is None:
            dropped["with no identifier"] += 1
        elif is_summary(identifier) and patient not in patients.names:
            dropped["of totals"] += 1
        elif kind == "normal":
            dropped["of normal tissue"] += 1
        elif kind not in (best[patient], None):
            dropped["of a later sample than the one that is kept"] += 1
        else:
            kept.append(index)
    if dropped:
        log.info("%s: left out %s.", file, ", ".join(f"{counted(rows, 'row')} {why}" for why, rows in dropped.items()))
    if late := [name for name, kind in best.items() if name in patients.names and kind in _PREFERENCE[2:-1]]:
        log.warning("%s: there is no row of a primary tumour for %s, so a later sample's is used.", file, some(late))
    return kept
