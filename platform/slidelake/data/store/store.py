"""A lake's tables, now or as a snapshot saw them."""

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import lance
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import fs
from pydantic import GetPydanticSchema

from slidelake._util import remote
from slidelake._util.settings import digest
from slidelake.data.store import schemas
from slidelake.data.store.extractor_record import ExtractorRecord
from slidelake.data.store.slide_index import Entry, SlideKey
from slidelake.data.store.table import Table
from slidelake.data.store.vectors import VectorTable
from slidelake.errors import InputError, some, unknown

Snapshot = dict[str, int]
"""A snapshot gives the version of each table, by name."""

_LONGEST_NAME = 100
_SNAPSHOT = "snapshot-"
_ARROW_TYPES = {str: pa.string(), float | None: pa.float64()}
_UNSEEN_BY_SQL = ("fits", "former_slides", "purged")
# A model's card is validated by pydantic, which would reorder, convert or refuse the keys of a typed record.
_AS_STORED = GetPydanticSchema(lambda _, handler: handler(dict[str, Any]))


@dataclass(frozen=True)
class StoredExtractor:
    """A row of `extractors`: the name of one way of making vectors."""

    name: str
    dim: int
    imported: bool
    record: Annotated[ExtractorRecord, _AS_STORED]

    @property
    def table(self) -> str:
        """The name of its table of vectors, on disk and in SQL."""
        return "embeddings_" + re.sub(r"[^a-z0-9]", "_", self.name.lower())

    @property
    def depends_on_filter(self) -> bool:
        """Whether the default tissue filter chooses its patches, or those from which Macenko's stains are estimated."""
        if self.imported:
            return False
        recipe = self.record["extractor"]["recipe"]
        return bool(recipe["tissue"] == "stained" or recipe["stain"] != "none")


@dataclass(frozen=True)
class Contents:
    """The slides in one version of an extractor's table."""

    table: VectorTable
    dataset: lance.LanceDataset
    current: dict[SlideKey, Entry]
    stale: dict[SlideKey, Entry]
    """These have since been changed, rescaled, given to another patient or removed."""

    @functools.cached_property
    def slides(self) -> pa.Table:
        """The current slides as a table."""
        columns = zip(*self.current.values(), strict=True) if self.current else [[]] * len(Entry._fields)
        kinds = (_ARROW_TYPES.get(kind, pa.int64()) for kind in Entry.__annotations__.values())
        return pa.table(list(map(pa.array, columns, kinds)), names=Entry._fields)


def revision_of(*identity: Any) -> int:
    """Return a 60-bit digest of all that decides a slide's vectors."""
    return int(digest(*identity)[:15], 16)


class Store:
    """The tables of the lake at `root`, by name. With a `snapshot`, they are as they were then, and read-only."""

    def __init__(self, root: str, snapshot: Snapshot | None = None) -> None:
        self.root = root
        self._snapshot = snapshot
        self._tables = {name: Table(root, name, schema, self._version(name)) for name, schema in schemas.TABLES.items()}
        self._vectors: dict[tuple[str, int], VectorTable] = {}
        self._contents: dict[str, tuple[object, Contents]] = {}
        self._extractors: tuple[int, dict[str, StoredExtractor]] = (0, {})

    def __getitem__(self, name: str) -> Table:
        return self._tables[name]

    def __reduce__(self) -> tuple[type, tuple[str, Snapshot | None]]:
        return Store, (self.root, self._snapshot)

    def _version(self, table: str) -> int | None:
        return None if self._snapshot is None else self._snapshot.get(table, 0)

    def tables(self) -> list[Table]:
        """Return the fixed tables, and each extractor's table of vectors."""
        return [*self._tables.values(), *map(self.vectors, self.extractors().values())]

    def unlisted_tables(self) -> list[str]:
        """Find the tables of vectors that belong to no extractor, as when `extractors` is an older backup."""
        system, root = remote.filesystem(self.root)
        found = {info.base_name for info in system.get_file_info(fs.FileSelector(root, allow_not_found=True))}
        # Read second, as an extractor is entered before its table is made.
        found -= {f"{extractor.table}.lance" for extractor in self.extractors().values()}
        names = [match[1] for name in sorted(found) if (match := re.fullmatch(r"(embeddings_\w+)\.lance", name))]
        tables = (Table(self.root, name, schemas.PATCHES) for name in names)
        return [table.uri for table in tables if (dataset := table.open()) is not None and dataset.count_rows()]

    def slides(self, cohort: str) -> list[dict[str, Any]]:
        """Return the rows of `slides` for a cohort, which must exist."""
        slides = self["slides"].read()
        if not (rows := slides.filter(pc.field("cohort") == cohort).to_pylist()):
            raise unknown("cohort", cohort, slides["cohort"].unique().to_pylist())
        return rows

    def extractors(self) -> dict[str, StoredExtractor]:
        """Return all the extractors, by name."""
        dataset = self["extractors"].open()
        if dataset is not None and dataset.version != self._extractors[0]:
            stored = _extractors(dataset.to_table())
            held = {extractor.name: extractor for extractor in stored if self._version(extractor.table) != 0}
            self._vectors = {}  # a name may have been removed and given anew, to a new table
            self._extractors = dataset.version, held
        return self._extractors[1].copy()

    def extractor(self, name: str) -> StoredExtractor:
        """Return an extractor, which must exist."""
        if name not in (known := self.extractors()):
            raise unknown("extractor", name, known)
        return known[name]

    def register(self, new: StoredExtractor) -> None:
        """Give a name to a way of making vectors, or confirm that the name already means just that."""
        if not 0 < len(new.name) <= _LONGEST_NAME:
            raise InputError(f"An extractor's name takes 1 to {_LONGEST_NAME} characters. Choose another.")
        table = self["extractors"]
        if new.name not in self.extractors() and (uri := self.vectors(new).uri) in self.unlisted_tables():
            raise InputError(describe_unlisted(uri))

        def add(rows: pa.Table) -> pa.Table:
            for old in _extractors(rows):
                if old.table == new.table:
                    require_same(old, new)
                    return rows
            row = {"extractor": new.name, "dim": new.dim, "imported": new.imported}
            return pa.concat_tables([rows, table.rows([row | {"record": json.dumps(new.record)}])])

        table.change(add)
        self.vectors(self.extractor(new.name)).create()

    def vectors(self, extractor: StoredExtractor) -> VectorTable:
        """Return an extractor's table of vectors."""
        key = extractor.table, extractor.dim
        if (table := self._vectors.get(key)) is None:
            table = self._vectors[key] = VectorTable(self.root, *key, self._version(extractor.table))
        return table

    def contents(self, extractor: StoredExtractor) -> Contents:
        """Return an extractor's stored slides, divided by whether they still match `slides`."""
        table = self.vectors(extractor)
        dataset = table.create()
        slide_table = self["slides"].open()
        versions = table, dataset.version, slide_table is not None and slide_table.version
        if extractor.name not in self._contents or self._contents[extractor.name][0] != versions:
            columns = self["slides"].read(["cohort", "slide", "patient", "revision"]).to_pydict().values()
            slides = {(cohort, slide): tuple(rest) for cohort, slide, *rest in zip(*columns, strict=True)}
            contents = Contents(table, dataset, {}, {})
            for key, entry in table.slide_index(dataset).items():
                patient, revision = slides.get(key, (None, None))
                valid = entry.patient == patient and (extractor.imported or entry.revision == revision)
                (contents.current if valid else contents.stale)[key] = entry
            self._contents[extractor.name] = versions, contents
        return self._contents[extractor.name][1]

    def reassigned(self, contents: Contents, *, imported: bool) -> dict[Entry, str]:
        """Return the new patient of each slide that is stale only because its patient has changed."""
        rows = self["slides"].read().to_pylist() if contents.stale else []
        return {
            entry: row["patient"]
            for row in rows
            if (entry := contents.stale.get((row["cohort"], row["slide"])))
            and (imported or entry.revision == row["revision"])
        }

    def follow_patients(self) -> None:
        """Carry the vectors of slides that were given to another patient over to that patient."""
        for extractor in self.extractors().values():
            contents = self.contents(extractor)
            moved = self.reassigned(contents, imported=extractor.imported)
            contents.table.rewrite(contents.dataset, list(moved), patients=moved)

    def snapshot(self) -> Snapshot:
        """Return the current version of every table that SQL can read."""
        opened = ((table.name, table.open()) for table in self.tables() if table.name not in _UNSEEN_BY_SQL)
        return {name: dataset.version for name, dataset in opened if dataset is not None}

    def keep(self, snapshot: Snapshot) -> None:
        """Tag a snapshot's versions, so that they outlive compaction."""
        tag = _tag(snapshot)
        for table in self.tables():
            if table.name in snapshot and tag not in (tags := table.create().tags).list():
                try:
                    tags.create(tag, snapshot[table.name])
                except ValueError:
                    if tag not in tags.list():  # otherwise another run has just made it
                        raise

    def kept(self, snapshot: Snapshot) -> "Store":
        """Open a tagged snapshot, without the extractors that have been removed since."""
        opened = {table.name: dataset for table in self.tables() if (dataset := table.open()) is not None}
        held = {name for name, dataset in opened.items() if _tag(snapshot) in dataset.tags.list()}
        if "slides" not in held:
            raise InputError(
                "That run's snapshot was erased by a purge, or by restoring a backup. Read the lake as it is now."
            )
        return Store(self.root, {name: snapshot[name] for name in held})

    def release(self, unwanted: Iterable[Snapshot] | None = None, *, but: Iterable[Snapshot] = ()) -> None:
        """Untag the `unwanted` snapshots or, by default, all of them, except those in `but`."""
        chosen = None if unwanted is None else set(map(_tag, unwanted))
        kept = set(map(_tag, but))
        for table in self.tables():
            if (dataset := table.open()) is not None:
                for tag in dataset.tags.list().keys() - kept:
                    if tag.startswith(_SNAPSHOT) and (chosen is None or tag in chosen):
                        dataset.tags.delete(tag)


def _tag(snapshot: Snapshot) -> str:
    return _SNAPSHOT + digest(snapshot)[:16]


def describe_unlisted(uri: str) -> str:
    """Return the message for a table of vectors that belongs to no extractor."""
    return (
        f"{uri} holds vectors, but the extractors table does not say how they were made, as if it were older. "
        "Restore the extractors.lance that goes with them, or delete that folder."
    )


def differences(old: StoredExtractor, new: StoredExtractor) -> list[str]:
    """List how two extractors differ in the way that they make vectors, whatever their names."""
    before = json.loads(json.dumps({"dim": old.dim, "imported": old.imported, **old.record["method"]}))
    after = json.loads(json.dumps({"dim": new.dim, "imported": new.imported, **new.record["method"]}))
    keys = ["imported"] if old.imported != new.imported else before | after
    return [f"{key} is {before.get(key)}, not {after.get(key)}" for key in keys if before.get(key) != after.get(key)]


def require_same(old: StoredExtractor, new: StoredExtractor) -> None:
    """Refuse `new` unless it has the name of `old`, and makes its vectors in the same way."""
    if old.name != new.name:
        raise InputError(f"{new.name} and {old.name} would both be {old.table} in SQL. Choose another name.")
    if changes := differences(old, new):
        raise InputError(
            f"The lake's {old.name} was made in another way ({some(changes, 3)}), and vectors are never mixed. "
            f"Give the new ones a name of their own (`{'import --extractor' if new.imported else 'embed --as'} NAME`)."
        )


def _extractors(rows: pa.Table) -> list[StoredExtractor]:
    return [
        StoredExtractor(row["extractor"], row["dim"], row["imported"], json.loads(row["record"]))
        for row in rows.to_pylist()
    ]
