"""Synthetic slides in the layouts of DICOM, Philips and Hamamatsu, which OpenSlide opens as such."""

import itertools
import re
import struct

import cv2
import numpy as np
import tifffile
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate

from benchmarks.slides import CODECS

_JPEG = CODECS["jpeg-ycbcr"][0]


def reduce(picture, factor):
    return cv2.resize(picture, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)


def pad(picture, tile):
    """With white, to whole tiles."""
    height, width, _ = picture.shape
    return np.pad(picture, [(0, -height % tile), (0, -width % tile), (0, 0)], constant_values=255)


def cut_tiles(picture, tile):
    """By their (x, y), row by row."""
    padded = pad(picture, tile)
    corners = itertools.product(range(0, padded.shape[0], tile), range(0, padded.shape[1], tile))
    return {(x, y): padded[y : y + tile, x : x + tile].copy() for y, x in corners}


def _dataset(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def write_dicom(path, planes, *, mpp=0.5, tile=128, encode=_JPEG, syntax=uid.JPEGBaseline8Bit, sparse=None, **tags):
    """One level, with a picture for each focal plane. `sparse` lists the tiles' corners; otherwise all are stored."""
    height, width, _ = planes[0].shape
    tiles = [cut_tiles(plane, tile) for plane in planes]
    places = [(z, corner) for z in range(len(planes)) for corner in sparse or tiles[0]]
    frames = [encode(tiles[z][corner]) for z, corner in places]
    spacing = _dataset(PixelSpacing=[mpp / 1000] * 2)
    dataset = _dataset(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(entropy_srcs=[path.name]),
        SeriesInstanceUID=uid.generate_uid(entropy_srcs=[path.parent.name]),
        ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        DimensionOrganizationType="TILED_SPARSE" if sparse else "TILED_FULL",
        TotalPixelMatrixColumns=width,
        TotalPixelMatrixRows=height,
        TotalPixelMatrixFocalPlanes=len(planes),
        NumberOfFrames=len(frames),
        Columns=tile,
        Rows=tile,
        SamplesPerPixel=3,
        PhotometricInterpretation="YBR_FULL_422",
        PlanarConfiguration=0,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
        SharedFunctionalGroupsSequence=[_dataset(PixelMeasuresSequence=[spacing])],
        PixelData=encapsulate(frames, has_bot=not sparse) if syntax.is_compressed else b"".join(frames),
    )
    if sparse:
        dataset.PerFrameFunctionalGroupsSequence = [_frame_position(z, *corner) for z, corner in places]
    dataset.update(tags)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path.parent


def _frame_position(z, x, y):
    position = _dataset(
        ColumnPositionInTotalImagePixelMatrix=x + 1,
        RowPositionInTotalImagePixelMatrix=y + 1,
        ZOffsetInSlideCoordinateSystem=z,
    )
    return _dataset(PlanePositionSlideSequence=[position])


def write_philips(path, picture, *, mpp=0.5, tile=128, levels=(1, 2, 4, 8)):
    """Every level is padded to whole tiles, so only its pixel spacing gives its downsample."""

    def attribute(name, content):
        return f'<Attribute Name="{name}">{content}</Attribute>'

    def spacing(level):
        return attribute("DICOM_PIXEL_SPACING", f'"{level * mpp / 1000}" "{level * mpp / 1000}"')

    stored = "".join(
        f'<DataObject ObjectType="PixelDataRepresentation">{spacing(level)}</DataObject>' for level in levels
    )
    scan = attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacing(1)
    scan += attribute("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", f"<Array>{stored}</Array>")
    scans = attribute(
        "PIM_DP_SCANNED_IMAGES", f'<Array><DataObject ObjectType="DPScannedImage">{scan}</DataObject></Array>'
    )
    description = f'<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">{scans}</DataObject>'
    options = {"tile": (tile, tile), "compression": "jpeg", "software": "Philips DP v1.0", "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        for level in levels:
            pixels = pad(reduce(picture, level), tile)
            tiff.write(pixels, description=description if level == 1 else None, subfiletype=int(level > 1), **options)
    return path


def write_ndpi(path, planes, *, mpp=0.5, interval_px=256, levels=(1, 4)):
    """`planes` holds a picture for each focal plane, by its offset in nm. `interval_px` divides their width."""
    content = bytearray(b"II*\0" + bytes(8))
    link = 4  # where the next directory's offset goes; NDPI's are 64 bits wide
    for (offset, picture), level in itertools.product(planes.items(), levels):
        pixels = reduce(picture, level)
        height, width, _ = pixels.shape
        options = [cv2.IMWRITE_JPEG_QUALITY, 85, cv2.IMWRITE_JPEG_RST_INTERVAL, interval_px // level // 8]
        options += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
        jpeg = cv2.imencode(".jpg", pixels[..., ::-1], options)[1].tobytes()
        scan = jpeg.index(b"\xff\xda") + 14
        starts = [scan, *(scan + marker.end() for marker in re.finditer(b"\xff[\xd0-\xd7]", jpeg[scan:]))]
        resolution = (5, "I", [round(1e4 / mpp / level), 1])
        tags = {256: (4, "I", [width]), 257: (4, "I", [height]), 258: (3, "H", [8, 8, 8]), 259: (3, "H", [7])}
        tags |= {262: (3, "H", [6]), 271: (2, "B", b"Hamamatsu\0"), 273: (4, "I", [len(content)]), 277: (3, "H", [3])}
        tags |= {278: (4, "I", [height]), 279: (4, "I", [len(jpeg)]), 282: resolution, 283: resolution}
        tags |= {296: (3, "H", [3]), 530: (3, "H", [1, 1]), 65420: (4, "I", [1]), 65421: (11, "f", [20 / level])}
        tags |= {65424: (9, "i", [offset]), 65426: (4, "I", starts)}
        content += jpeg
        directory = _ndpi_directory(tags, content)
        struct.pack_into("<Q", content, link, len(content))
        content += directory
        link = len(content)
        content += bytes(8 + 4 * len(tags))  # and the upper half of each value
    path.write_bytes(content)
    return path


def _ndpi_directory(tags, content):
    """Values that do not fit in their entry are appended to `content`."""
    directory = struct.pack("<H", len(tags))
    for code, (kind, letter, values) in tags.items():
        value = struct.pack(f"<{len(values)}{letter}", *values)
        if len(value) > 4:
            content += value
            value = struct.pack("<I", len(content) - len(value))
        directory += struct.pack("<HHI4s", code, kind, 1 if kind == 5 else len(values), value)
    return directory
