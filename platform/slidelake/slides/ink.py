"""Finding pen marks of any colour.

Ink lies on the coverslip, above the plane of focus. So it absorbs light and adds no texture, where a stain does both.
Colour alone cannot tell the two apart: a trichrome is as blue as a pen, and blood is as red. The more a mark's hue is
like a routine stain's, the more evidence it needs, as it is worse to lose a tumour than to keep some ink.
"""

import functools
from dataclasses import dataclass

import cv2
import numpy as np

from slidelake.slides import masks
from slidelake.slides.appearance import CELL_UM, CELLS_PER_MM2, DENSE, TINTED, Appearance, cells, sample

_DARK = 0.8  # optical density
_DARKER = 1.4  # times as dark as other ink, for ink that has the hue of a stain
# Grains. Tissue that is in focus has from 5, if it is dark and even, to over 100.
_BARE = 1.5
_FLAT = 3.0
_DULL = 10.0
_SMALLEST_MARK = 0.02 * CELLS_PER_MM2
_WIDEST_STROKE_UM = 2000
_SHORTEST_STROKE_UM = 1000
_FRINGE_UM = 200  # the lens spreads a stroke's edge over about a coverslip's thickness

# A hue is the shares of red and of blue in a cell's density, which stay the same however thick a dye lies. Eosin has
# about 0.1 and 0.35, haematoxylin 0.4 and 0.2, DAB 0.2 and 0.45, and grey a third of each.
_STEPS = 32
_HUES = _STEPS**2
_RED_SHARE, _BLUE_SHARE = (np.stack(np.divmod(np.arange(_HUES), _STEPS)) + 0.5) / _STEPS
_GREEN_SHARE = 1 - _RED_SHARE - _BLUE_SHARE
_GREEN = (_RED_SHARE > 1.15 * _GREEN_SHARE) & (_BLUE_SHARE > 0.7 * _GREEN_SHARE)
_UNUSUAL = (_GREEN_SHARE < 0.29) | (_RED_SHARE > 0.45) | (_BLUE_SHARE > 0.53)  # green, blue and yellow
_BLACK = (_RED_SHARE > 0.24) & (_BLUE_SHARE > 0.28) & (_BLUE_SHARE < 0.38)
_GREYISH = (_GREEN_SHARE < 0.42) & (_RED_SHARE > 0.24) & (_BLUE_SHARE > 0.25) & (_BLUE_SHARE < 0.38)
_BLUISH = _RED_SHARE > _GREEN_SHARE
_SCARLET = (_RED_SHARE < 0.1) & (_BLUE_SHARE > 0.38)
_REDDISH = (_RED_SHARE < 0.22) & (_BLUE_SHARE > 0.34)


@dataclass(frozen=True)
class _Palette:
    """The colours of a slide. One cell's texture is noisy, but that of all the cells of a colour is not."""

    colours: np.ndarray  # For each cell, a number below `size`.
    size: int
    dense: np.ndarray  # The cells that absorb enough light for their colour to be known.

    def count(self, mask: np.ndarray) -> np.ndarray:
        """Count each colour's dense cells within the mask."""
        chosen = (mask & self.dense).view(np.uint8)
        return cv2.calcHist([self.colours], [0], chosen, [self.size], [0, self.size]).ravel()

    @functools.cached_property
    def totals(self) -> np.ndarray:
        return self.count(self.dense)

    def share(self, mask: np.ndarray) -> np.ndarray:
        return self.count(mask) / np.maximum(self.totals, 1)

    def where(self, wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Mark the cells of `among` that have one of the wanted colours."""
        found = np.zeros_like(among)
        if wanted.any():
            found[among] = wanted.take(self.colours[among])
        return found


def find_ink(look: Appearance) -> np.ndarray:
    """Return a mask of the cells that lie under pen marks."""
    hues = _hues(look)
    grains = sample(look.grain)[sample(hues.dense)]
    grains = grains[grains > _FLAT]
    tissue_grain = float(np.median(grains)) if len(grains) else _FLAT
    marks = _coloured_marks(look, hues, tissue_grain)
    marks |= _bare_strokes(look, hues.dense & ~marks, tissue_grain)  # or a stroke would take in what it touches
    if not marks.any():
        return marks
    marks |= _thin_red_strokes(look, hues, tissue_grain, marks)
    marks |= _thin_dark_strokes(look, hues, marks)
    return _with_fringes(look, hues, tissue_grain, marks)


def _hues(look: Appearance) -> _Palette:
    red, green, blue = (np.maximum(channel, 0.001) for channel in (look.red, look.green, look.blue))
    scale = _STEPS / (red + green + blue)
    hues = (red * scale).astype(np.uint16) * np.uint16(_STEPS) + (blue * scale).astype(np.uint16)
    return _Palette(hues, _HUES, look.density > DENSE)


def _coloured_marks(look: Appearance, hues: _Palette, tissue_grain: float) -> np.ndarray:
    """Find marks of any shape, in the hues of the common pens."""
    # A special stain may have an unusual hue too, but then that hue has the grain of tissue.
    foreign = _UNUSUAL & (hues.share(look.grain < _between(0.4 * tissue_grain, _FLAT, _DULL)) > 0.5)
    if hues.totals[_GREEN | _GREYISH].sum() < 0.3 * hues.totals.sum():  # a trichrome's green and red mix to grey
        foreign |= _GREEN & (hues.share(look.grain < 0.75 * tissue_grain) > 0.5)
    marks = hues.where(foreign, hues.dense)
    # Over eosin, black ink has the hue of a lymph node, and red ink that of a scar. But both are far darker.
    dark = _dark(look, hues.dense)
    black = look.density - look.chroma > dark
    red = look.density > _DARKER * dark
    marks |= hues.where(_BLACK, black & (look.grain < _between(0.25 * tissue_grain, _BARE, 4)))
    marks |= hues.where(_SCARLET, red & (look.grain < _between(0.15 * tissue_grain, 1, 2)))
    marks = masks.without_small(masks.closed(marks, 3), _SMALLEST_MARK)
    return marks & ~_too_wide(masks.closed(marks & (look.detail > 0.5), 5))


def _bare_strokes(look: Appearance, dense: np.ndarray, tissue_grain: float) -> np.ndarray:
    """Find marks of any hue with no texture. Unlike colloid or blood, they are long and dark, or lie on glass."""
    flat = dense & (look.grain < _between(0.35 * tissue_grain, _FLAT, 4.5))
    flat = masks.opened(masks.closed(flat, 3), 3)
    flat = masks.without_small(flat & ~_too_wide(flat), _SMALLEST_MARK)
    if not flat.any():
        return flat
    regions = cv2.connectedComponents(flat.view(np.uint8))[1][flat] - 1
    areas = np.bincount(regions)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.bincount(regions, values) / areas

    depths = cv2.distanceTransform(flat.view(np.uint8), cv2.DIST_L2, 3)[flat]
    widths = 4 * CELL_UM * mean(np.minimum(depths, max(flat.shape)))  # a band's mean depth is a quarter of its width
    lengths = areas * CELL_UM**2 / widths
    densities = look.density[flat]
    long = lengths > np.maximum(_SHORTEST_STROKE_UM, 4 * widths)
    glass = (look.density < TINTED) & (look.detail < 1 + 2 * look.noise)
    rims = depths < 1.5
    on_glass = mean(rims & masks.dilated(glass, cells(_FRINGE_UM))[flat]) > 0.75 * mean(rims)
    grains = np.maximum(look.grain[flat], look.coarse_detail[flat] / np.maximum(densities, DENSE))
    bare = mean(grains < _between(0.2 * tissue_grain, _BARE, _FLAT)) > 0.5
    darkness = mean(densities) / _dark(look, dense)
    # What has the colours of H&E may be a biopsy that is even or out of focus, so it must be darker still.
    like_stain = mean(look.pink_or_purple[flat] & (look.chroma[flat] > 0.25 * densities)) > 0.5
    bare &= ~like_stain | (darkness > _DARKER)
    marks = np.zeros_like(flat)
    marks[flat] = (bare & ((long & (darkness > 1)) | on_glass))[regions]
    return marks


def _too_wide(marks: np.ndarray) -> np.ndarray:
    """Find the marks that are wider than any pen. They are sections with little grain, being dark or blurred."""
    covered = masks.share_around(marks, cells(_WIDEST_STROKE_UM), cv2.BORDER_CONSTANT)
    return masks.holding(marks, covered > 0.7, 0.1)


def _thin_red_strokes(look: Appearance, hues: _Palette, tissue_grain: float, marks: np.ndarray) -> np.ndarray:
    """Find thin red ink. It is nearly the colour of eosin, so the slide must have thick red ink too."""
    thick = hues.count(marks)[_SCARLET].sum()
    if thick < _SMALLEST_MARK:
        return np.zeros_like(marks)
    rare = hues.count(~marks) < 0.02 * hues.totals.sum()
    inky = (hues.share(look.grain < 0.7 * tissue_grain) > 0.5) | (hues.share(marks) > 0.1)
    thin = hues.where(_REDDISH & rare & inky, hues.dense) | hues.where(_SCARLET & rare, look.density > TINTED)
    thin = masks.without_small(masks.closed(thin, 3), _SMALLEST_MARK) & ~marks
    dull_or_streaked = (look.grain < 0.6 * tissue_grain) | (look.lines > 2.5 * look.detail)
    thin = masks.holding(thin, dull_or_streaked, 0.5)
    # Far more thin than thick is no pen, but a clot of blood among bright stroma.
    return thin if np.count_nonzero(thin) < 20 * thick else np.zeros_like(marks)


def _thin_dark_strokes(look: Appearance, hues: _Palette, marks: np.ndarray) -> np.ndarray:
    """Follow strokes from where they are thick. Tissue shows through thin ink, but greyer, greener or bluer."""
    marked = hues.count(marks)
    unmarked = hues.totals - marked
    used = np.zeros(_HUES, bool)
    rare = np.zeros(_HUES, bool)
    for family in (_GREYISH, _GREEN, _BLUISH):
        if marked[family].sum() > _SMALLEST_MARK:
            used |= family
            rare |= family & (unmarked[family].sum() < 0.2 * unmarked.sum())
    thin = hues.where(rare, look.density > 2 * DENSE) | hues.where(used & ~rare, look.density > _DARK)
    return masks.holding(masks.opened(masks.closed(thin, 3), 3) | marks, marks, 0.1)


def _with_fringes(look: Appearance, hues: _Palette, tissue_grain: float, marks: np.ndarray) -> np.ndarray:
    """Spread the marks a little, into colours that are seen only beside them, and into what has no texture."""
    reach = cells(_FRINGE_UM)
    shades = (look.density > 0.4).view(np.uint8) + (look.density > _DARK) + (look.density > 1.3)
    colours = _Palette(hues.colours + shades * np.uint16(_HUES), 4 * _HUES, hues.dense)
    near = masks.dilated(marks, reach)
    inky = (colours.share(near) > 0.8) & (colours.share(look.grain < 0.7 * tissue_grain) > 0.5)
    tinted = (look.density > TINTED) & masks.dilated(near, reach)
    marks = masks.grown(marks, colours.where(inky, tinted), reach // 2)
    marks = masks.grown(marks, tinted & (look.grain < min(_FLAT, 0.3 * tissue_grain)), reach // 2)
    return masks.closed(marks, 3)


def _dark(look: Appearance, dense: np.ndarray) -> float:
    """Return the least density of a pen's stroke, which is lower beside pale tissue."""
    densities = sample(look.density)[sample(dense)]
    return _between(2 * float(np.median(densities)), 0.4, _DARK) if len(densities) else _DARK


def _between(value: float, least: float, most: float) -> float:
    """Clamp a limit. Limits follow the slide's own tissue, since scanners differ in sharpness, but only so far."""
    return min(max(value, least), most)
