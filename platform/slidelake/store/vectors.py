"""One extractor's vectors.

A slide's rows are consecutive and lie in one fragment, and the commit that adds that fragment is the only
record that the slide is done. So a slide is there whole and once, or not at all, for any Lance reader.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import lance
import numpy as np
import pyarrow as pa
from lance.fragment import FragmentMetadata, write_fragments

from slidelake.store import schemas
from slidelake.store.table import Table

T = TypeVar("T")
SlideKey = tuple[str, str]
"""Cohort and slide."""

FRAGMENT_BYTES = 256 << 20
"""Small slides are gathered into fragments of about this size."""

# Lance merges concurrent commits that touch different fragments. Each of ours claims to remove this
# fragment, which never exists, so any two conflict and the loser looks at the ledger again.
_EVERY_COMMIT = 2**32 - 2
_FIRST_ROW = ["cohort", "patient", "slide", "extractor", "revision", "unreadable", "background"]


class Entry(NamedTuple):
    """A stored slide."""

    cohort: str
    patient: str
    slide: str
    extractor: str
    revision: int
    unreadable: int
    background: int
    fragment: int
    start: int
    patches: int

    @property
    def key(self) -> SlideKey:
        return self.cohort, self.slide


@dataclass(frozen=True)
class Staged:
    """Written slides that no reader sees yet."""

    fragments: list[FragmentMetadata]
    slides: list[SlideKey]


def slide_rows(
    vectors: np.ndarray,
    *,
    pixels: np.ndarray | None,
    microns: np.ndarray | None,
    **constants: str | int | None,
) -> pa.Table:
    """A slide as rows. `pixels` and `microns` are its patches' corners; `constants` fill other columns."""
    count, dim = vectors.shape
    schema, constants = schemas.embeddings(dim), constants | {"patches": count}
    columns = {
        "patch": pa.array(np.arange(count, dtype=np.int32)),
        "embedding": pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel(), pa.float16()), dim),
    }
    for corners, names in [(pixels, ("x", "y")), (microns, ("x_um", "y_um"))]:
        if corners is not None:
            columns |= {name: pa.array(values) for name, values in zip(names, corners.T, strict=True)}
    for field in schema:
        if field.name not in columns:
            columns[field.name] = pa.repeat(pa.scalar(constants.get(field.name), field.type), count)
    return pa.table(columns, schema=schema)


def as_matrix(column: pa.ChunkedArray) -> np.ndarray:
    """An `embedding` column as (rows, dim)."""
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return array.flatten().to_numpy().reshape(-1, array.type.list_size)


def as_corners(rows: pa.Table, x: str, y: str) -> np.ndarray | None:
    """Two coordinate columns as (rows, 2), if they are known."""
    known = x in rows.column_names and y in rows.column_names and not rows[x].null_count + rows[y].null_count
    return np.stack([rows[x].to_numpy(), rows[y].to_numpy()], axis=1) if known else None


class VectorTable(Table):
    def __init__(self, root: str, name: str, dim: int, version: int | None = None) -> None:
        super().__init__(root, name, schemas.embeddings(dim), version)
        self.dim = dim
        # Fragments only ever lose rows, so their id and row count name their content.
        self._entries: dict[tuple[int, int], list[Entry]] = {}
        self._ledger: tuple[int, dict[SlideKey, Entry]] = (0, {})

    def __reduce__(self) -> tuple[type, tuple[str, str, int, int | None]]:
        return VectorTable, (self.uri.rpartition("/")[0], self.name, self.dim, self._version)

    def ledger(self, dataset: lance.LanceDataset) -> dict[SlideKey, Entry]:
        """The slides in a version of this table, read from their first rows."""
        version, ledger = self._ledger
        if version != dataset.version:
            fragments = {(f.fragment_id, f.count_rows()): f for f in dataset.get_fragments()}
            entries = {key: self._entries[key] for key in fragments.keys() & self._entries.keys()}
            entries |= _scan(dataset, {key: f for key, f in fragments.items() if key not in entries})
            ledger = {entry.key: entry for key in fragments for entry in entries[key]}
            self._entries, self._ledger = entries, (dataset.version, ledger)
        return ledger

    def slide(self, dataset: lance.LanceDataset, entry: Entry, columns: Sequence[str] | None = None) -> pa.Table:
        fragment = dataset.get_fragment(entry.fragment)
        assert fragment is not None
        return fragment.scanner(
            columns=list(columns or self.schema.names),
            offset=entry.start,
            limit=entry.patches,
            batch_size=entry.patches,
        ).to_table()

    def stage(self, slides: Sequence[pa.Table]) -> Staged:
        rows = pa.concat_tables(slides).cast(self.schema)
        # Any version gives the schema, and fetching the latest would cost a request per slide.
        dataset = self._dataset if self._dataset is not None else self.create()
        fragments = write_fragments(rows, dataset, max_rows_per_file=2**31)
        return Staged(fragments, [(slide["cohort"][0].as_py(), slide["slide"][0].as_py()) for slide in slides])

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
            ledger = self.ledger(dataset)
            replaced = [ledger[key] for key in {*keys, *drop} if key in ledger]
            if not (added or replaced) or not only_if(ledger):
                return None
            trimmed = {
                number: dataset.get_fragment(number).delete(f"revision IN ({revisions})")  # type: ignore[union-attr]
                for number, revisions in _revisions_by_fragment(replaced).items()
            }
            return lance.LanceOperation.Update(
                removed_fragment_ids=[_EVERY_COMMIT, *(n for n, rest in trimmed.items() if rest is None)],
                updated_fragments=[rest for rest in trimmed.values() if rest is not None],
                new_fragments=added,
            )

        self.transact(plan)

    def rewrite(
        self,
        dataset: lance.LanceDataset,
        entries: Sequence[Entry],
        edit: Callable[[pa.Table], pa.Table] = lambda rows: rows,
    ) -> None:
        """Write slides anew, gathered into full fragments, unless another writer changes them meanwhile."""
        for group in gather(entries, lambda entry: 2 * self.dim * entry.patches):
            staged = self.stage([edit(self.slide(dataset, entry)) for entry in group])
            self.commit([staged], only_if=lambda ledger: all(_unmoved(e, ledger) for e in group))  # noqa: B023


def gather(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Consecutive items, in groups that fill a fragment."""
    group: list[T] = []
    filled = 0
    for item in items:
        group.append(item)
        if (filled := filled + size(item)) >= FRAGMENT_BYTES:
            yield group
            group, filled = [], 0
    if group:
        yield group


def _unmoved(entry: Entry, ledger: dict[SlideKey, Entry]) -> bool:
    return entry.key in ledger and ledger[entry.key].fragment == entry.fragment


def _revisions_by_fragment(entries: Iterable[Entry]) -> dict[int, str]:
    revisions: dict[int, list[str]] = {}
    for entry in entries:
        revisions.setdefault(entry.fragment, []).append(str(entry.revision))
    return {number: ", ".join(numbers) for number, numbers in revisions.items()}


def _scan(
    dataset: lance.LanceDataset, fragments: dict[tuple[int, int], lance.LanceFragment]
) -> dict[tuple[int, int], list[Entry]]:
    if not fragments:
        return {}
    firsts = dataset.scanner(
        columns=[*_FIRST_ROW, "patches"],
        filter="patch = 0",
        fragments=list(fragments.values()),
        with_row_address=True,
        late_materialization=True,
    ).to_table()
    keys = {number: (number, rows) for number, rows in fragments}
    entries: dict[tuple[int, int], list[Entry]] = {key: [] for key in fragments}
    for *values, patches, address in zip(*firsts.sort_by("_rowaddr").to_pydict().values(), strict=True):
        siblings = entries[keys[address >> 32]]
        start = siblings[-1].start + siblings[-1].patches if siblings else 0
        siblings.append(Entry._make([*values, address >> 32, start, patches]))
    return entries
