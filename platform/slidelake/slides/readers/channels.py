"""Three separate channels as red, green and blue."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_DYE = re.compile(r"dapi|hoechst|fitc|tritc|gfp|alexa|opal|texas|\bcy ?\d|\baf ?\d{3}", re.IGNORECASE)
_NAMES = [re.compile(rf"(?<![a-z]){name}(?![a-z])", re.IGNORECASE) for name in ("r(ed)?", "g(reen)?", "b(lue)?")]
_COLOURS = ("FF0000", "00FF00", "0000FF")


class Channel(NamedTuple):
    name: str
    colour: str
    """As six hexadecimal digits, or empty."""
    fluorescent: bool = False


def rgb_order(channels: Sequence[Channel]) -> list[int] | None:
    """The numbers of the red, green and blue channel, by their names or else their colours. None for fluorescence."""
    if any(channel.fluorescent or _DYE.search(channel.name) for channel in channels):
        return None
    numbered = list(enumerate(channels))
    by_name = [number for name in _NAMES for number, channel in numbered if name.search(channel.name)]
    by_colour = [number for colour in _COLOURS for number, channel in numbered if channel.colour.upper() == colour]
    return next((order for order in (by_name, by_colour) if sorted(order) == [0, 1, 2]), [0, 1, 2])
