"""Which µm/px to believe. Objective power never stands in: a "20×" scan may be 0.23 µm/px."""

import statistics
from collections.abc import Mapping

from slidelake.errors import SlideError

FINEST_MPP = 0.05  # these two are the limits of what a user may give
COARSEST_MPP = 10.0
# Oil scans at 100× state about 0.1. A file that states less is more likely a 20× or 40× scan, off by a factor of ten.
_FINEST_STATED_MPP = 0.08
_FAR_FROM_COHORT = 3.0  # 20× and 40× scans, which cohorts often mix, are nearer
_MICRONS_PER_UNIT = {"nm": 1e-3, "µm": 1.0, "μm": 1.0, "um": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}
_MICRONS_PER_UNIT |= {"nanometer": 1e-3, "micrometer": 1.0, "micron": 1.0, "millimeter": 1e3, "meter": 1e6}
_FINEST_SCREEN_MPP = 25_400 / 601  # 600 dpi
_REMEDY = "Give its µm/px with --mpp, or in a manifest's mpp column"

Stated = tuple[float, float] | None


def believe(stated: Stated) -> float:
    """Return the µm/px that a file states, or refuse the slide if that is missing or implausible."""
    if stated is None:
        raise SlideError(f"it does not state its scale. {_REMEDY}")
    across, down = stated
    if is_overview(stated):
        raise SlideError(
            f"at {across:.4g} µm/px it is an overview, too coarse for patches. Add the full scan or, "
            "if that scale is wrong, give the right one in a manifest's mpp column"
        )
    if not is_believable(stated):
        raise SlideError(f"it states {across:.4g} µm/px, which is no scanner's. {_REMEDY}")
    if abs(down / across - 1) > 0.02:
        raise SlideError(f"its pixels are not square ({across:.4g} × {down:.4g} µm). {_REMEDY}")
    return across


def is_overview(stated: Stated) -> bool:
    """Say whether a scale is too coarse for patches but too fine for a screen's, and so is true. --mpp leaves it."""
    return stated is not None and COARSEST_MPP < stated[0] < _FINEST_SCREEN_MPP


def is_believable(stated: Stated) -> bool:
    """Say whether a scanner could have the stated scale."""
    return stated is not None and _FINEST_STATED_MPP <= stated[0] <= COARSEST_MPP


def stated_or(stated: Stated, tagged: Stated) -> Stated:
    """Return a format's own statement of the scale or, where that is unusable, plausible TIFF resolution tags."""
    unusable = not is_believable(stated) and not is_overview(stated)
    return tagged if unusable and is_believable(tagged) else stated


def in_microns(length: float, unit: str) -> float:
    """Convert a length to µm. It is 0 if the unit is not a length, such as `pixel`."""
    return length * _MICRONS_PER_UNIT.get(unit, 0.0)


def as_stated(across: float | None, down: float | None) -> Stated:
    """Pair a file's µm/px across and down. With only the first, pixels are taken to be square."""
    return (across, down or across) if across else None


def far_from_others(mpps: Mapping[str, float]) -> tuple[float, list[str]]:
    """Return the usual scale of some slides, and the slides that are far from it."""
    usual = statistics.median_low(mpps.values())
    return usual, [slide for slide, mpp in mpps.items() if max(mpp / usual, usual / mpp) > _FAR_FROM_COHORT]
