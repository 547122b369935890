"""A synthetic 3DHISTECH slide, laid out as OpenSlide's reader expects it."""

import configparser
import struct

import cv2
import imagecodecs
import numpy as np

TILE, _ID = 256, b"synthetic"


def mirax_slide(path, picture, *, mpp, levels=3, margin=4):
    """`picture`, of whole tiles, is the scanned area. `margin` tiles to its left and above it were never scanned."""
    (folder := path.with_suffix("")).mkdir(parents=True)
    path.write_bytes(imagecodecs.jpeg8_encode(picture[::16, ::16].copy()))
    down, across = (side // TILE + margin for side in picture.shape[:2])
    whole = np.pad(picture, [(margin * TILE, 2**levels * TILE)] * 2 + [(0, 0)], constant_values=255)
    data, pages = b"", []
    for level in range(levels):
        step, records = 2**level, []
        small = cv2.resize(whole, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
        for y in range(margin, down, step):
            for x in range(margin, across, step):
                tile = small[y // step * TILE :, x // step * TILE :][:TILE, :TILE]
                stored = imagecodecs.jpeg8_encode(tile.copy(), level=95, subsampling="444")
                records += [y * across + x, len(data), len(stored), 0]
                data += stored
        pages.append(struct.pack(f"<{2 + len(records)}i", len(records) // 4, 0, *records))
    (folder / "Data0000.dat").write_bytes(data)
    (folder / "Index.dat").write_bytes(_index(pages))
    with (folder / "Slidedat.ini").open("w") as file:
        _settings(across, down, mpp, levels).write(file)
    return path


def _index(pages):
    """A pointer to a table of each level's empty first page, which points to its real one."""
    table = len(start := b"01.02" + _ID) + 8
    firsts = table + 4 * len(pages) + np.cumsum([0, *(8 + len(page) for page in pages[:-1])])
    linked = (struct.pack("<2i", 0, first + 8) + page for first, page in zip(firsts, pages, strict=True))
    return start + struct.pack(f"<{2 + len(pages)}i", table, 0, *firsts) + b"".join(linked)


def _settings(across, down, mpp, levels):
    settings = configparser.ConfigParser()
    settings.optionxform = str.upper
    settings["GENERAL"] = {"slide_version": 1.9, "slide_id": _ID.decode(), "objective_magnification": 20}
    settings["GENERAL"].update(imagenumber_x=str(across), imagenumber_y=str(down))
    settings["DATAFILE"] = {"file_count": 1, "file_0": "Data0000.dat"}
    layers = {"indexfile": "Index.dat", "hier_count": 1, "nonhier_count": 0, "hier_0_name": "Slide zoom level"}
    sections = {f"hier_0_val_{level}_section": f"LEVEL_{level}" for level in range(levels)}
    settings["HIERARCHICAL"] = layers | sections | {"hier_0_count": levels}
    for level, section in enumerate(sections.values()):
        settings[section] = {
            **dict.fromkeys(["micrometer_per_pixel_x", "micrometer_per_pixel_y"], mpp * 2**level),
            **dict.fromkeys(["digitizer_width", "digitizer_height"], TILE),
            **dict.fromkeys(["overlap_x", "overlap_y", "image_fill_color_bgr"], 0),
            "image_concat_factor": min(level, 1),
            "image_format": "JPEG",
        }
    return settings
