"""Whose a slide or a table's row is. Every command and relation that must know asks here."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from slidelake.slides.names import parse_barcode, slide_name

KeyedBy = Literal["patient", "slide", "either"]
"""What a table's identifiers name. With `either`, its header does not say."""

_NUMBER = re.compile(r"(\d+)(\.0+)?")


class Patients:
    """A cohort's patients, as its slides give them."""

    def __init__(self, slides: Iterable[Mapping[str, Any]]) -> None:
        owners = [(row["slide"], row["patient"]) for row in slides]
        self.names = {patient for _, patient in owners}
        self._by_name = Lookup((name, name) for name in self.names)
        self._by_slide = Lookup(owners)

    def find(self, identifier: str) -> str:
        """The patient meant by a name, or else by a slide's name. If there is none, the name that they would have."""
        return self._by_name.get(identifier) or self._by_slide.get(identifier) or self._by_barcode(identifier)

    def of_column(self, identifiers: Sequence[str], keyed_by: KeyedBy) -> list[str | None]:
        """The patient of each identifier, or None where that would be a guess.

        A column of patients may name slides too, and the reverse, but not where the two could be confused.
        """
        confused = bool(self.ambiguous(identifiers))

        def patient(identifier: str) -> str | None:
            named, owner = self._by_name.get(identifier), self._by_slide.get(identifier)
            if keyed_by == "either":
                return None if confused and named != owner else self.find(identifier)
            meant, other = (named, owner) if keyed_by == "patient" else (owner, named)
            if meant or not other:
                return meant or self._by_barcode(identifier)
            if not confused and not _NUMBER.fullmatch(identifier):
                return other
            return self._by_barcode(identifier) if keyed_by == "patient" else None

        return [patient(identifier) for identifier in identifiers]

    def ambiguous(self, identifiers: Iterable[str]) -> list[str]:
        """The identifiers that name one patient, and also a slide of another."""
        readings = ((text, self._by_name.get(text), self._by_slide.get(text)) for text in dict.fromkeys(identifiers))
        return [text for text, named, owner in readings if named and owner and named != owner]

    def _by_barcode(self, identifier: str) -> str:
        barcode = parse_barcode(identifier)
        return (self._by_name.get(barcode.patient) or barcode.patient) if barcode else identifier


class Lookup:
    """Values by name, as it is or as a table may spell it: in another case, as `101.0`, or as a file's name."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._exact = dict(pairs := list(pairs))
        self._alike: dict[str, set[str]] = {}
        for name, value in pairs:
            self._alike.setdefault(_spelling(name), set()).add(value)

    def get(self, name: str) -> str | None:
        if name in self._exact:
            return self._exact[name]
        values = self._alike.get(_spelling(name), set())
        return min(values) if len(values) == 1 else None


def _spelling(name: str) -> str:
    if not name.endswith(stem := slide_name(name)):  # without an extension, `1234/21` is no path but a case number
        name = stem
    name = unicodedata.normalize("NFC", name).casefold()  # macOS keeps accents apart from their letters
    return number[1] if (number := _NUMBER.fullmatch(name)) else name
