"""Which slides a version of a vector table holds, and where. It is derived from the table, and never stored apart."""

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import lance
import pyarrow as pa

from slidelake.data.store.schemas import SLIDE_QUALITY

SlideKey = tuple[str, str]
"""A slide is known by its cohort and its name."""
_Content = tuple[int, int]
"""A fragment's id and row count identify its content, because fragments only ever lose rows."""

_FIRST_ROW = ["cohort", "patient", "slide", "extractor", "revision", "unreadable", "background", "patches"]
_ONLY_SLIDE = "slidelake_slide"
_QUALITY = "slidelake_quality"
_CHECKSUMS = "slidelake_crc32"
_NOTE = re.compile(rb"\[%s, %s, %s(?=, )" % ((rb'"(?:[ !#-\[\]-~]|\\["\\bfnrt]|\\u[0-9a-f]{4})*"',) * 3))


class Entry(NamedTuple):
    """A slide in a vector table. Its `patches` rows begin at row `start` of `fragment`."""

    cohort: str
    patient: str
    slide: str
    extractor: str
    revision: int
    unreadable: int
    background: int
    patches: int
    fragment: int
    start: int
    # The rest is unknown for imported slides, and for those that the first release embedded.
    filter_version: int | None = None
    tissue_mm2: float | None = None
    ink_mm2: float | None = None
    blur: float | None = None
    red: int | None = None
    green: int | None = None
    blue: int | None = None

    @property
    def key(self) -> SlideKey:
        """The slide's cohort and name."""
        return self.cohort, self.slide


@dataclass(frozen=True)
class SlideIndex:
    """The slides in one version of a vector table, by name and by fragment."""

    version: int = 0
    slides: dict[SlideKey, Entry] = field(default_factory=dict)
    fragments: dict[_Content, list[Entry]] = field(default_factory=dict)

    def at(self, dataset: lance.LanceDataset) -> "SlideIndex":
        """Return the index of another version, reading only the fragments that differ."""
        if dataset.version == self.version:
            return self
        present = {(fragment.fragment_id, fragment.count_rows()): fragment for fragment in dataset.get_fragments()}
        slides = self.slides.copy()
        fragments = self.fragments.copy()
        for gone in self.fragments.keys() - present.keys():
            for entry in fragments.pop(gone):
                slides.pop(entry.key, None)
        added = _read(dataset, {content: present[content] for content in present if content not in fragments})
        slides.update((entry.key, entry) for entries in added.values() for entry in entries)
        return SlideIndex(dataset.version, slides, fragments | added)


def fragment_notes(slides: Sequence[pa.Table]) -> dict[str, str]:
    """Return the metadata that Lance's manifest is to keep for a fragment of these slides."""
    notes = {_CHECKSUMS: json.dumps({rows["revision"][0].as_py(): _checksum(rows) for rows in slides})}
    if len(slides) == 1:  # `embed` writes a file per slide, and a query must not have to open them all
        notes[_ONLY_SLIDE] = json.dumps([slides[0][name][0].as_py() for name in _FIRST_ROW])
        if any(quality := [slides[0][name][0].as_py() for name in SLIDE_QUALITY.names]):
            notes[_QUALITY] = json.dumps(quality, separators=(",", ":"))
    return notes


def noted_slides(content: bytes) -> list[tuple[str, str, str]]:
    """Find the cohort, patient and slide of each fragment's note in a manifest or transaction file."""
    return [tuple(json.loads(found + b"]")) for found in _NOTE.findall(content)]


def is_intact(dataset: lance.LanceDataset, entry: Entry, rows: pa.Table) -> bool:
    """Return whether a slide's vectors still have the checksum that they were written with."""
    noted = json.loads(dataset.get_fragment(entry.fragment).metadata.metadata.get(_CHECKSUMS, "{}"))
    return str(entry.revision) not in noted or noted[str(entry.revision)] == _checksum(rows)


def _checksum(rows: pa.Table) -> int:
    checksum = 0
    for chunk in rows["embedding"].chunks:
        checksum = zlib.crc32(chunk.flatten().to_numpy().data, checksum)
    return checksum


def _read(dataset: lance.LanceDataset, fragments: dict[_Content, lance.LanceFragment]) -> dict[_Content, list[Entry]]:
    entries: dict[int, list[Entry]] = {}
    for (number, _), fragment in fragments.items():
        notes = fragment.metadata.metadata
        entries[number] = []
        if _ONLY_SLIDE in notes:
            first_row = json.loads(notes[_ONLY_SLIDE])
            values: list[Any] = [*first_row, number, 0, *json.loads(notes.get(_QUALITY, "[]"))]
            entries[number].append(Entry(*values))
    if gathered := [fragment for (number, _), fragment in fragments.items() if not entries[number]]:
        columns = _FIRST_ROW + [name for name in SLIDE_QUALITY.names if name in dataset.schema.names]
        firsts = dataset.scanner(
            columns=columns, filter="patch = 0", fragments=gathered, with_row_address=True, late_materialization=True
        ).to_table()
        for row in firsts.sort_by("_rowaddr").to_pylist():
            number = row.pop("_rowaddr") >> 32
            siblings = entries[number]
            start = siblings[-1].start + siblings[-1].patches if siblings else 0
            siblings.append(Entry(**row, fragment=number, start=start))
    return {content: entries[content[0]] for content in fragments}
