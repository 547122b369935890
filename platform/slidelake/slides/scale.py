"""Which µm/px to believe. Objective power never stands in: a "20×" scan may be 0.23 µm/px."""

from slidelake.errors import SlideError

FINEST_MPP, COARSEST_MPP = 0.05, 10.0
_FINEST_SCREEN_MPP = 25_400 / 601  # 600 dpi
_REMEDY = "Give its µm/px with --mpp, or in a manifest's mpp column"

Stated = tuple[float, float] | None


def believe(stated: Stated) -> float:
    if stated is None:
        raise SlideError(f"it does not state its scale. {_REMEDY}")
    across, down = stated
    if is_overview(stated):
        raise SlideError(
            f"at {across:.4g} µm/px it is an overview, too coarse for patches. Add the full scan or, "
            "if that scale is wrong, give the right one in a manifest's mpp column"
        )
    if not FINEST_MPP <= across <= COARSEST_MPP:
        raise SlideError(f"it states {across:.4g} µm/px, which is no scanner's. {_REMEDY}")
    if abs(down / across - 1) > 0.02:
        raise SlideError(f"its pixels are not square ({across:.4g} × {down:.4g} µm). {_REMEDY}")
    return across


def is_overview(stated: Stated) -> bool:
    """Coarse, but too fine to be a screen's or a printer's resolution: a true scale, which --mpp must not replace."""
    return stated is not None and COARSEST_MPP < stated[0] < _FINEST_SCREEN_MPP
