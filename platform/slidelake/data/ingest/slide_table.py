"""Entering slides in the `slides` table, whether they come as images or as another tool's vectors."""

from collections.abc import Callable, Collection
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from slidelake._util.console import log
from slidelake.data.ingest.manifest import Listing
from slidelake.data.store.history import change_slide_table, current_slides, unused_vectors
from slidelake.data.store.identity import Naming, Patients, from_name
from slidelake.data.store.purged import Purged
from slidelake.data.store.schemas import SLIDES
from slidelake.data.store.store import Store
from slidelake.data.store.user_tables import read_identifiers
from slidelake.errors import InputError, counted, some
from slidelake.slides.files import printable
from slidelake.slides.names import parse_barcode, read_sample_type

SlideRow = dict[str, Any]

_OWN_PATIENT = (
    "No patient was given for {count}, so each is taken as its own patient. If a patient has several, they can fall "
    "on both sides of a split: run this again with a manifest, or with --patient-regex (import needs --replace too)."
)
_REASSIGNED = "Gave {count} to another patient: {examples}."
_KEPT = "Kept the patient of {count}, for which --patient-regex finds another: {examples}. --replace reassigns them."
_CPTAC_NORMAL = "By CPTAC's numbering, took {count} for normal tissue, which bags leave out: {examples}."
_CPTAC_UNSURE = (
    "CPTAC's names do not tell tumour from normal tissue for certain ({count}). "
    "Give TCIA's table of slides, which has Specimen_Type, as the manifest."
)


def require_cohort_name(cohort: str) -> None:
    """Refuse a cohort's name that is blank, or is not UTF-8."""
    if not cohort.strip():
        raise InputError("Give the cohort a name.")
    if printable(cohort) != cohort:
        raise InputError(f"The cohort's name, {printable(cohort)}, is not UTF-8. Choose another.")


def read_slides(store: Store, cohort: str) -> dict[str, SlideRow]:
    """Read a cohort's rows, by slide name. The cohort need not exist."""
    return {row["slide"]: row for row in store["slides"].read(where=pc.field("cohort") == cohort).to_pylist()}


def change_slides(store: Store, cohort: str, edit: Callable[[dict[str, SlideRow]], None]) -> None:
    """Let `edit` change a cohort's rows, by slide name, in place. It runs again if another writer won."""
    table = store["slides"]
    own = pc.field("cohort") == cohort

    def apply(rows: pa.Table) -> pa.Table:
        slides = {row["slide"]: row for row in rows.filter(own).to_pylist()}
        edit(slides)
        edited = table.rows(row | {"cohort": cohort} for row in slides.values())
        return pa.concat_tables([rows.filter(~own), edited]).sort_by([("cohort", "ascending"), ("slide", "ascending")])

    change_slide_table(store, apply)


class Intake:
    """Makes slides' rows from what one command says of them, and then reports what the user should know."""

    def __init__(self, store: Store, cohort: str, naming: Naming) -> None:
        require_cohort_name(cohort)
        self._cohort = cohort
        self._naming = naming
        self._purged = Purged(store, cohort)
        self._store = store
        self._notes: dict[str, dict[str, str]] = {}

    def is_purged(self, slide: str, listed: str | None, written: str | None = None) -> bool:
        """Return whether a slide was purged, or the patient that a manifest, pattern or file gives it."""
        barcode = parse_barcode(slide)
        patients = {self._naming.given(slide, listed) if listed else self._naming.found(slide), written} - {None}
        patients |= {barcode.patient} if barcode else set()
        return any(self._purged.has_slide(slide, patient or slide) for patient in patients or {slide})

    def row(
        self, name: str, listing: Listing, known: SlideRow | None, *, same_content: bool, written: str | None = None
    ) -> SlideRow:
        """Make the row of the file called `name`. A `known` slide keeps its name, and all that is not listed."""
        named = from_name(known["slide"] if known else name)
        earlier = {key: value for key, value in (known or {}).items() if value is not None}
        described = listing.described or {}
        row: SlideRow = dict.fromkeys(SLIDES.names) | named | earlier | described | {"cohort": self._cohort}
        if named.get("sample_type") == "normal" and not read_sample_type(row["sample_type"]):
            row["sample_type"] = "normal"  # a word such as `FFPE` does not make it a tumour
        if known:
            row["patient"] = self._naming.of_known(known, name, listing.patient, written, same_content=same_content)
        else:
            row["patient"] = self._naming.of_new(name, listing.patient, written)
        self._notes[row["slide"]] = self._patient_notes(name, row, listing, known, written)
        if "sample_type" not in earlier | described:
            self._notes[row["slide"]] |= _cptac_notes(row)
        return row

    def _patient_notes(
        self, name: str, row: SlideRow, listing: Listing, known: SlideRow | None, written: str | None
    ) -> dict[str, str]:
        if not known:
            unnamed = not self._naming.given(name, listing.patient, written) and not parse_barcode(name)
            return {_OWN_PATIENT: name} if unnamed else {}
        if row["patient"] != known["patient"]:
            return {_REASSIGNED: f"{row['slide']} from {known['patient']} to {row['patient']}"}
        if not listing.patient and (found := self._naming.found(name)) and found != row["patient"]:
            return {_KEPT: f"{row['slide']} is {row['patient']}'s and not {found}'s"}
        return {}

    def report(self, entered: Collection[str], purged: int) -> None:
        """Warn of what was assumed about the `entered` slides, and of how many were skipped as purged."""
        self._purged.report(purged, "slide")
        notes = [self._notes[slide] for slide in entered]
        for note in (_REASSIGNED, _KEPT, _OWN_PATIENT, _CPTAC_NORMAL, _CPTAC_UNSURE):
            if examples := [own[note] for own in notes if note in own]:
                noun = "new slide" if note == _OWN_PATIENT else "slide"
                log.warning("%s", note.format(count=counted(len(examples), noun), examples=some(examples, 3)))
        if entered:
            _warn_of_ambiguous_labels(self._store, self._cohort)


def _warn_of_ambiguous_labels(store: Store, cohort: str) -> None:
    """Warn of label tables that were added before the slides which make them ambiguous."""
    patients = Patients(read_slides(store, cohort).values())
    for table in read_identifiers(store):
        undecided = table.cohort == cohort and table.keyed_by in ("either", None)
        if undecided and (ambiguous := patients.ambiguous(table.rows[0].to_pylist())):
            log.warning(
                "%s of %s could name a patient or another's slide: %s. Add it again, with that column named "
                "`patient` or `slide`.",
                counted(len(ambiguous), "row"),
                table.source,
                some(ambiguous),
            )


def _cptac_notes(row: SlideRow) -> dict[str, str]:
    barcode = parse_barcode(row["slide"])
    if not barcode or barcode.patient.startswith("TCGA"):
        return {}
    return {_CPTAC_UNSURE: row["slide"]} | ({_CPTAC_NORMAL: row["slide"]} if barcode.sample_type else {})


def recover_slides(store: Store) -> int:
    """List again the slides that have vectors but no row, under their vectors' patient, and count them."""
    listed = {(state.cohort, state.slide) for state in current_slides(store)}
    lost: dict[str, dict[str, SlideRow]] = {}
    for extractor in store.extractors().values():
        for entry in unused_vectors(store, extractor).orphans:
            if entry.key not in listed:
                row = lost.setdefault(entry.cohort, {}).setdefault(entry.slide, from_name(entry.slide))
                row["patient"] = entry.patient
                if not extractor.imported:
                    row["revision"] = entry.revision
    if count := sum(_enter(store, cohort, list(rows.values())) for cohort, rows in lost.items()):
        log.warning(
            "Recovered %s. Vectors do not record a slide's file, scale, exclusion or what a manifest said of it: "
            "give those again with add-slides, import and exclude.",
            counted(count, "slide"),
        )
    else:
        log.info("There is nothing to recover.")
    return count


def _enter(store: Store, cohort: str, rows: list[SlideRow]) -> int:
    purged = Purged(store, cohort)
    admitted = [row for row in rows if not purged.has_slide(row["slide"], row["patient"])]
    purged.report(len(rows) - len(admitted), "slide")

    def enter(slides: dict[str, SlideRow]) -> None:
        for row in admitted:
            slides.setdefault(row["slide"], row)

    change_slides(store, cohort, enter)
    return len(admitted)
