"""Entering slides in the `slides` table, whether they come as images or as another tool's vectors."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from slidelake.console import log
from slidelake.errors import InputError, SlideError, counted
from slidelake.slides.names import parse_barcode
from slidelake.store.store import Store

SlideRow = dict[str, Any]


class Naming:
    """Who a slide belongs to: as a table says, or else as a pattern finds in its name."""

    def __init__(self, pattern: str | None) -> None:
        try:
            self._pattern = re.compile(pattern) if pattern else None
        except re.error as error:
            raise InputError(f"--patient-regex {pattern!r} is not a regular expression: {error}.") from None

    def stated(self, slide: str, patient: str | None = None) -> SlideRow:
        """The slide's name and, if the user has said it, its patient."""
        if patient:
            barcode = parse_barcode(patient)
            return {"slide": slide, "patient": barcode.patient if barcode else patient}
        if not self._pattern:
            return {"slide": slide}
        found = self._pattern.search(slide)
        group = "patient" if "patient" in self._pattern.groupindex else min(1, self._pattern.groups)
        if not found or not found[group]:
            raise SlideError(f"its name does not match --patient-regex {self._pattern.pattern!r}. Widen that")
        return {"slide": slide, "patient": found[group]}


def change_slides(store: Store, cohort: str, edit: Callable[[dict[str, SlideRow]], None]) -> None:
    """Let `edit` change a cohort's rows, by slide name, in place. It runs again if another writer won."""
    if not cohort.strip():
        raise InputError("Give the cohort a name.")
    table, own = store["slides"], pc.field("cohort") == cohort

    def apply(rows: pa.Table) -> pa.Table:
        slides = {row["slide"]: row for row in rows.filter(own).to_pylist()}
        edit(slides)
        edited = table.rows(row | {"cohort": cohort} for row in slides.values())
        return pa.concat_tables([rows.filter(~own), edited]).sort_by([("cohort", "ascending"), ("slide", "ascending")])

    table.change(apply)
    store.follow_patients()


def from_name(slide: str) -> SlideRow:
    """A new slide's row, before the user's word is laid over it."""
    barcode = parse_barcode(slide)
    return {"slide": slide, "patient": slide} | (vars(barcode) if barcode else {})


def warn_of_own_patients(rows: Iterable[SlideRow]) -> None:
    if count := sum("patient" not in row and not parse_barcode(row["slide"]) for row in rows):
        log.warning(
            "No patient was given for %s, so each is taken as its own patient. If a patient has several, say so "
            "with --patient-regex or a manifest, or they can fall on both sides of a split.",
            counted(count, "new slide"),
        )
