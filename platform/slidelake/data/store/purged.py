"""Who was purged, so that the next import does not bring them back. Only salted digests of names are kept."""

import secrets
import unicodedata
from collections.abc import Collection, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from slidelake._util.console import log
from slidelake._util.settings import digest
from slidelake.data.store.store import Store
from slidelake.errors import InputError, counted
from slidelake.slides.names import slide_name

Name = tuple[str, str]
"""A name is a pair: `patient` or `slide`, and then the name itself."""


class Purged:
    """The purged patients and slides of one cohort."""

    def __init__(self, store: Store, cohort: str) -> None:
        self._cohort = cohort
        rows = store["purged"].read()
        self._salt = _salt(rows)
        own = rows.filter(pc.field("cohort_digest") == digest(self._salt, cohort))
        self._digests = set(own["digest"].to_pylist())
        self._caseless_digests = set(own["caseless_digest"].to_pylist())
        slides = store["slides"].read(["patient", "slide"], where=pc.field("cohort") == cohort)
        self._present = {(kind, name) for kind in ("patient", "slide") for name in slides[kind].to_pylist()}

    def __bool__(self) -> bool:
        return bool(self._digests)

    def __contains__(self, name: Name) -> bool:
        """Case is ignored, unless the cohort has someone of exactly that name."""
        if self.has_exactly(name):
            return True
        if not self._digests or name in self._present:
            return False
        return _caseless_digest(self._salt, self._cohort, name) in self._caseless_digests

    def has_exactly(self, name: Name) -> bool:
        """Return whether a name was purged in this very case."""
        return bool(self._digests) and _digest(self._salt, self._cohort, name) in self._digests

    def covers(self, slide: str | None, patient: str | None) -> bool:
        """Return whether a stored slide or patient was purged. In the lake, another case is another person."""
        return self.has_exactly(("slide", slide or "")) or self.has_exactly(("patient", patient or ""))

    def has_slide(self, slide: str, patient: str) -> bool:
        """Return whether a slide that is being added, or its patient, was purged."""
        return ("slide", slide) in self or ("patient", patient) in self

    def has_identifier(self, identifier: str) -> bool:
        """Return whether a table's row names a purged patient or slide."""
        if ("patient", identifier) in self._present:
            return False
        return any(self.has_slide(name, name) for name in {identifier, *_slide_names(identifier)})

    def has_file(self, identifier: str) -> bool:
        """Return whether a table's identifier is the name or path of a purged slide."""
        return any(("slide", name) in self for name in _slide_names(identifier))

    def report(self, count: int, noun: str) -> None:
        """Warn that so many rows or slides were skipped, if any were."""
        if count:
            remedy = "To take it in again, run `slidelake readmit` first"
            log.warning("Skipped %s of what was purged from %s. %s.", counted(count, noun), self._cohort, remedy)


def record_purge(store: Store, cohort: str, names: Mapping[Name, Collection[Name]]) -> None:
    """Keep these patients and slides out. Each comes with its other names, which are readmitted with it."""
    table = store["purged"]

    def add(rows: pa.Table) -> pa.Table:
        salt = _salt(rows)
        added = table.rows(
            {
                "salt": salt,
                "cohort_digest": digest(salt, cohort),
                "group": _digest(salt, cohort, main),
                "digest": _digest(salt, cohort, name),
                "caseless_digest": _caseless_digest(salt, cohort, name),
            }
            for main, others in names.items()
            for name in (main, *others)
        )
        distinct = pa.concat_tables([rows, added]).group_by(rows.column_names).aggregate([])
        return distinct.sort_by("digest")  # the order of the names would be a hint

    table.change(add)


def readmit(store: Store, cohort: str, names: Collection[Name] | None) -> None:
    """Let these names, or with None the whole cohort, be added again."""

    def forget(rows: pa.Table) -> pa.Table:
        salt = _salt(rows)
        own = pc.field("cohort_digest") == digest(salt, cohort)
        if not (kept_out := set(rows.filter(own)["digest"].to_pylist())):
            raise InputError(f"Nothing that was purged is being kept out of {cohort!r}. Check the cohort's name.")
        if names is None:
            return rows.filter(~own)
        for kind, name in names:
            if _digest(salt, cohort, (kind, name)) not in kept_out:
                raise InputError(f"No {kind} {name!r} is being kept out of {cohort}. Check the name.")
        lifted = [_digest(salt, cohort, name) for name in names]
        return rows.filter(~(pc.field("group").isin(lifted) | pc.field("digest").isin(lifted)))

    store["purged"].change(forget)


def _slide_names(identifier: str) -> set[str]:
    """Return the slide names that a cell may mean, as a backslash may be part of a name or of a Windows path."""
    return {slide_name(identifier), slide_name(identifier.replace("\\", "/"))}


def _salt(rows: pa.Table) -> str:
    return rows["salt"][0].as_py() if rows.num_rows else secrets.token_hex(16)


def _digest(salt: str, cohort: str, name: Name) -> str:
    kind, text = name
    return digest(salt, cohort, kind, unicodedata.normalize("NFC", text))


def _caseless_digest(salt: str, cohort: str, name: Name) -> str:
    kind, text = name
    return _digest(salt, cohort, (kind, text.casefold()))
