"""Other tools' feature files, a slide each: TRIDENT, STAMP 1 and 2, CLAM, and Parquet."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from slidelake.data.store.extractor_record import Method
from slidelake.data.store.vectors import as_corners
from slidelake.errors import SlideError

Format = Literal["trident", "stamp", "stamp1", "clam", "parquet"]

STAMP_1_UM = 256.0
"""This is STAMP 1's usual patch size. Its files do not state theirs."""
_STAMP_1_PX = 224  # its coordinates count the pixels of its patches
_MAX_VALUES = 2**30  # in one array, which is read whole
_METHOD_KEY = b"slidelake_method"
_METHOD = ("encoder", "patch_px", "patch_um", "magnification")
_STAMP_VERSION = "2.1.0"  # the first to read all of our attributes; STAMP refuses files newer than itself


@dataclass(frozen=True)
class Features:
    """What a feature file holds: vectors of shape (patches, dim), and whatever else it states."""

    vectors: np.ndarray
    pixels: np.ndarray | None = None
    """These are the patches' corners at level 0, with shape (patches, 2)."""
    microns: np.ndarray | None = None
    extent: int | None = None
    encoder: str | None = None
    patch_px: int | None = None
    patch_um: float | None = None
    magnification: float | None = None
    size: tuple[int, int] | None = None
    patient: str | None = None
    augmented: int = 0
    """This many rows were left out, as they are altered copies of others."""
    is_stamp_1: bool = False

    @property
    def method(self) -> Method:
        """What the file says of how it was made."""
        return Method(
            encoder=self.encoder, patch_px=self.patch_px, patch_um=self.patch_um, magnification=self.magnification
        )


def read_features(path: Path, stamp_1_um: float) -> Features:
    """Read a file of any known format. `stamp_1_um` is the patch size to assume for STAMP 1."""
    try:
        if not path.is_file():
            raise SlideError("it is not a file, and may be a broken link. Copy it again")
        if path.suffix.lower() == ".pt":
            return _read_tensor(path)
        if path.suffix.lower() == ".parquet":
            return _read_parquet(path)
        with h5py.File(path, "r") as file:
            return _read_stamp(file, stamp_1_um) if "feats" in file else _read_trident(file)
    except (SlideError, ImportError):
        raise
    except Exception as error:  # parsers of damaged files raise errors of every kind
        cause = str(error).splitlines()[0][:150] if str(error) else type(error).__name__
        raise SlideError(f"it is not a readable feature file ({cause}). Copy or extract it again") from None


def _require_fits(shape: tuple[int, ...]) -> None:
    """Refuse an array that is too large to read. A small file may declare one of any size."""
    if math.prod(shape) > _MAX_VALUES:
        raise SlideError(
            f"it declares {' × '.join(f'{side:,}' for side in shape)} values, and the limit is {_MAX_VALUES:,}. "
            "Extract it again, with fewer patches"
        )


def _array(file: h5py.File, name: str) -> np.ndarray:
    dataset = file[name]
    if not isinstance(dataset, h5py.Dataset) or not dataset.shape or dataset.dtype.kind not in "fiub":
        raise SlideError(f"its `{name}` is not an array of numbers. Extract it again")
    _require_fits(dataset.shape)
    if dataset.size and dataset.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:  # the rest would read as 0
        raise SlideError(f"its `{name}` was never written to the end. Extract it again")
    return dataset[()]


def _attribute(attributes: h5py.AttributeManager, name: str, kind: type = str) -> Any:
    value = attributes[name] if name in attributes else "None"  # noqa: SIM401 (`get` is slow to find nothing)
    value = value.decode() if isinstance(value, bytes) else value
    return None if str(value) == "None" else kind(value)


def _read_stamp(file: h5py.File, stamp_1_um: float) -> Features:
    vectors = _array(file, "feats")
    corners = _array(file, "coords") if "coords" in file else None
    attributes = file.attrs
    if _attribute(attributes, "feat_type") not in (None, "tile"):
        raise SlideError("it holds one vector for a whole slide or patient. Import the tile features")
    encoder = _attribute(attributes, "extractor")
    if _attribute(attributes, "unit") == "um" or "tile_size_um" in attributes:
        size = _attribute(attributes, "tile_size_um", float) or _attribute(attributes, "tile_size", float)
        return Features(
            vectors,
            microns=corners,
            encoder=encoder,
            patch_px=_attribute(attributes, "tile_size_px", int),
            patch_um=size,
        )
    original = ~_array(file, "augmented").astype(bool) if "augmented" in file else np.ones(len(vectors), bool)
    if original.shape != (len(vectors),) or (corners is not None and len(corners) != len(vectors)):
        raise SlideError("its arrays differ in their number of rows. Extract it again")
    microns = None if corners is None else corners[original].astype(np.float64) * (stamp_1_um / _STAMP_1_PX)
    return Features(
        vectors[original],
        microns=microns,
        encoder=encoder,
        patch_px=_STAMP_1_PX,
        patch_um=stamp_1_um,
        augmented=int((~original).sum()),
        is_stamp_1=True,
    )


def _read_trident(file: h5py.File) -> Features:
    """Read a file of TRIDENT's, or of CLAM's, which is the same without the attributes."""
    if "features" not in file:
        raise SlideError("it has neither `features` nor `feats`. Import the folder of features, not of patches")
    features = file["features"]
    if "coords" not in file:
        return Features(_array(file, "features"), encoder=_attribute(features.attrs, "encoder"))
    corners = file["coords"]
    size = _attribute(corners.attrs, "level0_width", int), _attribute(corners.attrs, "level0_height", int)
    return Features(
        _array(file, "features"),
        pixels=_array(file, "coords"),
        extent=_attribute(corners.attrs, "patch_size_level0", int),
        encoder=_attribute(features.attrs, "encoder"),
        patch_px=_attribute(corners.attrs, "patch_size", int),
        magnification=_attribute(corners.attrs, "target_magnification", float),
        size=None if None in size else size,
    )


def _read_tensor(path: Path) -> Features:
    import importlib
    import pickle

    torch = importlib.import_module("torch")  # only this format needs it
    try:
        tensor = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        tensor = None
    if not isinstance(tensor, torch.Tensor):
        raise SlideError("it does not hold one bare tensor, and nothing else is loaded. Import CLAM's h5 files")
    _require_fits(tensor.shape)
    return Features(tensor.detach().float().numpy())


def _read_parquet(path: Path) -> Features:
    file = pq.ParquetFile(path)
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        values = max(group.column(index).num_values for index in range(group.num_columns))
        _require_fits((file.metadata.num_rows, values // max(1, group.num_rows)))
    table = file.read()
    if "embedding" not in table.column_names:
        raise SlideError("it has no `embedding` column. If it is a table, keep it out of the folder of features")
    if "slide" in table.column_names and len(table["slide"].unique()) > 1:
        raise SlideError("it holds several slides. Write a file for each")

    def constant(name: str) -> Any:
        return table[name][0].as_py() if name in table.column_names and len(table) else None

    method = json.loads((table.schema.metadata or {}).get(_METHOD_KEY, "{}"))
    if not isinstance(method.get("encoder"), str | None):
        raise ValueError("its encoder is not a name")
    vectors = np.stack(table["embedding"].to_numpy()) if len(table) else np.empty((0, 0))
    return Features(
        vectors,
        as_corners(table, "x", "y"),
        as_corners(table, "x_um", "y_um"),
        constant("extent"),
        patient=None if constant("patient") is None else str(constant("patient")),
        **{key: method.get(key) for key in _METHOD},
    )


def write_parquet(path: Path, rows: pa.Table, features: Features) -> None:
    """Write a slide's stored rows as Parquet, with their method in its metadata."""
    pq.write_table(rows.replace_schema_metadata({_METHOD_KEY: json.dumps(features.method)}), path)


def write_features(path: Path, features: Features, format: Format, slide: str) -> None:
    """Write a slide's features as HDF5, in any format but Parquet."""
    in_microns = format in ("stamp", "stamp1")
    corners = features.microns if in_microns else features.pixels
    if corners is None and (features.microns is not None or features.pixels is not None):
        raise SlideError(
            f"{format} counts in {'micrometres' if in_microns else 'pixels'}, and its µm/px is not known. "
            "Import it again, with `import --mpp` or after add-slides; or export parquet"
        )
    with h5py.File(path, "w") as file:
        if in_microns:
            file["feats"] = features.vectors
        else:
            file["features"] = features.vectors.astype(np.float32)
        if corners is not None:
            stamp_1_pixel = (features.patch_um or STAMP_1_UM) / _STAMP_1_PX
            scaled = corners.astype(np.float64) / stamp_1_pixel if format == "stamp1" else corners
            kinds = {"stamp": np.float32, "stamp1": np.float32, "trident": np.int64, "clam": np.int32}
            file["coords"] = scaled.astype(kinds[format])
        if format == "stamp":
            known = {
                "extractor": features.encoder,
                "tile_size_um": features.patch_um,
                "tile_size_px": features.patch_px,
            }
            file.attrs.update({key: value for key, value in known.items() if value is not None})
            file.attrs.update({"unit": "um", "feat_type": "tile", "stamp_version": _STAMP_VERSION})
        if format == "trident":
            _describe_for_trident(file, features, slide)


def _describe_for_trident(file: h5py.File, features: Features, name: str) -> None:
    file["features"].attrs.update({"name": name, "encoder": features.encoder or "None"})
    if "coords" in file:
        ratio = features.extent and features.patch_px and features.extent / features.patch_px
        width, height = features.size or (None, None)
        attributes = {
            "name": name,
            "patch_size": features.patch_px,
            "patch_size_level0": features.extent,
            "target_magnification": features.magnification,
            "level0_magnification": ratio and features.magnification and round(ratio * features.magnification),
            "level0_width": width,
            "level0_height": height,
        }
        file["coords"].attrs.update({key: "None" if value is None else value for key, value in attributes.items()})
