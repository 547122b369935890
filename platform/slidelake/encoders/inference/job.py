"""What goes into the embedding engine, and what comes out."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # opening a lake imports this module, and must not wait for the slide readers
    from slidelake.slides.quality import SlideQuality

MAX_UNREADABLE = 0.05
TIMEOUT_S = 600.0
STARVED_SHARE = 0.2
"""A device that waits for pixels for more of its time than this is limited by decoding."""


@dataclass(frozen=True)
class Job:
    """One pass over a slide, for extractors whose tiling agrees."""

    uri: str
    mpp: float
    extractors: tuple[str, ...]
    max_unreadable: float = MAX_UNREADABLE
    """The share of its patches that damaged tiles may cost before the slide fails."""
    sample: int | None = None  # Embed only about this many patches, evenly spread.
    number: int = 0  # The caller's own name for it.


@dataclass
class Outcome:
    """The result of a job: an entry for each patch in each array, or else why the slide failed."""

    job: Job
    corners: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    extent: int = 0
    tissue_shares: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    sharpness: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    quality: "SlideQuality | None" = None
    vectors: dict[str, np.ndarray] = field(default_factory=dict)
    unreadable: int = 0
    background: int = 0
    failure: str | None = None
    worked_s: float = 0.0
    waited_s: float = 0.0  # How long the device stood idle, for want of this slide's pixels.
