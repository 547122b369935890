"""Small synthetic slides, and ways to spoil them."""

import cv2
import numpy as np
import tifffile

from benchmarks.slides import write_slide

STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])


def tissue(width, height, *, seed=0, strength=1.0):
    """Blotches of haematoxylin on uneven eosin."""
    random = np.random.default_rng(seed)
    nuclei, stroma = (
        cv2.resize(random.random((height // grain + 2, width // grain + 2), np.float32), (width, height))
        for grain in (8, 24)
    )
    amounts = strength * np.dstack([np.clip(4 * nuclei - 2.2, 0.02, None), 0.15 + 0.7 * stroma])
    return (245 * np.exp(-amounts @ STAINS.astype(np.float32))).astype(np.uint8)


def small_slide(path, *, seed=0, patches=(3, 2), mpp=0.5, **options):
    """All tissue: at 0.5 µm/px, so many default patches across and down."""
    path.parent.mkdir(parents=True, exist_ok=True)
    picture = tissue(256 * patches[0], 256 * patches[1], seed=seed)
    return write_slide(path, picture, mpp=mpp, **{"levels": (1, 4)} | options)


def leica_slide(path, picture, *, objective="<objective>20</objective>"):
    """One scanned region, 700 pixels from the left and 300 from the top. With no objective, OpenSlide 4 crashes."""
    height, width, _ = picture.shape
    description = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
        <collection sizeX="2000000" sizeY="1000000"><image>
        <pixels sizeX="{width}" sizeY="{height}"><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
        <view sizeX="{500 * width}" sizeY="{500 * height}" offsetX="350000" offsetY="150000"/>
        <scanSettings><objectiveSettings>{objective}</objectiveSettings>
        <illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings>
        </scanSettings></image></collection></scn>"""
    tifffile.imwrite(path, picture, tile=(256, 256), description=description, metadata=None)
    return path


def damage(path, *tiles, level=0):
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[level]
    with path.open("r+b") as file:
        for tile in tiles:
            file.seek(page.dataoffsets[tile])
            file.write(bytes(page.databytecounts[tile]))
    return path
