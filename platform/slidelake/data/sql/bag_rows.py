"""Reading patients' bags. SQL chooses the slides and patches, and their vectors are then read by address."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from slidelake.data.sql.patients import PatientKey
from slidelake.data.sql.session import Session
from slidelake.data.store.schemas import FIRST_FILTER
from slidelake.data.store.slide_index import Entry
from slidelake.data.store.store import Contents
from slidelake.data.store.vectors import as_corners, as_matrix

NOT_NORMAL = "sample_type IS DISTINCT FROM 'normal'"


@dataclass(frozen=True)
class Part:
    """One slide's share of a bag."""

    cohort: str
    slide: str
    revision: int
    patches: int
    only_patches: np.ndarray | None
    filter_version: int | None = None
    """With `revision`, it says which patch each number means."""

    @property
    def patch_numbers(self) -> np.ndarray:
        """The numbers of the slide's patches that are in the bag."""
        return np.arange(self.patches, dtype=np.int32) if self.only_patches is None else self.only_patches

    def is_of(self, entry: Entry) -> bool:
        """Return whether a stored slide still has the patches that this part was chosen from."""
        same_filter = (entry.filter_version or FIRST_FILTER) == (self.filter_version or FIRST_FILTER)
        return entry.revision == self.revision and same_filter

    def identity(self) -> list[object]:
        """Return what identifies these patches in the keys of stored fits and clusters."""
        chosen = None if self.only_patches is None else self.only_patches.tolist()
        # Stored fits and clusters of the first filter's slides are keyed without it.
        return [self.revision, chosen] + ([] if self.filter_version in (None, FIRST_FILTER) else [self.filter_version])


def patients_table(patients: list[PatientKey]) -> pa.Table:
    """Return patients as a table of `cohort` and `patient`."""
    columns = {"cohort": [cohort for cohort, _ in patients], "patient": [patient for _, patient in patients]}
    return pa.table(columns, schema=pa.schema(dict.fromkeys(columns, pa.string())))


def assemble_bags(
    session: Session,
    extractor: str,
    patients: list[PatientKey],
    *,
    slides: str = NOT_NORMAL,
    patches: str | None = None,
) -> dict[PatientKey, list[Part]]:
    """Return the bag of each patient who has any vectors. `slides` and `patches` are SQL conditions."""
    session.add("wanted_patients", patients_table(patients))
    rows = session.table(
        session.query("bags", extractor=extractor, patients="FROM wanted_patients", slides=slides, patches=patches)
    )
    bags: dict[PatientKey, list[Part]] = {}
    for row, only in zip(rows.drop_columns("only_patches").to_pylist(), rows["only_patches"], strict=True):
        numbers = only.values.to_numpy() if only.is_valid else None
        part = Part(row["cohort"], row["slide"], row["revision"], row["patches"], numbers, row["filter_version"])
        bags.setdefault((row["cohort"], row["patient"]), []).append(part)
    return bags


def read_part(contents: Contents, part: Part, columns: list[str]) -> pa.Table:
    """Read these columns of a part's patches."""
    rows = contents.table.slide(contents.dataset, contents.current[part.cohort, part.slide], columns)
    return rows if part.only_patches is None else rows.take(part.only_patches)


def read_slides(contents: Contents, parts: list[Part]) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """Read each part's vectors, and its corners in pixels or else in µm, if either is known."""
    slides = []
    for part in parts:
        rows = read_part(contents, part, ["embedding", "x", "y", "x_um", "y_um"])
        pixels = as_corners(rows, "x", "y")
        slides.append((as_matrix(rows["embedding"]), as_corners(rows, "x_um", "y_um") if pixels is None else pixels))
    return slides
