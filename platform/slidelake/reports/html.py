"""Rendering a page, with its pictures inside it."""

import base64
import io
from typing import Any, NamedTuple

import jinja2

from slidelake._util.version import __version__

_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("slidelake.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def render(template: str, **values: Any) -> str:
    return _PAGES.get_template(template).render(version=__version__, **values)


def inline(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def inline_picture(picture: Any) -> str:
    picture.convert("RGB").save(buffer := io.BytesIO(), "jpeg", quality=88)
    return inline(buffer.getvalue(), "jpeg")


def number(value: float | None) -> str:
    if value is None or value != value:
        return "undefined"
    return (
        f"{value:.3f}"
        if 0.001 <= abs(value) < 10 or value == 0
        else f"{value:.3g}"
        if abs(value) < 1000
        else f"{value:,.0f}"
    )


_PAGES.filters["number"] = number


class Headline(NamedTuple):
    """The one number that a patient's page leads with."""

    label: str
    value: float
    limits: tuple[float, float]
    """The ends of its colour scale. They are the model's, so that a slide of low scores alone shows no red."""
    calls: list[str]
    """Sentences on how the model calls a class."""
