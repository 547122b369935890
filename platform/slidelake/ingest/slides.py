"""Registering slide files, and noticing when they move or change."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from slidelake import remote
from slidelake.console import log, progress
from slidelake.errors import InputError, SlideError, refuse, unknown
from slidelake.ingest.catalogue import Naming, SlideRow, change_slides, from_name, warn_of_own_patients
from slidelake.ingest.manifest import TABLE_SUFFIXES, Listing, read_manifest, store_own_columns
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

    def enter(slides: dict[str, SlideRow]) -> None:
        counts.clear()
        by_digest = {row["digest"]: row for row in slides.values()}
        for row in rows:
            try:
                old = _earlier(row, slides, by_digest)
            except SlideError as error:
                failures[row["uri"]] = str(error)
                continue
            new = (old or from_name(row["slide"])) | row | {"slide": (old or row)["slide"]}
            new["revision"] = revision_of(cohort, new["slide"], new["digest"], new["mpp"])
            counts[_change(old, new)] += 1
            slides[new["slide"]] = by_digest[new["digest"]] = new

    if rows:
        change_slides(store, cohort, enter)
    entered = {row["uri"]: row for row in rows if row["uri"] not in failures}
    own = {entered[it.file]["slide"]: it.own for it in listings if it.own is not None and it.file in entered}
    store_own_columns(store, cohort, own)
    if entered:
        patients = len({row["patient"] for row in store.slides(cohort)})
        summary = ", ".join(f"{count:,} {change}" for change, count in counts.items())
        log.info("Slides: %s. %s has %s patients.", summary, cohort, f"{patients:,}")
    warn_of_own_patients(row for row in entered.values() if row["slide"] not in known)
    refuse(failures, total=len(listings), what="slides were refused")
    return dict(counts)


def refresh_slides(store: Store, cohort: str, slides: Sequence[SlideRow]) -> dict[str, str]:
    """Enter the changes of files that were written to since they were added. Returns those that fail."""
    with ThreadPoolExecutor(_THREADS) as pool:
        touched = [row for row, same in zip(slides, pool.map(_untouched, slides), strict=True) if not same]
    listings = [Listing(row["uri"]) for row in touched]
    known = {files.slide_name(Path(row["uri"])): row for row in touched}
    rows, failures = inspect_slides(listings, Naming(None), None, known)

    def enter(stored: dict[str, SlideRow]) -> None:
        for row in rows:
            name = known[row["slide"]]["slide"]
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


def list_slides(paths: Sequence[str | os.PathLike[str]], *, mpp: float | None, sheet: str | None) -> list[Listing]:
    listings: dict[str, Listing] = {}
    for path in map(remote.resolve, paths):
        found = list(_list(path, pictures=mpp is not None, sheet=sheet))
        if not found:
            raise InputError(f"{path} holds no slides. Check the path; for PNG or JPEG pictures, give --mpp.")
        for listing in found:
            earlier = listings.get(listing.file)
            both = earlier and earlier.described is not None and listing.described is not None
            if earlier and both and (earlier.patient, earlier.mpp) != (listing.patient, listing.mpp):
                raise InputError(f"{path} lists {listing.file} twice, with another patient or mpp. Keep one.")
            if not earlier or listing.described is not None:  # a manifest knows more than a folder
                listings[listing.file] = listing
    return list(listings.values())


def _list(path: str, *, pictures: bool, sheet: str | None) -> Iterator[Listing]:
    if path.lower().endswith(TABLE_SUFFIXES):
        with remote.local_copy(path) as manifest:
            listings = read_manifest(manifest, sheet)
        for listing in listings:
            absolute = remote.is_remote(listing.file) or listing.file.startswith(("/", "~"))
            file = listing.file if absolute else f"{path.rpartition('/')[0]}/{listing.file}"
            yield replace(listing, file=remote.resolve(file))
    elif remote.is_remote(path):
        found = (info for info in remote.list_files(path) if f".{info.extension}".lower() in files.SLIDE_SUFFIXES)
        yield from (Listing(remote.S3 + info.path) for info in found)
    elif Path(path).is_dir():
        yield from (Listing(str(file)) for file in files.find_slides(Path(path), pictures=pictures))
    elif Path(path).exists():
        yield Listing(str(Path(path).parent) if path.lower().endswith(".dcm") else path)
    else:
        raise InputError(f"{path} is not there. Check the path.")


def inspect_slides(
    listings: Sequence[Listing], naming: Naming, mpp: float | None, known: dict[str, SlideRow]
) -> tuple[list[SlideRow], dict[str, str]]:
    """What the files and the user say of each slide, and why the others are refused."""
    if mpp is not None and not scale.FINEST_MPP <= mpp <= scale.COARSEST_MPP:
        raise InputError(f"--mpp {mpp:g} is no scanner's. Give µm per pixel: about 0.25 at 40×, or 0.5 at 20×.")

    def inspect(listing: Listing) -> SlideRow | str:
        name = files.slide_name(Path(listing.file))
        try:
            row = naming.stated(name, listing.patient) | (listing.described or {})
            return row | _measure(listing, mpp, known.get(name, {}))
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


def _measure(listing: Listing, fallback_mpp: float | None, old: SlideRow) -> dict[str, Any]:
    row: dict[str, Any] = {"uri": listing.file, "stamp": files.stamp(listing.file)}
    stated: tuple[float, float] | None
    if (old.get("uri"), old.get("stamp")) == (row["uri"], row["stamp"]):
        row |= {key: old[key] for key in ("width", "height", "digest")}
        stated = (old["mpp"], old["mpp"]) if old["mpp_source"] == "file" else None
    else:
        from slidelake.slides.slide import open_slide  # OpenSlide and OpenCV take a moment to import

        with remote.local_copy(listing.file) as path, open_slide(path) as slide:
            row |= {"width": slide.width, "height": slide.height, "digest": files.content_digest(path)}
            stated = slide.stated_mpp
    if listing.mpp is not None:
        if not scale.FINEST_MPP <= listing.mpp <= scale.COARSEST_MPP:
            raise SlideError(f"the manifest's mpp, {listing.mpp:g}, is no scanner's. Give µm per pixel")
        return row | {"mpp": float(listing.mpp), "mpp_source": "manifest"}
    same_picture = (old.get("width"), old.get("height")) == (row["width"], row["height"])
    earlier = {key: old[key] for key in ("mpp", "mpp_source")} if same_picture else {}
    if earlier.get("mpp_source") == "manifest":
        return row | earlier
    try:
        return row | {"mpp": scale.believe(stated), "mpp_source": "file"}
    except SlideError:
        if fallback_mpp is not None and not scale.is_overview(stated):
            return row | {"mpp": float(fallback_mpp), "mpp_source": "option"}
        if earlier.get("mpp_source") == "option":
            return row | earlier
        raise


def _untouched(row: SlideRow) -> bool:
    try:
        return files.stamp(row["uri"]) == row["stamp"]
    except SlideError:
        return True  # it may have been archived: its vectors stand, and embedding it would say so


def _earlier(row: SlideRow, slides: dict[str, SlideRow], by_digest: dict[str, SlideRow]) -> SlideRow | None:
    """The row that this file already has, under its name or, if it was renamed, by its content."""
    namesake, twin = slides.get(row["slide"]), by_digest.get(row["digest"])
    old = namesake or twin
    elsewhere = old and old["uri"] not in (None, row["uri"]) and (old is not twin or not namesake)
    if old and elsewhere and remote.exists(old["uri"]):
        raise SlideError(
            f"it is a copy of {old['uri']}, and copies could fall on both sides of a split. Add only one"
            if old is twin
            else f"another slide, {old['uri']}, has the same name. Rename one, or use another cohort"
        )
    return old


def _change(old: SlideRow | None, new: SlideRow) -> str:
    if old is None or old["uri"] is None:
        return "added"
    if old["revision"] != new["revision"]:
        return "changed (to be embedded again)"
    return "moved" if old["uri"] != new["uri"] else "updated" if old != new else "unchanged"
