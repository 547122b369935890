"""Synthetic slides in the layouts that converters and less common scanners write, and reading them back."""

import struct

import cv2
import imagecodecs
import numpy as np
import tifffile

from benchmarks.slide_formats import cut_tiles, reduce
from slidelake.slides.slide import open_slide
from tests.slides.pictures import tissue


def section(width=512, height=384, *, seed=0):
    """Tissue, with glass to its left and above it."""
    picture = tissue(width, height, seed=seed)
    picture[: height // 6] = picture[:, : width // 4] = 243
    return picture


def blurred(picture, sigma=2):
    return cv2.GaussianBlur(picture, (0, 0), sigma)


def as_ycbcr(picture):
    return cv2.cvtColor(picture, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]].copy()


def pixels_of(slide, bounds=None, *, downsample=1):
    """All of a slide, or a part, from the layer that would serve for `downsample`."""
    left, top, width, height = bounds or slide.bounds
    layer = slide.layers_for(downsample)[0]
    (square,), (intact,) = layer.cutter(np.array([[left, top]]), max(width, height) // downsample)(slice(None))
    assert intact
    return square[: height // downsample, : width // downsample]


def read_whole(path):
    with open_slide(path, verify=True) as slide:
        return slide, pixels_of(slide)


def difference(ours, reference):
    """In grey levels."""
    assert ours.shape == reference.shape
    return np.abs(ours.astype(float) - reference).mean()


def resolution(mpp):
    return {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "CENTIMETER"}


def write_tiles(path, picture, encode, **tags):
    """A TIFF whose tiles are whatever `encode` makes of them, whatever its tags say."""
    tiles = map(encode, cut_tiles(picture, 128).values())
    tifffile.imwrite(path, tiles, shape=picture.shape, dtype="uint8", tile=(128, 128), photometric="rgb", **tags)
    return path


def write_ome(path, *images):
    """Each image is its name, its µm/px and its pixels, which may be a stack of focal planes."""
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for name, mpp, pixels in images:
            metadata = {"axes": "ZYXS"[-pixels.ndim :]} | ({"Name": name} if name else {})
            metadata |= {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
            tiff.write(pixels, tile=(128, 128), photometric="rgb", metadata=metadata)
    return path


def write_zarr(path, picture, *, version=3, chunk=128, labels="RGB", **options):
    import zarr

    group = zarr.open_group(path, mode="w", zarr_format=version)
    datasets = []
    for level in (1, 4):
        data = reduce(picture, level).transpose(2, 0, 1)[None, :, None]
        group.create_array(f"s{level}", data=data, chunks=(1, 1, 1, chunk, chunk), **options)
        step = {"type": "scale", "scale": [1, 1, 1, 0.5 * level, 0.5 * level]}
        datasets.append({"path": f"s{level}", "coordinateTransformations": [step]})
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    described = {"multiscales": [{"axes": axes, "datasets": datasets}]}
    described["omero"] = {"channels": [{"label": label} for label in labels]}
    group.attrs.update({"ome": described} if version == 3 else described)
    return path


def write_czi(path, *scenes):
    """By Zeiss's own library. Each scene is a list of focal planes."""
    from pylibCZIrw import czi

    with czi.create_czi(str(path), compression_options="zstd1:ExplicitLevel=1") as file:
        for number, planes in enumerate(scenes):
            for z, plane in enumerate(planes):
                file.write(plane[..., ::-1].copy(), location=(5000 * number, 70), scene=number, plane={"Z": z})
        file.write_metadata(scale_x=0.5e-6, scale_y=0.5e-6)
    return path


def write_vsi(path, stacks):
    """`stacks` holds a picture for each stack's number: 1 is the navigator, and regions start at 10001."""
    tifffile.imwrite(path, np.full((16, 16, 3), 255, np.uint8))
    for number, picture in stacks.items():
        # JPEG tiles of three 8-bit channels, on white.
        body = struct.pack("<4s9I68x3B", b"ETS", 0x30006, 2, 3, 4, 2, 90, 128, 128, 1, 255, 255, 255).ljust(228, b"\0")
        table = []
        for level in range(2):
            for (x, y), tile in cut_tiles(reduce(picture, 2**level), 128).items():
                data = imagecodecs.jpeg8_encode(tile, 95)
                table.append(struct.pack("<5IQ2I", 4, x // 128, y // 128, 0, level, 64 + len(body), len(data), 0))
                body += data
        header = struct.pack("<4s3IQ2IQI20x", b"SIS", 64, 3, 4, 64, 228, 0, 64 + len(body), len(table))
        folder = path.with_name(f"_{path.stem}_") / f"stack{number}"
        folder.mkdir(parents=True)
        (folder / "frame_t.ets").write_bytes(header + body + b"".join(table))
    return path
