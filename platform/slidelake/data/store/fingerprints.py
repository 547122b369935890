"""Recognising a slide by its content, whatever it is called and however it came in."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from slidelake.data.store.slide_index import Entry, SlideKey
from slidelake.data.store.store import Contents, Store
from slidelake.data.store.vectors import as_matrix

_SAMPLED_PATCHES = 8
_FEWEST_VALUES = 8
"""A lone vector with fewer distinct values is a placeholder, or so short that slides may agree by chance."""
_SLIDES_AT_ONCE = 1024


def fingerprints(store: Store, extractor: str, slides: Iterable[Mapping[str, Any]]) -> dict[SlideKey, list[str]]:
    """Return a digest of each slide's file and one of its vectors, as far as the lake has those.

    Excluded slides are left out: that is how users disown a file that was given to the wrong patient.
    """
    usable = [row for row in slides if row["excluded"] is None]
    found = {(row["cohort"], row["slide"]): [row["digest"]] if row["digest"] else [] for row in usable}
    if stored := store.extractors().get(extractor):
        contents = store.contents(stored)
        entries = [contents.current[slide] for slide in found if slide in contents.current]
        for entry, sample in _samples(contents, entries):
            if (content := _telling_content(contents, entry, sample)) is not None:
                digest = hashlib.sha256(f"{entry.patches}:".encode() + content.tobytes())
                found[entry.key].append(digest.hexdigest()[:32])
    return found


def _telling_content(contents: Contents, entry: Entry, sample: np.ndarray) -> np.ndarray | None:
    """Return the values that tell a slide from others, if any. Models hold their digest: never change this.

    Coordinates play no part, because each file format has its own unit, or none.
    """
    # Only each value's first byte, because tools that round float64 to float16 disagree on the last bit.
    rough = (sample.view(np.uint16) >> 8).astype(np.uint8)
    if len({vector.tobytes() for vector in rough}) == _SAMPLED_PATCHES:
        return rough
    if entry.patches > len(sample):  # the sample holds a repeat: blank glass or padding, which any slide may have
        sample = as_matrix(contents.table.slide(contents.dataset, entry, ["embedding"])["embedding"])
    if len(sample) == 1:
        return sample if len(np.unique(sample)) >= _FEWEST_VALUES else None
    return sample if (sample != sample[0]).any() else None


def _samples(contents: Contents, entries: list[Entry]) -> Iterator[tuple[Entry, np.ndarray]]:
    """Yield a few vectors from the middle of each slide. They are consecutive, so S3 is asked once for them."""
    fragments = contents.dataset.get_fragments()
    starts = itertools.accumulate((fragment.count_rows() for fragment in fragments), initial=0)
    first_rows = {fragment.fragment_id: start for fragment, start in zip(fragments, starts, strict=False)}

    def sampled_rows(entry: Entry) -> np.ndarray:
        count = min(_SAMPLED_PATCHES, entry.patches)
        return first_rows[entry.fragment] + entry.start + (entry.patches - count) // 2 + np.arange(count)

    in_order = sorted(entries, key=lambda entry: first_rows[entry.fragment] + entry.start)
    for start in range(0, len(in_order), _SLIDES_AT_ONCE):
        batch = in_order[start : start + _SLIDES_AT_ONCE]
        rows = [sampled_rows(entry) for entry in batch]
        vectors = as_matrix(contents.dataset.take(np.concatenate(rows).tolist(), ["embedding"])["embedding"])
        yield from zip(batch, np.split(vectors, np.cumsum([len(own) for own in rows])[:-1]), strict=True)
