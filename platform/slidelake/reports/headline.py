"""The one number that a patient's page leads with."""

from typing import NamedTuple


class Headline(NamedTuple):
    label: str
    value: float
    limits: tuple[float, float] | None
    """The ends of its colour scale, where the model has any: a slide of low scores alone then shows no red."""
