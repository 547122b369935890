"""One column of several tables as one value for each patient."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from slidelake._util.iteration import grouped
from slidelake.data.tables.values import has_signs, is_only_dashes


@dataclass(frozen=True)
class Part:
    """What one table says in a column."""

    cohort: str
    source: str
    overrules: bool
    patients: np.ndarray
    """This holds the number of each row's patient within the cohort."""
    values: pa.Array


@dataclass(frozen=True)
class Dispute:
    """The rows and tables that disagree about one patient's value."""

    rows: list[int]
    """There is a row for each different value."""
    sources: list[str]


@dataclass(frozen=True)
class Merged:
    """One column of a cohort's tables. Its rows are those of all the parts, one after another."""

    values: pa.Array
    chosen: np.ndarray
    """This gives the row that holds each patient's value, or -1."""
    disputes: dict[int, Dispute]
    overruled: dict[int, int]
    """For each patient whose value was corrected, this gives a row that lost."""

    def by_patient(self) -> pa.Array:
        """Return each patient's value, or NULL if it is missing or disputed."""
        return self.values.take(pa.array(self.chosen, mask=self.chosen < 0))


def kind_of(type: pa.DataType) -> str:
    """Return `dates`, `numbers` or `text`. Booleans count as numbers."""
    if pa.types.is_date(type) or pa.types.is_timestamp(type):
        return "dates"
    is_number = pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_decimal(type)
    return "numbers" if is_number or type == pa.bool_() else "text"


def resolve_dashes(parts: Sequence[Part]) -> list[Part]:
    """Read a column of nothing but `-` as negative if another table has `+` there, or else as missing."""
    blank = [is_only_dashes(part.values) for part in parts]
    if not any(blank) or any(has_signs(part.values) for part in parts):
        return list(parts)
    return [
        replace(part, values=pa.nulls(len(part.values))) if is_blank else part
        for part, is_blank in zip(parts, blank, strict=True)
    ]


def common_type(parts: Sequence[Part]) -> pa.DataType:
    """Return a type that holds every table's values, which may be text."""
    types = {part.values.type for part in parts} - {pa.null()}
    if len(types) < 2:
        return types.pop() if types else pa.null()
    kinds = set(map(kind_of, types))
    if kinds == {"numbers"}:
        return pa.int64() if types == {pa.int64(), pa.bool_()} else pa.float64()
    return pa.timestamp("us") if kinds == {"dates"} else pa.string()


def merge(parts: Sequence[Part], type: pa.DataType, patient_count: int) -> Merged:
    """Choose each patient's value. An overruling table's wins; if the rest differ, none is chosen."""
    parts = sorted(parts, key=lambda part: part.overrules)
    columns = [_cast(part.values, type) for part in parts]
    values = pa.concat_arrays(_respelled(columns) if type == pa.string() else columns)
    patients = np.concatenate([part.patients for part in parts])
    tables = np.repeat(np.arange(len(parts)), [len(column) for column in columns])

    present = np.flatnonzero(values.is_valid())
    overruling = np.array([part.overrules for part in parts])[tables[present]]
    stands = overruling | ~np.isin(patients[present], patients[present[overruling]])
    rows = present[stands]
    beaten = present[~stands]
    chosen = np.full(patient_count, -1)
    having, first = np.unique(patients[rows], return_index=True)
    chosen[having] = rows[first]
    if len(having) == len(present):
        return Merged(values, chosen, {}, {})

    meanings = _meanings(values)
    differs = meanings != meanings[chosen[patients]]
    disputed = patients[rows[differs[rows]]]
    rivals = grouped((int(patients[row]), row) for row in rows[np.isin(patients[rows], disputed)].tolist())
    disputes = {
        patient: Dispute(
            rows=list({meanings[row]: row for row in reversed(own)}.values()),
            sources=sorted({parts[tables[row]].source for row in own}),
        )
        for patient, own in rivals.items()
    }
    chosen[disputed] = -1
    overruled = {int(patients[row]): int(row) for row in beaten[differs[beaten]] if chosen[patients[row]] >= 0}
    return Merged(values, chosen, disputes, overruled)


def _cast(values: pa.Array, type: pa.DataType) -> pa.Array:
    if values.type == type:
        return values
    if type == pa.string() and kind_of(values.type) == "text":  # such as lists, which Arrow does not write
        return pa.array([None if value is None else str(value) for value in values.to_pylist()], type)
    return values.cast(type, safe=False)


def comparable(text: str) -> str:
    """Return a form that is the same for texts that differ only in case, spacing or how accents are encoded."""
    return unicodedata.normalize("NFC", "".join(text.casefold().split()))


def _meanings(values: pa.Array) -> np.ndarray:
    """Return a number for each value. Texts that differ only in case or spacing share one."""
    encoded = (_cast(values, pa.string()) if kind_of(values.type) == "text" else values).dictionary_encode()
    numbers = encoded.indices.fill_null(0).to_numpy()
    if values.type != pa.string():
        return numbers
    known: dict[str, int] = {}
    shared = [known.setdefault(comparable(text), len(known)) for text in encoded.dictionary.to_pylist()]
    return np.array(shared)[numbers]


def _respelled(columns: list[pa.Array]) -> list[pa.Array]:
    """Spell each word as the first table that has it does, so that `STAGE II` and `Stage II` are one class.

    A table that has a word in two cases may mean two things, as `Aa` and `AA` do, and keeps them.
    """
    if len(columns) == 1:
        return columns
    spellings: dict[str, list[str]] = {}
    respelled = []
    for column in columns:
        encoded = column.dictionary_encode()
        words = {word: comparable(word) for word in encoded.dictionary.to_pylist()}
        counts = Counter(map(comparable, {"".join(word.split()) for word in words}))
        texts = []
        for word, meaning in words.items():
            known = spellings.setdefault(meaning, [])
            if not known or (counts[meaning] > 1 and word not in known):
                known.append(word)
            texts.append(word if word in known else known[0])
        respelled.append(pa.array(texts, pa.string()).take(encoded.indices))
    return respelled
