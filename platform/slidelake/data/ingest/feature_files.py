"""Finding feature files, and checking what they hold."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slidelake._util.iteration import ahead
from slidelake.data.ingest.feature_formats import Features
from slidelake.errors import InputError, SlideError
from slidelake.slides.files import printable
from slidelake.slides.names import FEATURE_SUFFIXES, slide_name

_LARGEST_COORDINATE = 2**31 - 1
_LARGEST_DIM = 2**17
_SMALLEST_NORMAL = float(np.finfo(np.float16).tiny)


def find_features(paths: Sequence[str | os.PathLike[str]]) -> tuple[list[Path], dict[str, str]]:
    """Return a file for each slide, and the folders that could not be searched, with the cause."""
    found: dict[Path, None] = {}
    errors: list[OSError] = []
    for path in map(Path, paths):
        below = [file for file in _below(path, errors) if file.suffix.lower() in FEATURE_SUFFIXES]
        if not below and not errors:
            raise InputError(
                f"{printable(path)} holds no feature files ({', '.join(FEATURE_SUFFIXES)}). Check the path."
            )
        found |= dict.fromkeys(below)
    fuller = {slide_name(file) for file in found if file.suffix != ".pt"}  # CLAM writes both; only h5 has coordinates
    files: dict[str, Path] = {}
    for file in found:
        if file.suffix == ".pt" and slide_name(file) in fuller:
            continue
        other = files.setdefault(slide_name(file), file)
        if other != file and os.path.realpath(other) != os.path.realpath(file):
            raise InputError(
                f"{printable(other)} and {printable(file)} are of the same slide, by their names. Import one "
                "extractor's folder at a time or, if they are of different slides, rename one."
            )
    causes = {printable(error.filename): f"it cannot be searched ({error.strerror})" for error in errors}
    return list(files.values()), causes


def _below(path: Path, errors: list[OSError]) -> list[Path]:
    if not path.is_dir():
        return [path] if path.exists() else []
    files = []
    for folder, folders, names in os.walk(path, onerror=errors.append):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(files)


def read_once(files: Sequence[Path]) -> Iterator[Path]:
    """Yield files as the kernel reads them ahead, then let it forget them. h5py waits with the GIL held."""

    def advise(file: Path, advice: str) -> Path:
        with suppress(OSError, AttributeError):  # macOS takes no advice
            if file.is_file():  # opening a pipe would wait for ever
                with file.open("rb") as opened:
                    os.posix_fadvise(opened.fileno(), 0, 0, getattr(os, advice))
        return file

    for file in ahead((advise(file, "POSIX_FADV_WILLNEED") for file in files), depth=16):
        yield file
        advise(file, "POSIX_FADV_DONTNEED")


def checked(features: Features) -> Features:
    """Return the features with float16 vectors, or raise a `SlideError` if they cannot be used."""
    vectors = features.vectors
    if not vectors.size:
        raise SlideError("it holds no patches. Leave it out")
    if vectors.ndim != 2 or vectors.dtype.kind not in "fiu":
        raise SlideError(f"it holds {vectors.dtype} of shape {vectors.shape}, not a row of numbers per patch")
    if vectors.shape[1] > _LARGEST_DIM:
        raise SlideError(f"its vectors have {vectors.shape[1]:,} values, and the limit is {_LARGEST_DIM:,}")
    for corners in (features.pixels, features.microns):
        if corners is not None and corners.shape != (len(vectors), 2):
            raise SlideError(
                f"it has {len(vectors):,} vectors but coordinates of shape {corners.shape}. Extract it again"
            )
        _require_places(corners)
    sizes = (features.extent, features.patch_px, features.patch_um, features.magnification, *(features.size or ()))
    if not all(size is None or (isinstance(size, int | float) and 0 <= size < _LARGEST_COORDINATE) for size in sizes):
        raise SlideError("it states a size, of its patches or its slide, that cannot be. Extract it again")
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


def converted(features: Features, mpp: float | None) -> Features:
    """Return the features with coordinates in both pixels and µm, if the scale is known."""
    pixels = features.pixels
    microns = features.microns
    extent = features.extent
    if mpp and pixels is not None and microns is None:
        microns = pixels * mpp
    elif mpp and pixels is None and microns is not None:
        pixels = microns / mpp
        extent = round(features.patch_um / mpp) if features.patch_um else None
    _require_places(pixels)
    if extent and extent >= _LARGEST_COORDINATE:
        raise SlideError("its patches are larger than any slide. Check its µm/px")
    return replace(
        features,
        pixels=None if pixels is None else np.rint(pixels).astype(np.int32),
        microns=None if microns is None else microns.astype(np.float32),
        extent=extent,
    )


def _require_places(corners: np.ndarray | None) -> None:
    if corners is not None and not (corners.dtype.kind in "fiu" and (np.abs(corners) < _LARGEST_COORDINATE).all()):
        raise SlideError("its coordinates are not places on a slide. Extract it again")
