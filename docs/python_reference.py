"""Draw docs/reference/python.md from the docstrings. Run `python docs/python_reference.py` after changing one."""

import inspect
import re
from pathlib import Path
from typing import Any

import slidelake
from slidelake.lake import Lake, StudyResults

PAGE = Path(__file__).parent / "reference" / "python.md"
_MARKER = "<!-- The rest is drawn from the docstrings by docs/python_reference.py. -->\n"
_SECTION = re.compile(r"^(\w+)\n-+\n", re.MULTILINE)
_ENTRY = re.compile(r"^(\S.*)\n((?: +.*\n?)+)", re.MULTILINE)


def documented() -> dict[str, Any]:
    """Return all that users call, by the name under which they call it."""
    methods = {f"lake.{name}": method for name, method in vars(Lake).items() if not name.startswith("_")}
    return {"slidelake.open": slidelake.open, **methods, "StudyResults": StudyResults}


def sections(thing: Any) -> dict[str, str]:
    """Split a NumPy-style docstring by its headings. The text before the first is the `Summary`."""
    summary, *parts = _SECTION.split(inspect.getdoc(thing) or "")
    return {"Summary": summary} | dict(zip(parts[::2], parts[1::2], strict=True))


def entries(section: str) -> dict[str, str]:
    """Map each name of a section, without its type, to the description under it."""
    return {head.partition(" : ")[0]: " ".join(text.split()) for head, text in _ENTRY.findall(section)}


def _signature(function: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def _markdown(name: str, thing: Any) -> str:
    parts = sections(thing)
    blocks = [f"## `{name}`"]
    if inspect.isfunction(thing):
        blocks.append(f"`{name}{_signature(thing)}`")
    blocks.append(parts["Summary"].strip())
    if described := entries(parts.get("Parameters", "") + parts.get("Attributes", "")):
        blocks.append("\n".join(f"- `{names}`: {text}" for names, text in described.items()))
    blocks += [f"Returns `{kind}`. {text}" for kind, text in entries(parts.get("Returns", "")).items()]
    if "Examples" in parts:
        blocks.append(f"```pycon\n{parts['Examples']}\n```")
    return "\n\n".join(blocks)


def page_text() -> str:
    """Return the page as it should be. Its text above the marker is written by hand."""
    introduction = PAGE.read_text("utf-8").partition(_MARKER)[0]
    return introduction + _MARKER + "".join(f"\n{_markdown(name, thing)}\n" for name, thing in documented().items())


if __name__ == "__main__":
    PAGE.write_text(page_text(), "utf-8")
