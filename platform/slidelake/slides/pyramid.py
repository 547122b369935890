"""Making a pyramid's layers from its stored levels."""

from collections.abc import Sequence
from typing import NamedTuple

from slidelake.slides import samples
from slidelake.slides.codecs import Coding
from slidelake.slides.gaps import Gaps
from slidelake.slides.image import Pyramid
from slidelake.slides.layer import Layer, Size
from slidelake.slides.page import Page
from slidelake.slides.strips import StripReader, Substitutes
from slidelake.slides.tiles import TileLayer

_ROUNDING_PX = 1.5  # by which a level may differ from its exact size
_SMALLEST_TILE = 16
MOST_COMPARED = 16  # a level is compared with one at most this much finer
_UNLIKE = 0.5  # a correlation


class Level(NamedTuple):
    """A stored level of a pyramid: where its tiles lie, and how they are decoded."""

    page: Page
    coding: Coding
    stated_downsample: float | None = None

    def layers(self, downsample: float, substitutes: Substitutes | None = None) -> list[Layer]:
        """Return the level at its own resolution, and then at each that its codec can reduce it to."""
        return [
            TileLayer(StripReader(self.page, decoder, factor, substitutes), downsample * factor, reduced=factor > 1)
            for factor, decoder in self.coding.decoders.items()
        ]


def build_pyramid(levels: Sequence[Level], *, fill_gaps: bool = False) -> Pyramid:
    """Make a pyramid of the levels that match the largest. `fill_gaps` is for Aperio's files: see `Gaps`."""
    base, *coarser = sorted(levels, key=lambda level: -level.page.size[0] * level.page.size[1])
    layers = base.layers(1.0)
    corrections = [level.coding.correction for level in levels if level.coding.correction]
    gaps = Gaps.of_base(base.page, layers[0]) if fill_gaps else None
    for level in coarser:
        downsample = _find_downsample(base.page.size, level, layers)
        if downsample is None:
            corrections.append("left out a pyramid level that does not match the scan")
            continue
        if downsample != size_ratio(base.page.size, level.page.size):
            corrections.append("padded pyramid levels")
        substitutes = gaps.substitutes(level.page, downsample) if gaps else None
        added = level.layers(downsample, substitutes)
        gaps = gaps.of_coarser(level.page, added[0]) if gaps else None
        layers = added + layers
    return Pyramid(layers, list(dict.fromkeys(corrections)))


def size_ratio(base: Size, level: Size) -> float:
    """Return the downsample of a level that is not padded, as OpenSlide takes it."""
    return (base[0] / level[0] + base[1] / level[1]) / 2


def exact_ratio(base: Size, level: Size) -> float | None:
    """Return the downsample that gives a level's size from the base's, or None if their shapes differ."""
    ratio = max(base) / max(level)  # the longer side gives it more precisely
    same_shape = all(abs(whole / ratio - own) <= 2 * _ROUNDING_PX for whole, own in zip(base, level, strict=True))
    return ratio if same_shape else None


def nearly_whole(downsample: float) -> float:
    """Round a downsample that is within 1% of a whole number, since stated scales and sizes are rounded."""
    return float(round(downsample)) if abs(round(downsample) / downsample - 1) < 0.01 else downsample


def downsample_if_padded(base: Size, level: Size, stated: float) -> float | None:
    """Return a level's stated downsample if the level is larger than that makes it, however it was rounded."""
    rounded = nearly_whole(stated)
    return rounded if _is_padded(base, level, rounded) and _is_padded(base, level, min(stated, rounded)) else None


def _is_padded(base: Size, level: Size, downsample: float) -> bool:
    """Say whether a level is larger than `downsample` makes it."""
    spare = [stored - whole / downsample for whole, stored in zip(base, level, strict=True)]
    return min(spare) > -_ROUNDING_PX and max(spare) > _ROUNDING_PX


def padded_downsamples(base: Size, level: Size, previous: float) -> list[float]:
    """List a level's likely downsamples if it is padded to whole tiles. `previous` is the next finer level's."""
    if level[0] % _SMALLEST_TILE or level[1] % _SMALLEST_TILE:
        return []
    powers = [float(2**power) for power in range(1, 13) if previous < 2**power <= previous * MOST_COMPARED]
    fitting = [power for power in powers if base[0] / power - 1 < level[0] and base[1] / power - 1 < level[1]]
    return fitting[:3] if fitting and _is_padded(base, level, fitting[0]) else []


def coarsest_stored(layers: Sequence[Layer]) -> float:
    """Return the largest downsample at which the file stores a level."""
    return max(layer.downsample for layer in layers if not layer.reduced)


def _find_downsample(base: Size, level: Level, finer: Sequence[Layer]) -> float | None:
    """Find a level's downsample, from its pixels if its size leaves doubt. None if it shows something else."""
    size = level.page.size
    ratio = size_ratio(base, size)
    previous = coarsest_stored(finer)
    if level.stated_downsample:
        stated = downsample_if_padded(base, size, level.stated_downsample)
        if stated and stated.is_integer():
            return stated
        candidates = [stated, ratio] if stated else [ratio]  # a spacing may have been rounded
    else:
        candidates = [*padded_downsamples(base, size, previous), ratio]
    if (candidates == [ratio] and exact_ratio(base, size)) or ratio > previous * MOST_COMPARED:
        return candidates[0]
    layers = level.layers(1.0)
    compared = {downsample: samples.likeness(finer, base, layers, size, downsample) for downsample in candidates}
    scores = {downsample: score for downsample, score in compared.items() if score is not None}
    if not scores:
        return candidates[0]
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] > _UNLIKE else None
