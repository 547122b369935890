"""Choosing the reader for a file. Our own come first, as they are the fastest, then OpenSlide, then FastSlide."""

import logging
from contextlib import ExitStack, suppress
from pathlib import Path

import openslide
import tifffile

from slidelake.errors import SlideError
from slidelake.slides import files, names
from slidelake.slides.image import Image, UnusualLayoutError
from slidelake.slides.readers import dicom, ome_tiff, ome_zarr, tiff, with_fastslide, with_openslide
from slidelake.slides.readers.refusal import first_line
from slidelake.slides.readers.tiff_pages import require_whole, tagged_mpp

# Other vendors' TIFF tiles overlap or are offset.
_PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff")
_FASTSLIDE_FORMATS = {".vsi": "an Olympus VSI slide", ".isyntax": "a Philips iSyntax slide"}
_ALSO_BY_FASTSLIDE = ("zeiss", "ventana")  # OpenSlide reads neither JPEG XR, nor focal planes, nor every DP 200 scan

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # its remarks name no file; our refusals do


def open_images(path: Path, resources: ExitStack, *, verify: bool) -> list[Image]:
    """List the images of a file in any format. Whatever must stay open is added to `resources`."""
    suffix = path.suffix.lower()
    if suffix in names.UNREAD_FORMATS:
        raise SlideError(names.UNREAD_FORMATS[suffix])
    if suffix == ".zarr":
        return ome_zarr.open_ome_zarr(path)
    if path.is_dir() or suffix == ".dcm":
        members = files.members(path)
        try:
            return dicom.open_dicom(members, resources)
        except UnusualLayoutError:
            path = max(members, key=lambda file: file.stat().st_size)
    path.stat()  # to name the cause if it is gone
    if (folder := files.data_folder(path)) and not folder.is_dir():
        raise SlideError(f"its pixels lie in a folder, {folder.name}, which is not beside it. Copy that too")
    if suffix in _FASTSLIDE_FORMATS:
        return with_fastslide.open_with_fastslide(path, resources, f"it is {_FASTSLIDE_FORMATS[suffix]}", verify=verify)
    vendor = openslide.OpenSlide.detect_format(path)
    tagged = None
    if vendor in _PLAIN_TIFF_VENDORS or (vendor is None and suffix in names.TIFF_SUFFIXES):
        file = resources.enter_context(tifffile.TiffFile(path))
        require_whole(file)
        with suppress(UnusualLayoutError):
            return ome_tiff.open_ome_tiff(file) if file.is_ome and vendor != "aperio" else tiff.open_tiff(file)
        tagged = tagged_mpp(file.pages.first)
    if vendor:
        return _open_with_libraries(path, vendor, resources, verify=verify)
    if suffix not in names.PICTURE_SUFFIXES | names.TIFF_SUFFIXES:
        raise ValueError("it is cut short, or in no format that slidelake reads")
    return with_openslide.open_picture(path, resources, tagged)


def _open_with_libraries(path: Path, vendor: str, resources: ExitStack, *, verify: bool) -> list[Image]:
    try:
        return with_openslide.open_with_openslide(path, vendor, resources, verify=verify)
    except openslide.OpenSlideError as error:
        if vendor not in _ALSO_BY_FASTSLIDE:
            raise
        reason = f"OpenSlide cannot read this {vendor.title()} slide ({first_line(error)})"
    return with_fastslide.open_with_fastslide(path, resources, reason, verify=verify)
