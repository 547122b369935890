"""Which µm/px to believe. Objective power never stands in: a "20×" scan may be 0.23 µm/px."""

from slidelake.errors import SlideError

FINEST_MPP, COARSEST_MPP = 0.05, 10.0
_REMEDY = "Give its µm/px with --mpp, or in a manifest's mpp column"


def believe(stated: tuple[float, float] | None) -> float:
    if stated is None:
        raise SlideError(f"it does not state its scale. {_REMEDY}")
    across, down = stated
    if not FINEST_MPP <= across <= COARSEST_MPP:
        raise SlideError(
            f"it states {across:.4g} µm/px, which is no scanner's: an overview, too coarse for patches, "
            f"or a screen resolution. {_REMEDY}"
        )
    if abs(down / across - 1) > 0.02:
        raise SlideError(f"its pixels are not square ({across:.4g} × {down:.4g} µm). {_REMEDY}")
    return across
