"""Registering slide files, and noticing when they move or change."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from slidelake._util import remote
from slidelake._util.console import log
from slidelake._util.iteration import grouped
from slidelake.data.ingest.listing import list_slides
from slidelake.data.ingest.manifest import Listing, store_own_columns
from slidelake.data.ingest.slide_files import (
    THREADS,
    enter_whole_digests,
    inspect_slides,
    is_untouched,
    may_hide_edit,
    same_content,
    still_holds,
    with_file,
)
from slidelake.data.ingest.slide_table import Intake, SlideRow, change_slides, read_slides
from slidelake.data.store.identity import Naming
from slidelake.data.store.store import Store
from slidelake.errors import InputError, SlideError, counted, itemised, refuse, some, unknown
from slidelake.slides import scale
from slidelake.slides.names import slide_name

_CHANGED = "changed (to be embedded again)"


def add_slides(
    store: Store,
    cohort: str,
    paths: Sequence[str | os.PathLike[str]],
    *,
    patient_regex: str | None = None,
    mpp: float | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    replace: bool = False,
    read_whole: bool = False,
) -> dict[str, int]:
    """Register slide files, and count them by outcome. `read_whole` hashes those with no whole digest yet."""
    if mpp is not None and not scale.FINEST_MPP <= mpp <= scale.COARSEST_MPP:
        raise InputError(
            f"--mpp {mpp:g} is not the scale of any scanner. Give µm per pixel: about 0.25 at 40×, or 0.5 at 20×."
        )
    intake = Intake(store, cohort, Naming(patient_regex, replace=replace, refine=True))
    listed, unlocated = list_slides(paths, pictures=mpp is not None, sheet=sheet, encoding=encoding)
    listings = [listing for listing in listed if not intake.is_purged(slide_name(listing.file), listing.patient)]
    known = read_slides(store, cohort).values()
    files, unreadable = inspect_slides(listings, mpp, known, read_whole=read_whole)
    opened = [(listing, files[listing.file]) for listing in listings if listing.file in files]
    registrar = _Registrar(intake, opened, known, _embedded_slides(store, cohort) if known else set(), replace)
    if files:
        change_slides(store, cohort, registrar.enter)
    own = {registrar.rows[row.file]["slide"]: row.own for row in listings if row.own and row.file in registrar.rows}
    store_own_columns(store, cohort, own)

    counts = Counter(registrar.changes.values())
    if counts:
        patients = len({row["patient"] for row in store.slides(cohort)})
        summary = ", ".join(f"{count:,} {change}" for change, count in counts.items())
        log.info("Slides: %s. %s has %s.", summary, cohort, counted(patients, "patient"))
    fresh = [row for row in registrar.rows.values() if registrar.changes[row["slide"]] in ("added", _CHANGED)]
    _report_images(fresh)
    if fresh:
        _report_odd_scales(cohort, store.slides(cohort))
    _report_changes([slide for slide, change in registrar.changes.items() if change == _CHANGED], registrar.unproven)
    if mpp and (overruled := sum(row["mpp_source"] != "option" and row["mpp"] != mpp for row in files.values())):
        log.warning(
            "--mpp was not used for %s of known scale. To correct a scale, give it in a manifest's mpp column.",
            counted(overruled, "slide"),
        )
    counts["purged"] = len(listed) - len(listings)
    intake.report(registrar.changes, counts["purged"])
    failures = unlocated | unreadable | registrar.failures
    refuse(failures, total=len(listed) + len(unlocated), what="slides were refused")
    return dict(+counts)


def _embedded_slides(store: Store, cohort: str) -> set[str]:
    extractors = (extractor for extractor in store.extractors().values() if not extractor.imported)
    return {slide for extractor in extractors for own, slide in store.contents(extractor).current if own == cohort}


def _report_images(slides: Sequence[SlideRow]) -> None:
    if by_note := grouped((slide["how_read"], slide["slide"]) for slide in slides if slide["how_read"]):
        lines = [f"{some(names, 3)}: {note}." for note, names in by_note.items()]
        log.warning("%s", itemised("These files are read as follows (see `how_read` in `slides`):", lines))


def _report_odd_scales(cohort: str, slides: Sequence[SlideRow]) -> None:
    mpps = {slide["slide"]: slide["mpp"] for slide in slides if slide["uri"] and not slide["excluded"]}
    usual, odd = scale.far_from_others(mpps) if mpps else (0.0, [])
    if odd:
        log.warning(
            "The usual scale in %s is %.3g µm/px, and these slides are far from it: %s. "
            "If a scale is wrong, give the right one in a manifest's mpp column.",
            cohort,
            usual,
            some(f"{slide} ({mpps[slide]:.3g})" for slide in odd),
        )


def _report_changes(changed: Sequence[str], unproven: Collection[str]) -> None:
    if certain := [slide for slide in changed if slide not in unproven]:
        log.warning("The contents, scale or reading of these slides have changed: %s.", some(certain))
    if doubtful := [slide for slide in changed if slide in unproven]:
        log.warning(
            "The lake has no hash to show that these slides were only touched or copied, so their vectors are out of "
            "date: %s. `add-slides --read-whole` protects the slides whose files are still as they were.",
            some(doubtful),
        )


@dataclass
class _Registrar:
    """Enters files in a cohort's rows: each as a new slide, as a known one, or not at all."""

    _intake: Intake
    _files: Sequence[tuple[Listing, SlideRow]]
    _known: Collection[SlideRow]
    _embedded: Collection[str]
    _replace: bool

    def __post_init__(self) -> None:
        self._begin({})

    def _begin(self, slides: dict[str, SlideRow]) -> None:
        self.rows: dict[str, SlideRow] = {}  # by file
        self.changes: dict[str, str] = {}  # by slide
        self.failures: dict[str, str] = {}
        self.unproven: set[str] = set()
        self._slides = slides
        self._by_uri = {row["uri"]: name for name, row in slides.items()}
        self._by_digest = grouped((row["digest"], name) for name, row in slides.items())

    def enter(self, slides: dict[str, SlideRow]) -> None:
        enter_whole_digests(slides, self._known)
        self._begin(slides)
        # Files that the cohort has go first, so that their copies and namesakes are the ones refused.
        for listing, file in sorted(self._files, key=lambda pair: pair[0].file not in self._by_uri):
            try:
                self._enter(listing, file)
            except (SlideError, OSError) as error:
                self.failures[listing.file] = str(error)

    def _enter(self, listing: Listing, file: SlideRow) -> None:
        name = slide_name(listing.file)
        old, same = self._earlier(name, file)
        is_that_file = bool(old and same and (old["uri"] == listing.file or not remote.exists(old["uri"])))
        new = with_file(self._intake.row(name, listing, old, same_content=is_that_file), file, same=same)
        self._slides[new["slide"]] = self.rows[listing.file] = new
        self._by_digest.setdefault(new["digest"], []).append(new["slide"])
        if old and may_hide_edit(file, old) and old["mpp"] == new["mpp"]:
            self.unproven.add(new["slide"])
            if new["slide"] not in self._embedded:  # the doubt costs nothing, so it is no change to report
                old = old | {"revision": new["revision"]}
        self.changes[new["slide"]] = _change(old, new)

    def _earlier(self, name: str, file: SlideRow) -> tuple[SlideRow | None, bool]:
        """Find the row that a file already has, by its place, content or name, and whether its content is the same."""
        in_place = file["uri"] in self._by_uri
        namesake = self._slides.get(self._by_uri.get(file["uri"], name))
        if namesake and same_content(file, namesake):
            if namesake["slide"] in self.changes:
                raise _copy_of(namesake)
            return namesake, True
        alike = (self._slides[slide] for slide in self._by_digest.get(file["digest"], []))
        if twin := next((row for row in alike if same_content(file, row)), None):
            if still_holds(twin):
                raise _copy_of(twin)
            if not remote.exists(twin["uri"]):  # else the files have swapped names, and each slide is changed
                if in_place:
                    raise SlideError(f"it now holds the slide {twin['slide']}. Remove one of the two, and add it again")
                return twin, True
        if namesake and namesake["uri"] and not in_place:
            clash = f"another slide, {namesake['uri']}, has the same name. Rename one, or use another cohort"
            if namesake["slide"] in self.changes:
                raise SlideError(clash)
            if not self._replace:
                raise SlideError(f"{clash}. If this is to take its place, give --replace")
        return namesake, False


def _copy_of(row: SlideRow) -> SlideError:
    return SlideError(f"it is a copy of {row['uri']}, and copies could fall on both sides of a split. Add only one")


def _change(old: SlideRow | None, new: SlideRow) -> str:
    if old is None or old["uri"] is None:
        return "added"
    if old["revision"] != new["revision"]:
        return _CHANGED
    if old["uri"] != new["uri"]:
        return "moved"
    return "unchanged" if old | {key: new[key] for key in ("stamp", "whole_digest", "how_read")} == new else "updated"


def refresh_slides(store: Store, cohort: str, slides: Sequence[SlideRow]) -> dict[str, str]:
    """Enter the changes of files that were written to since they were added, and return why any fail.

    Local files that release 0.1 added are opened too, once, to find those whose pixels it read wrongly.
    """

    def is_touched(row: SlideRow) -> bool:  # one that is gone may have been archived, and its vectors stand
        unrecorded = row["how_read"] is None and not remote.is_remote(row["uri"])
        return (unrecorded or not is_untouched(row)) and remote.exists(row["uri"])

    with ThreadPoolExecutor(THREADS) as pool:
        touched = [row for row, changed in zip(slides, pool.map(is_touched, slides), strict=True) if changed]
    files, failures = inspect_slides([Listing(row["uri"]) for row in touched], None, touched)

    changed: set[str] = set()

    def enter(stored: dict[str, SlideRow]) -> None:
        for name, old in stored.items():
            if file := files.get(old["uri"]):
                stored[name] = with_file(old, file, same=same_content(file, old))
                if stored[name]["revision"] != old["revision"]:
                    changed.add(name)

    if files:
        embedded = _embedded_slides(store, cohort)
        change_slides(store, cohort, enter)
        unproven = {row["slide"] for row in touched if row["uri"] in files and may_hide_edit(files[row["uri"]], row)}
        _report_images([row for name, row in read_slides(store, cohort).items() if name in changed])
        _report_changes(sorted(changed & embedded), unproven)
    return {row["uri"]: _cause(row, failures[row["uri"]]) for row in touched if row["uri"] in failures}


def _cause(row: SlideRow, refusal: str) -> str:
    why_now = "an earlier release accepted it, but" if is_untouched(row) else "it has changed, and"
    return f"{why_now} {refusal.replace('--mpp', '`add-slides --mpp`')}"


def exclude_slides(store: Store, cohort: str, names: Sequence[str], reason: str | None) -> None:
    """Keep slides out of embedding and of bags or, with no `reason`, let them back in."""
    store.slides(cohort)

    def mark(slides: dict[str, SlideRow]) -> None:
        for name in names:
            if not (row := slides.get(name) or slides.get(slide_name(name))):
                raise unknown("slide", name, slides)
            row["excluded"] = reason

    change_slides(store, cohort, mark)
