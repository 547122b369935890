"""Aperio SVS, Akoya qptiff and plain TIFF, whether tiled or striped."""

import functools
import re
from collections.abc import Iterator

from tifffile import ORIENTATION, PHOTOMETRIC, TiffFile, TiffPage

from slidelake.errors import counted
from slidelake.slides import choice, scale
from slidelake.slides.image import Image, UnusualLayoutError
from slidelake.slides.pyramid import build_pyramid
from slidelake.slides.readers.tiff_pages import icc_profile, is_aperio, is_rgb, size_of, tagged_mpp, tiff_level

_APERIO_MPP = re.compile(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+(?:[eE][-+]?\d+)?)")
# Aperio's `label 387x463`, qptiff's ImageType, or a line of its own. `Label: S21-1234` may well describe the scan.
_KIND = re.compile(
    r"(?:^|<ImageType>)(label|macro|overview|thumbnail)(?:[ _]?image)?(?= \d+x\d+| -\w|<|\s*$)",
    re.IGNORECASE | re.MULTILINE,
)
_SAME_SHAPE = 0.05
_LARGEST_LABEL_PX = 4096**2
_FAR_LARGER = 64


def open_tiff(tiff: TiffFile) -> list[Image]:
    """List a TIFF's images, with its pages grouped into pyramids and focal planes."""
    pages = list(_pages(tiff))
    # The macro image of a small scan may be the larger one.
    scan_is_tiled = pages[0].is_tiled and not _name(pages[0])
    largest = max((page for page in pages if page.is_tiled or not scan_is_tiled), key=_pixels)
    if _is_unusual(largest):
        raise UnusualLayoutError
    # A tiled scan's thumbnail, label and macro image are striped. A file's first image is named all the same.
    kept = [page for page in pages if not _name(page) and (page.is_tiled or not largest.is_tiled)]
    kept = [page for page in pages if page is pages[0] or page is largest or page in kept]
    pyramids = _group(kept, all_levels=is_aperio(largest) or tiff.is_qpi)
    images = [_image(levels, number, largest) for number, levels in enumerate(pyramids, 1)]
    images = choice.join_alike(images, planes=True)
    for image in images:
        image.stored_as_label = _is_stored_as_label(image, images)
    return images


def _is_stored_as_label(image: Image, images: list[Image]) -> bool:
    """Say whether an image is small and has no pyramid, unlike the scan. Its tags may be copies of the scan's."""
    if image is images[0] is max(images, key=lambda other: other.pixels):
        return False
    scans = (other for other in images if other.planes and not choice.is_associated(other.name))
    beside_scan = any(not choice.is_flat(scan) or scan.pixels > _FAR_LARGER * image.pixels for scan in scans)
    return choice.is_flat(image) and image.pixels <= _LARGEST_LABEL_PX and beside_scan


def _pages(tiff: TiffFile) -> Iterator[TiffPage]:
    for page in tiff.pages:
        yield page.aspage()
        yield from (level.aspage() for level in page.aspage().pages or ())


def _pixels(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


def _is_unusual(page: TiffPage) -> bool:
    """Say whether a page is in colour, but not as scanners write it: with a palette, say, or on its side."""
    turned = not page.is_tiled and page.tags.valueof("Orientation", ORIENTATION.TOPLEFT) != ORIENTATION.TOPLEFT
    grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
    return not grey and (turned or not is_rgb(page) or page.tiledepth > 1)


def _name(page: TiffPage) -> str | None:
    kind = _KIND.search(page.description) or _KIND.match(str(page.tags.valueof("PageName", "")))
    return kind[1].lower() if kind else None


def _group(pages: list[TiffPage], *, all_levels: bool) -> list[list[TiffPage]]:
    """Group each full-size page with its levels. With `all_levels`, a level need not be marked as one."""
    pyramids: list[list[TiffPage]] = []
    for page in pages:
        marked = all_levels or page.is_reduced or page.is_subifd
        # The focal planes of a scan may come level by level, or plane by plane.
        latest = [levels for levels in pyramids if size_of(levels[0]) == size_of(pyramids[-1][0])]
        if marked and (host := next((levels for levels in latest if _could_extend(levels, page)), None)):
            host.append(page)
        elif not (page.is_reduced and latest and _pixels(page) < _pixels(latest[0][0])):  # a spare level is no scene
            pyramids.append([page])
    return pyramids


def _could_extend(levels: list[TiffPage], page: TiffPage) -> bool:
    """Say whether a page could be a further level of a pyramid."""
    base = levels[0]
    across = base.imagewidth / page.imagewidth
    down = base.imagelength / page.imagelength
    maybe_padded = page.is_tiled and page.imagewidth % page.tilewidth == page.imagelength % page.tilelength == 0
    fits = maybe_padded or abs(across / down - 1) < _SAME_SHAPE + 1 / min(size_of(page))
    return fits and min(across, down) >= 1 and size_of(page) not in map(size_of, levels)


def _image(pages: list[TiffPage], number: int, largest: TiffPage) -> Image:
    base = pages[0]
    name = _name(base) or f"image {number}"
    if not is_rgb(base) or (largest.is_tiled and not base.is_tiled):
        return Image(name, size_of(base), None, [])
    aperio = is_aperio(base)
    stated = scale.stated_or(_aperio_mpp(base.parent.pages.first), tagged_mpp(base)) if aperio else tagged_mpp(base)
    if not base.is_tiled and stated and stated[0] > scale.COARSEST_MPP:
        stated = None  # picture editors write a printer's resolution
    planes = []
    for depth in range(base.imagedepth):
        levels = [tiff_level([page], depth=min(depth, page.imagedepth - 1)) for page in pages if is_rgb(page)]
        planes.append(build_pyramid(levels, fill_gaps=aperio))
    empty = base.databytecounts.count(0) if aperio else 0
    notes = [f"{counted(empty, 'empty tile')} read as white"] if empty else []
    return Image(name, size_of(base), stated, planes, functools.partial(icc_profile, base), notes=notes)


def _aperio_mpp(page: TiffPage) -> scale.Stated:
    found = _APERIO_MPP.findall(page.description)
    return scale.as_stated(float(found[-1].replace(",", ".")), None) if found else None
