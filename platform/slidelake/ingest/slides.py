"""Registering slide files, and noticing when they move or change."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slidelake import remote
from slidelake.console import log, progress
from slidelake.errors import InputError, SlideError, counted, refuse, unknown
from slidelake.ingest.catalogue import Naming, SlideRow, change_slides, from_name, warn_of_own_patients
from slidelake.ingest.manifest import Listing, list_slides, store_own_columns
from slidelake.slides import files, scale
from slidelake.store.store import Store, revision_of

_THREADS = 8


def add_slides(
    store: Store,
    cohort: str,
    paths: Sequence[str | os.PathLike[str]],
    *,
    patient_regex: str | None = None,
    mpp: float | None = None,
    sheet: str | None = None,
) -> dict[str, int]:
    """Count the slides that were added, changed, moved and unchanged."""
    listings = list_slides(paths, mpp=mpp, sheet=sheet)
    known = {row["slide"]: row for row in store["slides"].read().to_pylist() if row["cohort"] == cohort}
    rows, failures = inspect_slides(listings, Naming(patient_regex), mpp, known)
    counts: Counter[str] = Counter()
    names: dict[str, str] = {}  # by file: a renamed one keeps the name that it had

    def enter(slides: dict[str, SlideRow]) -> None:
        counts.clear()
        by_digest, by_uri = _by("digest", slides.values()), _by("uri", slides.values())
        for row in rows:
            try:
                old = _earlier(row, by_uri.get(row["uri"]) or slides.get(row["slide"]), by_digest.get(row["digest"]))
            except SlideError as error:
                failures[row["uri"]] = str(error)
                continue
            new = (old or from_name(row["slide"])) | row | {"slide": (old or row)["slide"]}
            new["revision"] = revision_of(cohort, new["slide"], new["digest"], new["mpp"])
            counts[_change(old, new)] += 1
            slides[new["slide"]] = by_digest[new["digest"]] = new
            names[new["uri"]] = new["slide"]

    if rows:
        change_slides(store, cohort, enter)
    own = {names[it.file]: it.own for it in listings if it.own is not None and it.file in names}
    store_own_columns(store, cohort, own)
    if names:
        patients = len({row["patient"] for row in store.slides(cohort)})
        summary = ", ".join(f"{count:,} {change}" for change, count in counts.items())
        log.info("Slides: %s. %s has %s.", summary, cohort, counted(patients, "patient"))
    if overruled := sum(mpp is not None and row["mpp_source"] != "option" and row["mpp"] != mpp for row in rows):
        log.warning(
            "--mpp was not used for %s of known scale. To correct a scale, give it in a manifest's mpp column.",
            counted(overruled, "slide"),
        )
    warn_of_own_patients(row for row in rows if row["uri"] in names and names[row["uri"]] not in known)
    refuse(failures, total=len(listings), what="slides were refused")
    return dict(counts)


def refresh_slides(store: Store, cohort: str, slides: Sequence[SlideRow]) -> dict[str, str]:
    """Enter the changes of files that were written to since they were added. Returns those that fail."""
    with ThreadPoolExecutor(_THREADS) as pool:
        touched = [row for row, same in zip(slides, pool.map(_untouched, slides), strict=True) if not same]
    known = _by("uri", touched)
    rows, failures = inspect_slides(list(map(Listing, known)), Naming(None), None, _by("slide", touched))

    def enter(stored: dict[str, SlideRow]) -> None:
        for row in rows:
            name = known[row["uri"]]["slide"]
            revision = revision_of(cohort, name, row["digest"], row["mpp"])
            if name in stored:
                if stored[name]["revision"] != revision:
                    log.info("%s has changed, so its vectors are out of date.", row["uri"])
                stored[name] |= row | {"slide": name, "revision": revision}

    if rows:
        change_slides(store, cohort, enter)
    return failures


def exclude_slides(store: Store, cohort: str, names: Sequence[str], reason: str | None) -> None:
    """Keep slides out of embedding and of bags or, with no `reason`, let them back in."""
    store.slides(cohort)

    def mark(slides: dict[str, SlideRow]) -> None:
        for name in names:
            slides[find_slide(name, slides)]["excluded"] = reason

    change_slides(store, cohort, mark)


def find_slide(name: str, slides: Iterable[str]) -> str:
    """A slide by its name, or by its file's."""
    known = set(slides)
    if (found := name if name in known else files.slide_name(Path(name))) not in known:
        raise unknown("slide", name, known)
    return found


def inspect_slides(
    listings: Sequence[Listing], naming: Naming, mpp: float | None, known: dict[str, SlideRow]
) -> tuple[list[SlideRow], dict[str, str]]:
    """What the files and the user say of each slide, and why the others are refused."""
    if mpp is not None and not scale.FINEST_MPP <= mpp <= scale.COARSEST_MPP:
        raise InputError(f"--mpp {mpp:g} is no scanner's. Give µm per pixel: about 0.25 at 40×, or 0.5 at 20×.")
    by_uri, by_digest = _by("uri", known.values()), _by("digest", known.values())

    def inspect(listing: Listing) -> SlideRow | str:
        name = files.slide_name(Path(listing.file))
        try:
            row = naming.stated(name, listing.patient) | (listing.described or {})
            old = by_uri.get(listing.file) or known.get(name, {})
            measured, stated = _measure(listing.file, old)
            old = old or by_digest.get(measured["digest"], {})  # it may have been renamed
            return row | measured | _scale(listing.mpp, stated, mpp, old, measured)
        except (SlideError, OSError) as error:
            return str(error)

    rows, failures = [], {}
    with ThreadPoolExecutor(_THREADS) as pool, progress("Opening slides", len(listings)) as show:
        for done, (listing, row) in enumerate(zip(listings, pool.map(inspect, listings), strict=True), 1):
            if isinstance(row, str):
                failures[listing.file] = row
            else:
                rows.append(row)
            show(done, f"{done:,} of {len(listings):,}")
    return rows, failures


def _by(key: str, rows: Iterable[SlideRow]) -> dict[str, SlideRow]:
    return {row[key]: row for row in rows}


def _measure(uri: str, old: SlideRow) -> tuple[SlideRow, scale.Stated]:
    row = {"uri": uri, "stamp": files.stamp(uri)}
    if (old.get("uri"), old.get("stamp")) == (uri, row["stamp"]):
        stated = (old["mpp"], old["mpp"]) if old["mpp_source"] == "file" else None
        return row | {key: old[key] for key in ("width", "height", "digest")}, stated
    from slidelake.slides.slide import open_slide  # OpenSlide and OpenCV take a moment to import

    with remote.local_copy(uri) as path, open_slide(path, warily=True) as slide:
        measured = {"width": slide.width, "height": slide.height, "digest": files.content_digest(path)}
        return row | measured, slide.stated_mpp


def _scale(listed: float | None, stated: scale.Stated, option: float | None, old: SlideRow, new: SlideRow) -> SlideRow:
    """A manifest overrules the file, and the file --mpp. What the user once gave stands for the same picture."""
    if listed is not None:
        if not scale.FINEST_MPP <= listed <= scale.COARSEST_MPP:
            raise SlideError(f"the manifest's mpp, {listed:g}, is no scanner's. Give µm per pixel")
        return {"mpp": float(listed), "mpp_source": "manifest"}
    same_picture = (old.get("width"), old.get("height")) == (new["width"], new["height"])
    earlier = {key: old[key] for key in ("mpp", "mpp_source")} if same_picture else {}
    if earlier.get("mpp_source") == "manifest":
        return earlier
    try:
        return {"mpp": scale.believe(stated), "mpp_source": "file"}
    except SlideError:
        if option is not None and not scale.is_overview(stated):
            return {"mpp": float(option), "mpp_source": "option"}
        if earlier.get("mpp_source") == "option":
            return earlier
        raise


def _untouched(row: SlideRow) -> bool:
    try:
        return files.stamp(row["uri"]) == row["stamp"]
    except SlideError:
        return True  # it may have been archived: its vectors stand, and embedding it would say so


def _earlier(row: SlideRow, namesake: SlideRow | None, twin: SlideRow | None) -> SlideRow | None:
    """The row that this file already has, under its name or, if it was renamed, by its content."""

    def elsewhere(other: SlideRow) -> bool:
        return other["uri"] not in (None, row["uri"]) and remote.exists(other["uri"])

    if twin and twin is not namesake and elsewhere(twin) and _untouched(twin):
        raise SlideError(f"it is a copy of {twin['uri']}, and copies could fall on both sides of a split. Add only one")
    if namesake and namesake is not twin and elsewhere(namesake):
        raise SlideError(f"another slide, {namesake['uri']}, has the same name. Rename one, or use another cohort")
    return namesake or (twin if twin and not elsewhere(twin) else None)


def _change(old: SlideRow | None, new: SlideRow) -> str:
    if old is None or old["uri"] is None:
        return "added"
    if old["revision"] != new["revision"]:
        return "changed (to be embedded again)"
    return "moved" if old["uri"] != new["uri"] else "updated" if old != new else "unchanged"
