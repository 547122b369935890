"""Bringing other tools' feature files into the lake."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from slidelake.console import log, progress
from slidelake.errors import InputError, SlideError, counted, refuse, some
from slidelake.ingest.catalogue import Naming, SlideRow, change_slides, from_name, warn_of_own_patients
from slidelake.ingest.formats import SUFFIXES, Features, read_features
from slidelake.ingest.manifest import Listing, read_manifest, store_own_columns
from slidelake.store.store import Store, StoredExtractor, require_same, revision_of
from slidelake.store.vectors import gather, slide_rows
from slidelake.threads import ahead

_LARGEST_COORDINATE = 2**31 - 1
_SMALLEST_NORMAL = float(np.finfo(np.float16).tiny)


def import_features(
    store: Store,
    cohort: str,
    paths: Sequence[str | os.PathLike[str]],
    *,
    extractor: str,
    patient_regex: str | None = None,
    manifest: Path | None = None,
    mpp: float | None = None,
) -> dict[str, int]:
    """Count the slides that were imported, and those that were there already."""
    if mpp is not None and not 0 < mpp < float("inf"):
        raise InputError(f"--mpp {mpp:g} is not a scale. Give µm per pixel: about 0.25 at 40×, or 0.5 at 20×.")
    if not cohort.strip():
        raise InputError("Give the cohort a name.")
    files = _find(paths)
    importer = _Importer(store, cohort, extractor, Naming(patient_regex), manifest, mpp)
    with progress("Importing", len(files)) as show:
        slides = (slide for file in _read_once(files) if (slide := importer.read(file)))
        for group in ahead(gather(slides, lambda slide: slide[1].nbytes), depth=1):
            importer.store(group)
            show(importer.counts.total(), f"{importer.counts.total():,} of {len(files):,} files")
    own = {name: it.own for name, it in importer.listed.items() if it.own and name in importer.accepted}
    store_own_columns(store, cohort, own)
    if importer.counts:
        log.info("Slides: %s.", ", ".join(f"{count:,} {what}" for what, count in importer.counts.items()))
    for (noun, note), count in importer.notes.items():
        log.warning("%s %s.", counted(count, noun), note)
    if absent := importer.listed.keys() - {file.stem for file in files}:
        log.warning(
            "%s lists %s with no feature file: %s.", manifest, counted(len(absent), "slide"), some(sorted(absent))
        )
    warn_of_own_patients(importer.new)
    refuse(importer.failures, total=len(files), what="files were refused")
    return dict(importer.counts)


def _read_once(files: Sequence[Path]) -> Iterator[Path]:
    """The kernel fetches files ahead, or h5py would wait for the disk with the GIL held; it need not keep them."""

    def advise(file: Path, advice: str) -> Path:
        with suppress(OSError, AttributeError), file.open("rb") as opened:  # macOS takes no advice
            os.posix_fadvise(opened.fileno(), 0, 0, getattr(os, advice))
        return file

    for file in ahead((advise(it, "POSIX_FADV_WILLNEED") for it in files), depth=16):
        yield file
        advise(file, "POSIX_FADV_DONTNEED")


def _find(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    files: dict[str, Path] = {}
    for path in map(Path, paths):
        if not (found := list(_below(path))):
            raise InputError(f"{path} holds no feature files ({', '.join(SUFFIXES)}). Check the path.")
        for file in found:
            if (other := files.setdefault(file.stem, file)) != file:
                raise InputError(f"{other} and {file} are of the same slide. Import one extractor's folder at a time.")
    return list(files.values())


def _below(path: Path) -> Iterator[Path]:
    found = [path] if path.is_file() else sorted(path.rglob("[!.]*"))
    found = [file for file in found if file.suffix.lower() in SUFFIXES]
    fuller = {file.stem for file in found if file.suffix != ".pt"}  # CLAM writes both; only h5 has coordinates
    yield from (file for file in found if file.suffix != ".pt" or file.stem not in fuller)


class _Importer:
    def __init__(
        self, store: Store, cohort: str, name: str, naming: Naming, manifest: Path | None, mpp: float | None
    ) -> None:
        self._store, self._cohort, self._name, self._naming, self._mpp = store, cohort, name, naming, mpp
        self._known = {row["slide"]: row for row in store["slides"].read().to_pylist() if row["cohort"] == cohort}
        self.listed = _listings(manifest) if manifest else {}
        self._extractor = store.extractors().get(name)
        if self._extractor and not self._extractor.imported:
            raise InputError(f"The lake's {name} was embedded here, and vectors are never mixed. Choose another name.")
        self._stored = store.contents(self._extractor).current if self._extractor else {}
        self.counts: Counter[str] = Counter()
        self.notes: Counter[tuple[str, str]] = Counter()
        self.failures: dict[str, str] = {}
        self.new: list[SlideRow] = []
        self.accepted: set[str] = set()

    def read(self, file: Path) -> tuple[SlideRow, pa.Table] | None:
        try:
            return self._read(file)
        except InputError as error:
            self.failures[str(file)] = str(error).rstrip(".")
            return None

    def _read(self, file: Path) -> tuple[SlideRow, pa.Table] | None:
        features, slide = _checked(read_features(file)), file.stem
        if self.listed and slide not in self.listed:
            raise SlideError("the manifest does not list it. Add its row")
        listing = self.listed.get(slide)
        stated = self._naming.stated(slide, listing.patient if listing else None)
        if features.patient and slide not in self._known:
            stated.setdefault("patient", features.patient)
        row = self._known.get(slide, from_name(slide)) | stated | ((listing and listing.described) or {})
        if not row.get("uri"):  # else the slide's own file has the last word
            row["mpp"] = (listing and listing.mpp) or self._mpp or row.get("mpp")
            row["width"], row["height"] = features.size or (row.get("width"), row.get("height"))
        features = _converted(features, row["mpp"])
        self._register(features)
        self.accepted.add(slide)
        content = xxhash.xxh3_128()
        for array in (features.vectors, features.pixels, features.microns):
            content.update(b"" if array is None else np.ascontiguousarray(array).data)
        revision = revision_of(self._cohort, slide, content.hexdigest())
        entry = self._stored.get((self._cohort, slide))
        if entry and entry.revision == revision and row == self._known.get(slide):
            self.counts["there already"] += 1
            return None
        self._note(features)
        self.new += [] if slide in self._known else [stated]
        identity = {
            "cohort": self._cohort,
            "patient": row["patient"],
            "slide": slide,
            "extractor": self._name,
        }
        return row, slide_rows(
            features.vectors,
            pixels=features.pixels,
            microns=features.microns,
            extent=features.extent,
            revision=revision,
            unreadable=0,
            background=0,
            **identity,
        )

    def _register(self, features: Features) -> None:
        extractor = StoredExtractor(self._name, features.vectors.shape[1], True, {"method": features.method})
        if self._extractor is None:
            self._store.register(extractor)
            self._extractor = extractor
        require_same(self._extractor, extractor)

    def _note(self, features: Features) -> None:
        if features.pixels is None and features.microns is None:
            self.notes["file", "had no coordinates, so models and heatmaps that need them will refuse"] += 1
        elif features.pixels is None or features.microns is None:
            lacking = "x and y" if features.pixels is None else "x_um and y_um"
            self.notes["slide", f"had no known µm/px, so {lacking} are NULL (add the slides first, or give --mpp)"] += 1
        if features.augmented:
            self.notes["row", "marked as augmented copies stayed out"] += features.augmented

    def store(self, group: list[tuple[SlideRow, pa.Table]]) -> None:
        assert self._extractor
        table = self._store.vectors(self._extractor)
        staged = table.stage([rows for _, rows in group])

        def enter(slides: dict[str, SlideRow]) -> None:
            for row, _ in group:  # only what is new, so as not to undo another writer's change
                known = self._known.get(row["slide"], {})
                news = {key: value for key, value in row.items() if value != known.get(key)}
                slides[row["slide"]] = slides.get(row["slide"], row) | news

        change_slides(self._store, self._cohort, enter)
        table.commit([staged])
        self.counts["imported"] += len(group)


def _listings(manifest: Path) -> dict[str, Listing]:
    listings: dict[str, Listing] = {}
    for listing in read_manifest(manifest, None):
        if (first := listings.setdefault(_stem(listing.file), listing)).patient != listing.patient:
            raise InputError(f"{manifest} gives {listing.file} to {first.patient} and to {listing.patient}. Keep one.")
    return listings


def _stem(file: str) -> str:
    """A manifest may name a slide, its image or its feature file."""
    name = file.rpartition("/")[2]
    stem, _, suffix = name.rpartition(".")
    return stem.removesuffix(".ome") if stem and suffix[:1].isalpha() and len(suffix) <= 7 else name


def _checked(features: Features) -> Features:
    vectors = features.vectors
    if not vectors.size:
        raise SlideError("it holds no patches. Leave it out")
    if vectors.ndim != 2 or vectors.dtype.kind not in "fiu":
        raise SlideError(f"it holds {vectors.dtype} of shape {vectors.shape}, not a row of numbers per patch")
    for corners in (features.pixels, features.microns):
        if corners is not None and corners.shape != (len(vectors), 2):
            raise SlideError(
                f"it has {len(vectors):,} vectors but coordinates of shape {corners.shape}. Extract it again"
            )
        if corners is not None and not (np.abs(corners) < _LARGEST_COORDINATE).all():
            raise SlideError("its coordinates are not places on a slide. Extract it again")
    halves = vectors
    if vectors.dtype != np.float16:  # Arrow converts with vector instructions, and NumPy does not
        with np.errstate(over="ignore"):
            wide = pa.array(vectors.ravel().astype(np.float32, copy=False))
        halves = pc.cast(wide, pa.float16()).to_numpy().reshape(vectors.shape)
    # As integers, the greatest signed one is the most positive float, and the greatest unsigned the most negative.
    largest = np.uint16(max(int(halves.view(kind).max()) & 0x7FFF for kind in (np.int16, np.uint16))).view(np.float16)
    if not np.isfinite(largest):
        raise SlideError("it holds NaN, or values beyond ±65,504, which float16 cannot. Extract or rescale it")
    if largest < _SMALLEST_NORMAL and halves is not vectors and vectors.any():
        raise SlideError("all its values are too small for float16 to hold. Rescale them")
    return replace(features, vectors=halves)


def _converted(features: Features, mpp: float | None) -> Features:
    pixels, microns, extent = features.pixels, features.microns, features.extent
    if mpp and pixels is not None and microns is None:
        microns = pixels * mpp
    elif mpp and pixels is None and microns is not None:
        pixels, extent = microns / mpp, round(features.patch_um / mpp) if features.patch_um else None
    return replace(
        features,
        pixels=None if pixels is None else np.rint(pixels).astype(np.int32),
        microns=None if microns is None else microns.astype(np.float32),
        extent=extent,
    )
