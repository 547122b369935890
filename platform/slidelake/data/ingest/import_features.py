"""Bringing other tools' feature files into the lake."""

import itertools
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from slidelake._util import remote
from slidelake._util.console import log, progress
from slidelake._util.iteration import ahead
from slidelake._util.settings import digest
from slidelake.data.ingest.feature_files import checked, converted, find_features, read_once
from slidelake.data.ingest.feature_formats import STAMP_1_UM, Features, read_features
from slidelake.data.ingest.manifest import Listing, Matcher, read_manifest, store_own_columns
from slidelake.data.ingest.slide_table import Intake, SlideRow, change_slides, read_slides
from slidelake.data.store.identity import Naming
from slidelake.data.store.slide_index import Entry
from slidelake.data.store.store import Store, StoredExtractor, require_same, revision_of
from slidelake.data.store.vectors import as_matrix, gather, slide_rows
from slidelake.errors import InputError, SlideError, counted, refuse, some
from slidelake.slides.files import printable, require_utf8
from slidelake.slides.names import slide_name

_VOTERS = 3


def import_features(
    store: Store,
    cohort: str,
    paths: Sequence[str | os.PathLike[str]],
    *,
    extractor: str,
    patient_regex: str | None = None,
    manifest: str | os.PathLike[str] | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    mpp: float | None = None,
    patch_um: float | None = None,
    replace: bool = False,
) -> dict[str, int]:
    """Store the vectors in feature files under an extractor's name, and count the slides by outcome."""
    if mpp is not None and not 0 < mpp < float("inf"):
        raise InputError(f"--mpp {mpp:g} is not a scale. Give µm per pixel: about 0.25 at 40×, or 0.5 at 20×.")
    if patch_um is not None and not 0 < patch_um < float("inf"):
        raise InputError(f"--patch-um {patch_um:g} is not a size. Give a patch's side in µm, such as 256 or 448.")
    intake = Intake(store, cohort, Naming(patient_regex, replace=replace))
    files, unsearched = find_features(paths)
    listed = None
    if manifest is not None:
        files = [file for file in files if os.path.realpath(file) != os.path.realpath(manifest)]  # it may be Parquet
        with remote.local_copy(remote.resolve(manifest)) as path:
            listed = _match(read_manifest(path, sheet, encoding), files, intake, path.name)
    importer = _Importer(store, cohort, intake, listed, extractor, mpp, patch_um, replace)
    importer.choose_method(files)
    with progress("Importing", len(files)) as show:
        for group in ahead(gather(importer.read_all(files), lambda slide: slide.nbytes), depth=1):
            importer.store(group)
            show(importer.counts.total(), f"{importer.counts.total():,} of {len(files):,} files")
    store_own_columns(store, cohort, {slide: row.own for slide, row in importer.accepted.items() if row.own})
    importer.report()
    refuse(unsearched | importer.failures, total=len(files) + len(unsearched), what="files were refused")
    return dict(importer.counts)


def _match(listings: Sequence[Listing], files: Sequence[Path], intake: Intake, manifest: str) -> dict[Path, Listing]:
    """Find each file's row in the manifest."""
    by_place = {remote.resolve(file): file for file in files}
    matcher = Matcher(listings, by_place)
    listed: dict[Path, Listing] = {}
    absent = set()
    for listing in listings:
        meant = matcher.files(listing)
        name = slide_name(listing.file)
        if meant and (first := listed.setdefault(by_place[meant[0]], listing)).patient != listing.patient:
            raise InputError(f"{manifest} gives {name} to {first.patient} and to {listing.patient}. Keep one.")
        if not meant and not intake.is_purged(name, listing.patient):
            absent.add(listing.file if matcher.namesakes(listing) else name)
    if absent:
        log.warning(
            "%s lists %s with no feature file: %s.", manifest, counted(len(absent), "slide"), some(sorted(absent))
        )
    return listed


@dataclass(frozen=True)
class _Slide:
    """What is to be stored of one file."""

    row: SlideRow
    folder: str
    """This is a digest of where the file lies."""
    vectors: pa.Table | None
    """This is None if the lake has them already."""

    @property
    def nbytes(self) -> int:
        return self.vectors.nbytes if self.vectors else 0


@dataclass
class _Importer:
    _store: Store
    _cohort: str
    _intake: Intake
    _listed: dict[Path, Listing] | None
    _name: str  # the extractor's
    _mpp: float | None
    _patch_um: float | None
    _replace: bool

    def __post_init__(self) -> None:
        self._known = read_slides(self._store, self._cohort)
        # Release 0.1 named an imported slide by `Path.stem`, which leaves extensions such as `.ome` in the name.
        self._by_name = {slide_name(name): row for name, row in self._known.items()} | self._known
        self._extractor = self._store.extractors().get(self._name)
        if self._extractor and not self._extractor.imported:
            raise InputError(
                f"The lake's {self._name} was embedded here, and vectors are never mixed. Choose another name."
            )
        self._contents = self._store.contents(self._extractor) if self._extractor else None
        self._registered = self._extractor is not None
        recorded_um = self._extractor.record["method"].get("patch_um") if self._extractor else None
        self._stamp_1_um = float(self._patch_um or recorded_um or STAMP_1_UM)
        self._notes: Counter[tuple[str, str]] = Counter()
        self._replaced: list[str] = []
        self.counts: Counter[str] = Counter()
        self.failures: dict[str, str] = {}
        self.accepted: dict[str, Listing] = {}

    def choose_method(self, files: Sequence[Path]) -> None:
        """Describe a new extractor as most of its first files do, so that one odd file cannot refuse the rest."""

        def described() -> Iterator[StoredExtractor]:
            for file in files:
                if self._listed is None or file in self._listed:
                    with suppress(SlideError):
                        yield self._describe(checked(read_features(file, self._stamp_1_um)))

        if not self._extractor and len(files) >= _VOTERS:
            votes = list(itertools.islice(described(), _VOTERS))
            self._extractor = next((vote for vote in votes if votes.count(vote) > 1), None)

    def _describe(self, features: Features) -> StoredExtractor:
        return StoredExtractor(self._name, features.vectors.shape[1], True, {"method": features.method})

    def read_all(self, files: Sequence[Path]) -> Iterator[_Slide]:
        for file in read_once(files):
            try:
                if slide := self._read(file):
                    yield slide
            except InputError as error:
                self.failures[printable(file)] = str(error).rstrip(".")

    def _read(self, file: Path) -> _Slide | None:
        require_utf8(name := slide_name(file))
        listing = (self._listed or {}).get(file, Listing(str(file)))
        if self._skips(name, listing):
            return None
        features = checked(read_features(file, self._stamp_1_um))
        if features.patient and self._skips(name, listing, features.patient):
            return None
        if self._listed is not None and file not in self._listed:
            raise SlideError("the manifest does not list it. Add its row")
        known = self._known.get(file.stem) or self._by_name.get(name)  # first under the name that 0.1 gave it
        name = known["slide"] if known else name
        entry = self._contents.current.get((self._cohort, name)) if self._contents else None
        folder = digest(remote.resolve(file.parent))[:16]
        from_same_folder = known is not None and _folders(known).get(self._name) == folder

        mpp = self._scale(listing, known or {})
        features = converted(features, mpp)
        if self._extractor:
            require_same(self._extractor, self._describe(features))
        revision = revision_of(self._cohort, name, _content_digest(features))
        unchanged = entry is not None and entry.revision == revision
        same_vectors = unchanged or (entry is not None and self._holds(entry, features))
        if entry and not (same_vectors or from_same_folder or self._replace):
            raise SlideError(
                f"the cohort's slide {name} has other vectors, which are not known to come from this folder. "
                "If it is another slide, rename the file; to put these in their place, give --replace"
            )
        row = self._intake.row(name, listing, known, same_content=same_vectors, written=features.patient)
        if not row["uri"]:
            row["mpp"] = mpp
            row["width"], row["height"] = features.size or (row["width"], row["height"])
        self._register(features)
        self.accepted[name] = listing
        if unchanged:
            self.counts["there already" if row == known else "updated"] += 1
            return None if row == known and from_same_folder else _Slide(row, folder, None)
        self._note(features)
        self._replaced += [name] if entry else []
        return _Slide(row, folder, self._vector_rows(features, row, revision))

    def _skips(self, name: str, listing: Listing, written: str | None = None) -> bool:
        if purged := self._intake.is_purged(name, listing.patient, written):
            self.counts["purged"] += 1
        return purged

    def _scale(self, listing: Listing, known: SlideRow) -> float | None:
        if known.get("uri"):  # the slide's own file has the last word
            return known["mpp"]
        if listing.mpp is not None and not 0 < listing.mpp < float("inf"):
            raise SlideError(f"the manifest's mpp, {listing.mpp:g}, is not a scale. Give µm per pixel")
        return listing.mpp or self._mpp or known.get("mpp")

    def _holds(self, entry: Entry, features: Features) -> bool:
        """Return whether the lake has these very vectors, though with other coordinates or at another scale."""
        assert self._contents
        if entry.patches != len(features.vectors):
            return False
        stored = self._contents.table.slide(self._contents.dataset, entry, ["embedding"])
        return np.array_equal(as_matrix(stored["embedding"]), features.vectors)

    def _register(self, features: Features) -> None:
        """Register the extractor once a file is accepted, so that a failed import leaves no name behind."""
        if not self._registered:
            self._store.register(extractor := self._describe(features))
            self._extractor = extractor
            self._registered = True

    def _vector_rows(self, features: Features, row: SlideRow, revision: int) -> pa.Table:
        return slide_rows(
            features.vectors,
            pixels=features.pixels,
            microns=features.microns,
            extent=features.extent,
            revision=revision,
            unreadable=0,
            background=0,
            extractor=self._name,
            **{key: row[key] for key in ("cohort", "patient", "slide")},
        )

    def _note(self, features: Features) -> None:
        if features.pixels is None and features.microns is None:
            self._notes["file", "had no coordinates, so models and heatmaps that need them will refuse"] += 1
        elif features.pixels is None or features.microns is None:
            lacking = "x and y" if features.pixels is None else "x_um and y_um"
            remedy = "add the slides first, or give --mpp"
            self._notes["slide", f"had no known µm/px, so {lacking} are NULL ({remedy})"] += 1
        if features.augmented:
            self._notes["row", "marked as augmented copies stayed out"] += features.augmented
        if features.is_stamp_1 and not self._patch_um:
            remedy = "If that is wrong, import them under another name, with --patch-um"
            self._notes["file", f"of STAMP 1 stated no patch size, so {self._stamp_1_um:g} µm was taken. {remedy}"] += 1
        elif self._patch_um not in (None, features.patch_um):
            self._notes["file", "had another format than STAMP 1's, so --patch-um was not used"] += 1

    def store(self, group: list[_Slide]) -> None:
        assert self._extractor
        table = self._store.vectors(self._extractor)
        vectors = [slide.vectors for slide in group if slide.vectors]
        staged = [table.stage(vectors)] if vectors else []

        def enter(slides: dict[str, SlideRow]) -> None:
            for slide in group:  # only what is new, so as not to undo another writer's change
                name = slide.row["slide"]
                known = self._known.get(name, {})
                changes = {key: value for key, value in slide.row.items() if value != known.get(key)}
                row = slides[name] = slides.get(name, slide.row) | changes
                row["feature_folders"] = json.dumps(_folders(row) | {self._name: slide.folder})

        change_slides(self._store, self._cohort, enter)
        if staged:
            table.commit(staged)
            self.counts["imported"] += len(vectors)

    def report(self) -> None:
        if done := [f"{count:,} {what}" for what, count in self.counts.items() if what != "purged"]:
            log.info("Slides: %s.", ", ".join(done))
        if replaced := self._replaced:
            log.warning("Replaced the earlier vectors of %s: %s.", counted(len(replaced), "slide"), some(replaced))
        for (noun, note), count in self._notes.items():
            log.warning("%s %s.", counted(count, noun), note)
        self._intake.report(self.accepted, self.counts["purged"])


def _folders(row: SlideRow) -> dict[str, str]:
    """Return a digest of the folder that a slide's vectors came from, by extractor."""
    return json.loads(row["feature_folders"] or "{}")


def _content_digest(features: Features) -> str:
    content = xxhash.xxh3_128()
    for array in (features.vectors, features.pixels, features.microns):
        content.update(b"" if array is None else np.ascontiguousarray(array).data)
    return content.hexdigest()
