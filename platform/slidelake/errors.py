"""Failures that a user can act on. The command line shows their message and no traceback."""

import difflib
from collections.abc import Iterable, Mapping, Sequence

_LISTED = 200


class SlidelakeError(Exception):
    """The work failed, in whole or in part."""


class InputError(SlidelakeError):
    """A file, name or setting is wrong."""


class SlideError(InputError):
    """One slide cannot be used. The others can go on."""


class PartlyFailedError(SlidelakeError):
    """Some slides or files failed. The work on the others is done and stored."""

    def __init__(self, summary: str, failures: Mapping[str, str]) -> None:
        self.failures = dict(failures)
        super().__init__(itemised(summary, [f"{name}: {cause}." for name, cause in failures.items()]))


class AllRefusedError(PartlyFailedError, InputError):
    """None of the files given could be used."""


def refuse(failures: Mapping[str, str], *, total: int, what: str) -> None:
    """Raise an error that lists the failures, if there are any. `what` follows "3 of 10" in its first line."""
    if failures:
        kind = AllRefusedError if len(failures) == total else PartlyFailedError
        raise kind(f"{len(failures):,} of {total:,} {what}:", failures)


def itemised(summary: str, lines: Sequence[str]) -> str:
    """Return a message with an indented line for each item, and a count of those too many to list."""
    more = [f"and {len(lines) - _LISTED:,} more"] if len(lines) > _LISTED else []
    return "\n  ".join([summary, *lines[:_LISTED], *more])


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 slide` or `1,200 patches`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("ch", "ss")) else "s")


def some(names: Iterable[object], limit: int = 5) -> str:
    """Join the first few names, and say how many more there are."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit:,} more" if len(texts) > limit else "")


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for a name that is not known, with the closest one as a hint."""
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"There is no {kind} {name!r}.{hint} Known: {some(choices, 30) or 'none yet'}.")
