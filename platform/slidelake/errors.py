"""Failures that a user can act on. The command line shows their message and no traceback."""

import difflib
from collections.abc import Iterable


class SlidelakeError(Exception):
    """The work failed, in whole or in part."""


class InputError(SlidelakeError):
    """A file, name or setting is wrong."""


class SlideError(InputError):
    """One slide cannot be used. The others can go on."""


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit:,} more" if len(texts) > limit else "")


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"There is no {kind} {name!r}.{hint} Known: {some(choices, 30) or 'none yet'}.")
