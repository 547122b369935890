"""Which of the patients that a query gives can be studied. Studies and the queries that describe them both ask here."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from slidelake._util.console import log
from slidelake.data.sql.syntax import mentions, quoted
from slidelake.errors import InputError, counted, some

if TYPE_CHECKING:
    import duckdb

    from slidelake.data.sql.session import Session

PatientKey = tuple[str, str]
"""A patient is known by their cohort and their name."""

_MOST_READINGS = 64


@dataclass(frozen=True)
class Selection:
    """The patients of a query who can be studied, and those left out, by reason."""

    rows: pa.Table
    """There is one for each patient who has slides and no dispute that bears on the query."""
    left_out: dict[str, list[PatientKey]]
    starred: set[str]
    """These are the columns of `labels` that the query passes on only with `*`, in lower case."""


def patient_keys(rows: pa.Table) -> list[PatientKey]:
    """Return the cohort and patient of each row."""
    return list(zip(rows["cohort"].to_pylist(), rows["patient"].to_pylist(), strict=True))


def select_patients(session: Session, sql: str, columns: Sequence[str], group: str | None = None) -> Selection:
    """Run a query for cohort, patient and those of `columns` and `group` that it gives. They are in lower case.

    Groups may come from the slides instead, so a dispute in `group` counts only if the query names that column.
    """
    result = _distinct_rows(session.sql(sql), list(dict.fromkeys(filter(None, [*columns, group]))))
    with session.labels.watching() as read:
        rows = session.table(result)
    patients = patient_keys(rows)
    if twice := [patient for (_, patient), count in Counter(patients).items() if count > 1]:
        raise InputError(f"it gives {some(twice)} several rows that disagree. Give each patient one")

    use = session.label_use(sql)
    # DuckDB reads only the columns that bear on the result, except under DISTINCT * and the like.
    named = use.names | {name.casefold() for name in columns}
    used = sorted(name for name in read if use.indirect or name.casefold() in named)
    with_slides = _with_slides(session, "true")
    disputes: dict[PatientKey, list[tuple[str, int]]] = {}
    for row in session.labels.shown.disputes(used).to_pylist():
        if (patient := (row["cohort"], row["patient"])) in with_slides:
            disputes.setdefault(patient, []).append((row["column"], len(row["values"])))

    left_out: dict[str, list[PatientKey]] = {}
    for patient in patients:
        if patient not in with_slides:
            left_out.setdefault("no slides", []).append(patient)
    # NULL alone would not do: CASE and coalesce turn it into a value, and WHERE drops its row uncounted.
    for patient in sorted(_could_be_given(session, result, set(patients), disputes)):
        left_out.setdefault(f"{disputes[patient][0][0]} is disputed", []).append(patient)
    kept = pa.array([patient in with_slides and patient not in disputes for patient in patients], pa.bool_())
    return Selection(rows.filter(kept), left_out, {name.lower() for name in read if name.casefold() not in use.names})


def _distinct_rows(result: duckdb.DuckDBPyRelation, columns: list[str]) -> duckdb.DuckDBPyRelation:
    # DuckDB ignores the case of ASCII letters only. Of two columns with one name, it takes the first.
    given = {name.lower(): name for name in reversed(result.columns)}
    if not {"cohort", "patient"} <= given.keys():
        raise InputError(f"it gives {some(result.columns, 10)}, but cohort and patient are needed. Select them")
    others = [
        f"{quoted(given[name])} AS {quoted(name)}" for name in columns if name in given.keys() - {"cohort", "patient"}
    ]
    distinct = result.select(", ".join(["cohort::TEXT AS cohort", "patient::TEXT AS patient", *others])).distinct()
    return distinct.filter("patient IS NOT NULL").order("cohort, patient")


def _with_slides(session: Session, condition: str) -> set[PatientKey]:
    return set(patient_keys(session.table(session.sql(f"SELECT cohort, patient FROM slides WHERE {condition}"))))


def _could_be_given(
    session: Session,
    result: duckdb.DuckDBPyRelation,
    given: set[PatientKey],
    disputes: dict[PatientKey, list[tuple[str, int]]],
) -> set[PatientKey]:
    """Return the patients in dispute whom the query gives, or would give with some choice of their values."""
    absent = disputes.keys() - given
    readings = max((math.prod(values for _, values in disputes[patient]) for patient in absent), default=0)
    for reading in range(min(readings, _MOST_READINGS)):
        # The query may fail on a value that it never sees otherwise, as a cast does.
        with suppress(InputError), session.labels.watching(reading=reading):
            absent -= set(patient_keys(session.table(result)))
    return disputes.keys() - absent


def usable_patients(session: Session, sql: str, slides: str) -> pa.Table:
    """Return the rows of a query that a study would train on, if its condition on slides were `slides`."""
    result = session.sql(sql)
    given = {name.lower() for name in result.columns}
    if "target" not in given:
        raise InputError(f"patients gives {some(result.columns, 10)}, but no target. Write `... AS target`.")
    chosen = f"excluded IS NULL AND ({slides}\n)"
    if not {"cohort", "patient"} <= given:  # so its rows can be narrowed only where they come from
        with session.labels.watching(only=_with_slides(session, chosen) if mentions(sql, "labels") else None):
            return session.table(result.filter("target IS NOT NULL"))

    try:
        selection = select_patients(session, sql, ["target"])
    except InputError as error:
        raise InputError(f"patients: {str(error).rstrip('.')}.") from None
    with_chosen = _with_slides(session, chosen)
    rows = selection.rows.filter(pa.array([key in with_chosen for key in patient_keys(selection.rows)], pa.bool_()))
    usable = rows.filter(~pc.is_null(pc.field("target"), nan_is_null=True))
    counts = {why: len(patients) for why, patients in selection.left_out.items()}
    counts["no target"] = len(rows) - len(usable)
    counts["every slide is excluded, or fails the `slides` condition"] = len(selection.rows) - len(rows)
    if left_out := ", ".join(f"{count:,} ({why})" for why, count in counts.items() if count):
        log.info("%s can be studied. The others were left out: %s.", counted(len(usable), "patient"), left_out)
    return usable
