"""One extractor's vectors.

A slide's rows are consecutive and lie in one fragment, and the commit that adds that fragment is the only
record that the slide is done. So a slide is there whole and once, or not at all, for any Lance reader.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import lance
import numpy as np
import pyarrow as pa
from lance.fragment import FragmentMetadata, write_fragments

from slidelake._util.iteration import grouped
from slidelake.data.store import schemas
from slidelake.data.store.slide_index import Entry, SlideIndex, SlideKey, fragment_notes, is_intact
from slidelake.data.store.table import Table
from slidelake.errors import SlidelakeError

T = TypeVar("T")

FRAGMENT_BYTES = 256 << 20
"""Small slides are gathered into fragments of about this size."""

# Lance merges concurrent commits that touch different fragments. Each of ours claims to remove this
# fragment, which never exists, so any two conflict and the loser looks at the slide index again.
_EVERY_COMMIT = 2**32 - 2


@dataclass(frozen=True)
class Staged:
    """Slides that are written but not committed, so that no reader sees them yet."""

    fragments: list[FragmentMetadata]
    slides: list[SlideKey]


def slide_rows(
    vectors: np.ndarray,
    *,
    pixels: np.ndarray | None,
    microns: np.ndarray | None,
    tissue: np.ndarray | None = None,
    sharpness: np.ndarray | None = None,
    **constants: str | float | None,
) -> pa.Table:
    """Return a slide's rows. `pixels` and `microns` are its patches' corners; `constants` fill other columns."""
    count, dim = vectors.shape
    schema = schemas.embeddings(dim)
    constants = constants | {"patches": count}
    columns = {
        "patch": pa.array(np.arange(count, dtype=np.int32)),
        "embedding": pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel(), pa.float16()), dim),
    }
    for corners, names in [(pixels, ("x", "y")), (microns, ("x_um", "y_um"))]:
        if corners is not None:
            columns |= {name: pa.array(values) for name, values in zip(names, corners.T, strict=True)}
    for name, values in [("tissue", tissue), ("sharpness", sharpness)]:
        if values is not None:
            columns[name] = pa.array(values)
    for field in schema:
        if field.name not in columns:
            columns[field.name] = pa.repeat(pa.scalar(constants.get(field.name), field.type), count)
    return pa.table(columns, schema=schema)


def as_matrix(column: pa.ChunkedArray) -> np.ndarray:
    """Return an `embedding` column as an array of shape (rows, dim)."""
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return array.flatten().to_numpy().reshape(-1, array.type.list_size)


def as_corners(rows: pa.Table, x: str, y: str) -> np.ndarray | None:
    """Return two coordinate columns as an array of shape (rows, 2), or None if any value is unknown."""
    known = x in rows.column_names and y in rows.column_names and not rows[x].null_count + rows[y].null_count
    return np.stack([rows[x].to_numpy(), rows[y].to_numpy()], axis=1) if known else None


class VectorTable(Table):
    """The Lance table of one extractor's vectors, which is written a whole slide at a time."""

    def __init__(self, root: str, name: str, dim: int, version: int | None = None) -> None:
        super().__init__(root, name, schemas.embeddings(dim), version)
        self.dim = dim
        self._index = SlideIndex()

    def __reduce__(self) -> tuple[type, tuple[str, str, int, int | None]]:
        return VectorTable, (self.root, self.name, self.dim, self._version)

    def slide_index(self, dataset: lance.LanceDataset) -> dict[SlideKey, Entry]:
        """Return the slides in a version of this table."""
        slide_index = self._index = self.reading(lambda: self._index.at(dataset))
        return slide_index.slides

    def slide(self, dataset: lance.LanceDataset, entry: Entry, columns: Sequence[str] | None = None) -> pa.Table:
        """Read one slide's rows by their address."""
        fragment = dataset.get_fragment(entry.fragment)
        assert fragment is not None
        rows = {"offset": entry.start, "limit": entry.patches, "batch_size": entry.patches}
        return self.padded(dataset, columns, lambda stored: fragment.scanner(columns=stored, **rows).to_table())

    def stage(self, slides: Sequence[pa.Table]) -> Staged:
        """Write slides into one fragment, for a later `commit`."""
        rows = pa.concat_tables(slides).cast(self.schema)
        # Any version with all the columns gives the schema, and fetching the latest would cost a request per slide.
        dataset = self._dataset
        if dataset is None or len(dataset.schema) < len(self.schema):
            dataset = self._widened()
        (fragment,) = write_fragments(rows, dataset, max_rows_per_file=2**31)
        fragment.metadata = fragment_notes(slides)
        return Staged([fragment], [(slide["cohort"][0].as_py(), slide["slide"][0].as_py()) for slide in slides])

    def commit(
        self,
        staged: Sequence[Staged] = (),
        *,
        drop: Collection[SlideKey] = (),
        only_if: Callable[[dict[SlideKey, Entry]], bool] = lambda _: True,
    ) -> None:
        """In one step, put `staged` in place of any earlier rows of its slides, and remove `drop`."""
        keys = [key for part in staged for key in part.slides]
        assert len(keys) == len(set(keys)), "a slide was staged twice"
        added = [fragment for part in staged for fragment in part.fragments]

        def plan(dataset: lance.LanceDataset) -> lance.LanceOperation.Update | None:
            slide_index = self.slide_index(dataset)
            replaced = [slide_index[key] for key in {*keys, *drop} if key in slide_index]
            if not (added or replaced) or not only_if(slide_index):
                return None
            by_fragment = grouped((entry.fragment, entry) for entry in replaced)
            trimmed = {number: _without(dataset, entries) for number, entries in by_fragment.items()}
            return lance.LanceOperation.Update(
                removed_fragment_ids=[_EVERY_COMMIT, *(n for n, rest in trimmed.items() if rest is None)],
                updated_fragments=[rest for rest in trimmed.values() if rest is not None],
                new_fragments=added,
            )

        self.transact(plan)

    def rewrite(
        self, dataset: lance.LanceDataset, entries: Sequence[Entry], patients: Mapping[Entry, str] | None = None
    ) -> None:
        """Write slides anew, in full fragments and under any new `patients`, unless they are changed meanwhile."""

        def read(entry: Entry) -> pa.Table:
            if not is_intact(dataset, entry, rows := self.slide(dataset, entry)):  # a copy would get a new checksum
                raise SlidelakeError(
                    f"The {entry.extractor} vectors of {entry.slide} in {entry.cohort} are damaged. Run check."
                )
            return rows.set_column(1, "patient", pa.repeat(patients[entry], len(rows))) if patients else rows

        for group in gather(entries, lambda entry: 2 * self.dim * entry.patches):
            staged = self.stage([read(entry) for entry in group])
            self.commit([staged], only_if=lambda slide_index: all(_unmoved(e, slide_index) for e in group))  # noqa: B023


def gather(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Yield consecutive items in groups that fill a fragment. `size` is in bytes."""
    group: list[T] = []
    filled = 0
    for item in items:
        group.append(item)
        if (filled := filled + size(item)) >= FRAGMENT_BYTES:
            yield group
            group = []
            filled = 0
    if group:
        yield group


def _unmoved(entry: Entry, slide_index: dict[SlideKey, Entry]) -> bool:
    return entry.key in slide_index and slide_index[entry.key].fragment == entry.fragment


def _without(dataset: lance.LanceDataset, entries: list[Entry]) -> FragmentMetadata | None:
    """Return what is left of these slides' fragment. If nothing is, it is not read, so it may be damaged."""
    fragment = dataset.get_fragment(entries[0].fragment)
    assert fragment is not None
    if sum(entry.patches for entry in entries) == fragment.count_rows():
        return None
    return fragment.delete(f"revision IN ({revisions(entries)})")


def revisions(entries: Iterable[Entry]) -> str:
    """Return the slides' revisions as a list for Lance's SQL."""
    return ", ".join(str(entry.revision) for entry in entries)
