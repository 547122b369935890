"""Deciding which patient a slide or a table's row belongs to, for every command and relation."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from slidelake._util.iteration import grouped
from slidelake.errors import InputError, SlideError
from slidelake.slides.names import parse_barcode, slide_name

KeyedBy = Literal["patient", "slide", "either"]
"""This says what a table's identifiers name. With `either`, its header does not tell."""

_NUMBER = re.compile(r"(\d+)(\.0+)?")
_PATIENT_HEADER = re.compile(r"patient|case|subject|participant|donor", re.IGNORECASE)
_SLIDE_HEADER = re.compile(r"slide|(?<!pro)file|wsi|image|path$", re.IGNORECASE)


def from_name(slide: str) -> dict[str, Any]:
    """Return the columns of `slides` that a slide's name alone gives."""
    barcode = parse_barcode(slide)
    return {"slide": slide, "patient": slide} | (vars(barcode) if barcode else {})


def is_summary(identifier: str) -> bool:
    """Return whether an identifier heads a spreadsheet's row of totals."""
    return identifier.casefold() in ("total", "totals", "grand total", "sum", "mean", "average")


def without_decimals(identifiers: Sequence[str | None]) -> list[str | None]:
    """Turn `101.0`, as pandas writes it, into `101`, unless the column holds names such as `1.1`."""
    if all(_NUMBER.fullmatch(text) for text in identifiers if text):
        return [text and text.partition(".")[0] for text in identifiers]
    return list(identifiers)


class Naming:
    """Finds a slide's patient: from a manifest, or else a pattern, the file itself, a barcode or its name."""

    def __init__(self, pattern: str | None, *, replace: bool = False, refine: bool = False) -> None:
        """Take a pattern. It reassigns known slides with `replace` or, if nobody said whose they are, `refine`."""
        try:
            self._pattern = re.compile(pattern) if pattern else None
        except re.error as error:
            raise InputError(f"--patient-regex {pattern!r} is not a regular expression: {error}.") from None
        self._replace = replace
        self._refine = refine

    def given(self, slide: str, listed: str | None = None, written: str | None = None) -> str | None:
        """Return the patient that a manifest lists, the pattern finds or the file states, if there is one."""
        if listed:
            barcode = parse_barcode(listed)
            return barcode.patient if barcode else listed
        if not self._pattern:
            return written
        if not (found := self.found(slide)):
            raise SlideError(f"its name does not match --patient-regex {self._pattern.pattern!r}. Widen that")
        return found

    def found(self, slide: str) -> str | None:
        """Return the patient that the pattern finds in a slide's name, if it finds one."""
        if not self._pattern or not (match := self._pattern.search(slide)):
            return None
        return match["patient" if "patient" in self._pattern.groupindex else min(1, self._pattern.groups)]

    def of_new(self, slide: str, listed: str | None = None, written: str | None = None) -> str:
        """Return the patient of a slide that the cohort does not have yet."""
        return self.given(slide, listed, written) or from_name(slide)["patient"]

    def of_known(
        self, known: Mapping[str, Any], slide: str, listed: str | None, written: str | None, *, same_content: bool
    ) -> str:
        """Return the patient of a slide that the cohort has. Without `same_content`, only its name is known."""
        patient = known["patient"]
        unstated = known["patient"] == from_name(known["slide"])["patient"]
        if self._replace:
            return self.given(slide, listed, written) or patient
        claimed = self.given(slide, listed) if listed else written
        if claimed not in (None, patient) and not same_content and not unstated:
            raise SlideError(
                f"it is given to {claimed}, but the cohort's slide {known['slide']} is {patient}'s. "
                "If it is another slide, rename the file; to correct the patient, give --replace"
            )
        if listed or (unstated and self._refine):
            return self.given(slide, listed) or patient
        return patient


class Patients:
    """A cohort's patients, as its slides give them."""

    def __init__(self, slides: Iterable[Mapping[str, Any]]) -> None:
        owners = [(row["slide"], row["patient"]) for row in slides]
        self.names = {patient for _, patient in owners}
        self._by_name = Lookup((name, name) for name in self.names)
        self._by_slide = Lookup(owners)

    def find(self, identifier: str) -> str:
        """Return the patient that a name or a slide's name means or, if none, the name that they would have."""
        return self._by_name.get(identifier) or self._by_slide.get(identifier) or self._by_barcode(identifier)

    def of_column(self, identifiers: Sequence[str], keyed_by: KeyedBy) -> list[str | None]:
        """Return the patient of each identifier, or None where that would be a guess.

        A column of patients may name slides too, and the reverse, but not where the two could be confused.
        """
        confused = bool(self.ambiguous(identifiers))

        def patient(identifier: str) -> str | None:
            named = self._by_name.get(identifier)
            owner = self._by_slide.get(identifier)
            if keyed_by == "either":
                return None if confused and named != owner else self.find(identifier)
            meant, other = (named, owner) if keyed_by == "patient" else (owner, named)
            if meant or not other:
                return meant or self._by_barcode(identifier)
            if not confused and not _NUMBER.fullmatch(identifier):
                return other
            return self._by_barcode(identifier) if keyed_by == "patient" else None

        return [patient(identifier) for identifier in identifiers]

    def keyed_by(self, header: str, identifiers: Iterable[str]) -> KeyedBy:
        """Return what a column names, going by its header or else by which of the cohort's names it holds."""
        patients = bool(_PATIENT_HEADER.search(header))
        slides = bool(_SLIDE_HEADER.search(header))
        if patients == slides and not self.ambiguous(distinct := set(identifiers)):
            named, owned = (set(filter(names.get, distinct)) for names in (self._by_name, self._by_slide))
            patients = named > owned
            slides = owned > named
        return "either" if patients == slides else "patient" if patients else "slide"

    def ambiguous(self, identifiers: Iterable[str]) -> list[str]:
        """Return the identifiers that name one patient, and also a slide of another."""
        readings = ((text, self._by_name.get(text), self._by_slide.get(text)) for text in dict.fromkeys(identifiers))
        return [text for text, named, owner in readings if named and owner and named != owner]

    def _by_barcode(self, identifier: str) -> str:
        barcode = parse_barcode(identifier)
        return (self._by_name.get(barcode.patient) or barcode.patient) if barcode else identifier


class Lookup:
    """A mapping that also takes a name as a table may spell it: in another case, as `101.0`, or as a file."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._exact = dict(pairs)
        self._alike = grouped((_spelling(name), value) for name, value in self._exact.items())

    def get(self, name: str) -> str | None:
        """Return a name's value, or None if the name is unknown or could mean several."""
        if name in self._exact:
            return self._exact[name]
        if (stem := _without_extension(name)) in self._exact:
            return self._exact[stem]
        values = set(self._alike.get(_spelling(name), ()))
        return min(values) if len(values) == 1 else None


def _without_extension(name: str) -> str:
    """Apply `slide_name` to a cell only if it has an extension: `1234/21` is a case number, and no path."""
    stem = slide_name(name.replace("\\", "/"))
    return name if name.endswith(stem) else stem


def _spelling(name: str) -> str:
    name = unicodedata.normalize("NFC", _without_extension(name))  # macOS parts accents from letters
    name = name.casefold().strip()  # a file's name may end in a space, but a cell is read without it
    return number[1] if (number := _NUMBER.fullmatch(name)) else name
