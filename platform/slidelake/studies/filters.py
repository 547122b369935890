"""Saying so when a study's slides were cut by different versions of the tissue filter."""

from collections import Counter

from slidelake.errors import counted
from slidelake.sql.bags import Part
from slidelake.store.store import StoredExtractor


def mixed_filter_notes(extractor: StoredExtractor, bags: list[list[Part]]) -> list[str]:
    """Only the default filter has changed. `otsu` and `none` keep the same patches in every version."""
    versions = Counter(part.filter_version for bag in bags for part in bag if part.filter_version)
    if len(versions) < 2 or extractor.record["extractor"]["recipe"]["tissue"] != "stained":
        return []
    counts = ", ".join(f"{counted(count, 'slide')} by version {version}" for version, count in sorted(versions.items()))
    return [
        f"The patches of {extractor.name} were chosen by different versions of the tissue filter: {counts}. "
        "A model may learn the difference. To cut all alike, run "
        f"`slidelake remove COHORT --extractor {extractor.name}` for each cohort with older slides, and embed again"
    ]
