"""The one number that a patient's page leads with."""

from typing import NamedTuple


class Headline(NamedTuple):
    label: str
    value: float
    limits: tuple[float, float]
    """The ends of its colour scale. They are the model's, so that a slide of low scores alone shows no red."""
    calls: list[str]
    """Sentences on how the model calls a class."""
