"""Rendering a page, with its pictures inside it."""

import base64
import io
import math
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
    """Fill one of the templates. The values are escaped, so users' text stays text."""
    return _PAGES.get_template(template).render(version=__version__, **values)


def inline(content: bytes, kind: str) -> str:
    """Return an image's content as a `data:` address."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def inline_picture(picture: Any) -> str:
    """Return a Pillow image as the `data:` address of a JPEG."""
    buffer = io.BytesIO()
    picture.convert("RGB").save(buffer, "jpeg", quality=88)
    return inline(buffer.getvalue(), "jpeg")


def number(value: float | None) -> str:
    """Format a value with about three significant digits."""
    if value is None or math.isnan(value):
        return "undefined"
    if 0.001 <= abs(value) < 10 or value == 0:
        return f"{value:.3f}"
    return f"{value:.3g}" if abs(value) < 1000 else f"{value:,.0f}"


_PAGES.filters["number"] = number


class Headline(NamedTuple):
    """The one number that a patient's page leads with."""

    label: str
    value: float
    limits: tuple[float, float]  # of the colour scale; they are the model's, so that low scores alone show no red
    calls: list[str]  # sentences on how the model calls a class
