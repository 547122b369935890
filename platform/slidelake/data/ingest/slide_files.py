"""What slide files hold, and whether that is what the lake has recorded."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from slidelake._util import remote
from slidelake._util.console import progress
from slidelake.data.ingest.manifest import Listing
from slidelake.data.ingest.slide_table import SlideRow
from slidelake.data.store.store import revision_of
from slidelake.errors import SlideError
from slidelake.slides import files, scale
from slidelake.slides.names import slide_name

THREADS = 8
_IS_PLAIN = "is_plain"  # of a file that was just opened; it is not stored


def inspect_slides(
    listings: Sequence[Listing], mpp: float | None, known: Iterable[SlideRow], *, read_whole: bool = False
) -> tuple[dict[str, SlideRow], dict[str, str]]:
    """Open files, and return each one's columns of `slides` or why it is refused. `known` rows may gain digests."""
    rows = list(known)
    by_uri, by_digest, by_name = ({row[key]: row for row in rows} for key in ("uri", "digest", "slide"))

    def inspect(listing: Listing) -> SlideRow | str:
        try:
            file, stated = _measure(listing.file, by_uri.get(listing.file, {}))
            if read_whole:
                _whole_digest(file)
            if twin := by_digest.get(file["digest"]):
                same_content(file, twin)  # takes any whole digests that will be needed, here in parallel
            old = by_uri.get(listing.file) or twin or by_name.get(slide_name(listing.file), {})
            return file | _scale(listing.mpp, stated, mpp, old, file)
        except SlideError as error:
            return str(error)
        except OSError as error:
            return f"it cannot be read ({error}). Check the file and its permissions"

    inspected = {}
    failures = {}
    with ThreadPoolExecutor(THREADS) as pool, progress("Opening slides", len(listings)) as show:
        for done, (listing, file) in enumerate(zip(listings, pool.map(inspect, listings), strict=True), 1):
            if isinstance(file, str):
                failures[files.printable(listing.file)] = file
            else:
                inspected[listing.file] = file
            show(done, f"{done:,} of {len(listings):,}")
    return inspected, failures


def _measure(uri: str, old: SlideRow) -> tuple[SlideRow, scale.Stated]:
    files.require_utf8(uri)
    file: SlideRow = {"uri": uri, "stamp": files.stamp(uri)}
    untouched = old.get("stamp") == file["stamp"]
    if untouched and old["how_read"] is not None:
        stated = (old["mpp"], old["mpp"]) if old["mpp_source"] == "file" else None
        return file | {key: old[key] for key in ("width", "height", "how_read", "digest", "whole_digest")}, stated
    from slidelake.slides.slide import open_slide  # OpenSlide and OpenCV take a moment to import

    with remote.local_copy(uri) as path, open_slide(path, verify=True) as slide:
        whole = files.whole_digest(path) if remote.is_remote(uri) else None  # so as not to download it again
        file |= {"digest": files.content_digest(path), "whole_digest": (untouched and old["whole_digest"]) or whole}
        file |= {"width": slide.width, "height": slide.height, "how_read": "; ".join(slide.notes)}
        return file | {_IS_PLAIN: slide.is_plain}, slide.stated_mpp


def _scale(listed: float | None, stated: scale.Stated, option: float | None, old: SlideRow, new: SlideRow) -> SlideRow:
    """Take the manifest's scale, or else the file's, or else --mpp. One given earlier stays for the same picture."""
    if listed is not None:
        if not scale.FINEST_MPP <= listed <= scale.COARSEST_MPP:
            raise SlideError(f"the manifest's mpp, {listed:g}, is not the scale of any scanner. Give µm per pixel")
        return {"mpp": float(listed), "mpp_source": "manifest"}
    same_picture = (old.get("width"), old.get("height")) == (new["width"], new["height"])
    earlier = {key: old[key] for key in ("mpp", "mpp_source")} if same_picture else {}
    # A manifest's scale stands too where more of the same file is now read, such as its other scenes.
    same_file = old.get("digest") == new["digest"]
    if old.get("mpp_source") == "manifest" and (same_picture or same_file):
        return {key: old[key] for key in ("mpp", "mpp_source")}
    if earlier.get("mpp_source") == "option" and same_file:
        stated = None  # the file is as it was when its scale had to be given
    try:
        mpp = scale.believe(stated)
    except SlideError:
        if option is not None and not scale.is_overview(stated):
            return {"mpp": float(option), "mpp_source": "option"}
        if earlier.get("mpp_source") == "option":
            return earlier
        raise
    # Libraries round a file's scale differently, which is no cause to embed it again.
    if earlier.get("mpp_source") == "file" and math.isclose(earlier["mpp"], mpp, rel_tol=1e-5):
        return earlier
    return {"mpp": mpp, "mpp_source": "file"}


def is_untouched(row: SlideRow) -> bool:
    """Return whether a slide's file is there, with the size and modification time that were recorded."""
    try:
        return files.stamp(row["uri"]) == row["stamp"]
    except (SlideError, PermissionError):
        return False


def still_holds(row: SlideRow) -> bool:
    """Return whether a slide's file is there, and is still that slide by its samples."""
    if is_untouched(row):
        return True
    try:
        with remote.local_copy(row["uri"]) as path:
            return files.content_digest(path) == row["digest"]
    except (SlideError, OSError):
        return False


def same_content(file: SlideRow, known: SlideRow) -> bool:
    """Return whether a file is a known slide, by its samples and, if it may have been written to, by all its bytes.

    Where the earlier bytes were never hashed and are gone, the samples must do: see `may_hide_edit`.
    """
    if file["digest"] != known["digest"]:
        return False
    same_name = slide_name(file["uri"]) == slide_name(known["uri"])
    if file["stamp"] == known["stamp"] and (same_name or not remote.exists(known["uri"])):
        return True
    if known["whole_digest"] or is_untouched(known):
        return _whole_digest(file) == _whole_digest(known)
    return True


def may_hide_edit(file: SlideRow, known: SlideRow) -> bool:
    """Return whether only the samples say that a file with a new time is unchanged."""
    unproven = file["digest"] == known["digest"] and not known["whole_digest"]
    return unproven and not files.keeps_time(file["stamp"], known["stamp"])


def with_file(row: SlideRow, file: SlideRow, *, same: bool) -> SlideRow:
    """Return a slide's row with `file` as its file. A new revision puts its vectors out of date."""
    new = row | file
    # Release 0.1 recorded no `how_read`. Whatever a file held, it took the first plane of the first image, as tagged.
    is_plain = new.pop(_IS_PLAIN, True)
    if row["how_read"] is None and row["digest"] == new["digest"] and not is_plain:
        return new | {"revision": _revision(new, new["how_read"])}
    same = same and not may_hide_edit(file, row)  # even with no vectors yet: a running job may be making them
    if same:
        new["whole_digest"] = file["whole_digest"] or row["whole_digest"]
        if new["mpp"] == row["mpp"]:
            return new
    samples_agree = row["digest"] == new["digest"]
    if samples_agree and not (same and row["revision"] == _revision(row)):  # an edit may lie between the samples
        return new | {"revision": _revision(new, new["whole_digest"] or new["stamp"])}
    return new | {"revision": _revision(new)}


def _revision(row: SlideRow, *more: str) -> int:
    return revision_of(row["cohort"], row["slide"], row["digest"], row["mpp"], *more)


def _whole_digest(row: SlideRow) -> str:
    if not row["whole_digest"]:
        with remote.local_copy(row["uri"]) as path:
            digest = files.whole_digest(path)
        if not is_untouched(row):
            raise SlideError(f"{row['uri']} was written to while it was read. Try again once it is complete")
        row["whole_digest"] = digest
    return row["whole_digest"]


def enter_whole_digests(slides: dict[str, SlideRow], read: Iterable[SlideRow]) -> None:
    """Give `slides` the digests of the rows that were `read`, unless their files have changed since."""
    for row in read:
        stored = slides.get(row["slide"], {})
        if row["whole_digest"] and all(stored.get(key) == row[key] for key in ("revision", "stamp")):
            stored["whole_digest"] = row["whole_digest"]
