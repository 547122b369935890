"""Listing slides again whose vectors are in the lake, but which the `slides` table has lost."""

from slidelake._util.console import log
from slidelake.data.ingest.slide_table import SlideRow, change_slides
from slidelake.data.store.history import current_slides, unused_vectors
from slidelake.data.store.identity import from_name
from slidelake.data.store.purged import Purged
from slidelake.data.store.store import Store
from slidelake.errors import counted


def recover_slides(store: Store) -> int:
    """Each gets the patient that its vectors name. Returns how many there were."""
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
