"""Turning whatever goes wrong in a library into the refusal of one slide."""

import importlib
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from PIL import Image

from slidelake.errors import SlideError


@contextmanager
def refusing() -> Iterator[None]:
    """Turn any error in a `with` block into a `SlideError`."""
    try:
        yield
    except SlideError:
        raise
    except Image.DecompressionBombError:
        raise too_large() from None
    except Exception as error:  # parsers of damaged files raise errors of every kind
        raise SlideError(f"it cannot be opened as a slide ({first_line(error)}). Copy or export it again") from None


def too_large() -> SlideError:
    """Return the error for an image that would have to be decoded whole, and is too large for that."""
    return SlideError("the picture is too large to read whole. Convert it to a tiled TIFF")


def first_line(error: Exception) -> str:
    """Return the first line of an error's message, or else the name of its type."""
    return str(error).partition("\n")[0] or type(error).__name__


def import_extra(module: str, reason: str) -> ModuleType:
    """Import a module of the `formats` extra, or refuse the slide. `reason` says why it is needed."""
    try:
        return importlib.import_module(module)
    except ImportError:
        remedy = "Wherever slides are read, run this in a clone of slidelake: pip install '.[formats]'"
        raise SlideError(f"{reason}, and {module} is needed to read it. {remedy}") from None


def try_in_subprocess(library: str, statement: str, path: Path) -> None:
    """Run a statement that opens `path` in a process of its own, since incomplete metadata can crash a library."""
    program = f"import sys, {library.lower()}; path = sys.argv[1]; {statement}"
    if subprocess.run([sys.executable, "-P", "-c", program, path], capture_output=True, check=False).returncode < 0:
        raise SlideError(f"opening it crashes {library}. Copy or export it again")
