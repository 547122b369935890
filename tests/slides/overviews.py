"""Synthetic overviews at 8 µm/px. Stains, ink and dirt are optical densities, which add up."""

import functools

import cv2
import numpy as np

SHAPE = (384, 640)
GLASS = (243, 243, 243)
# How much red, green and blue the dye of the nuclei absorbs, and that of the stroma.
STAINS = {
    "H&E": [(0.65, 0.70, 0.29), (0.12, 0.93, 0.34)],
    "negative IHC": [(0.65, 0.70, 0.29), (0.17, 0.17, 0.08)],
    "positive IHC": [(0.65, 0.70, 0.29), (0.27, 0.57, 0.78)],
    "blue trichrome": [(0.15, 0.85, 0.50), (0.80, 0.52, 0.20)],
    "green trichrome": [(0.15, 0.85, 0.50), (0.82, 0.33, 0.45)],
    "Alcian blue": [(0.20, 0.80, 0.55), (0.87, 0.42, 0.15)],
    "Sirius red": [(0.10, 0.80, 0.58), (0.05, 0.25, 0.96)],
    "silver": [(0.56, 0.58, 0.59), (0.50, 0.58, 0.64)],
}


@functools.cache
def noise(size, seed):
    """With a standard deviation of 1, in hills that are about `size` pixels wide."""
    field = np.random.default_rng(seed).standard_normal((SHAPE[0] // size + 1, SHAPE[1] // size + 1), np.float32)
    field = cv2.resize(field, SHAPE[::-1], interpolation=cv2.INTER_CUBIC)
    return field / field.std()


def disc(x, y, radius, *, rim=-1):
    return cv2.circle(np.zeros(SHAPE, np.uint8), (x, y), radius, 1, rim).view(bool)


def line(start, end, width):
    return cv2.line(np.zeros(SHAPE, np.uint8), start, end, 1, width).view(bool)


def section(where, stain="H&E", *, seed=0):
    nuclei = 0.3 * np.exp(0.4 * noise(1, seed) + 0.3 * noise(20, seed + 1))
    stroma = 0.35 * np.exp(0.25 * noise(2, seed + 2) + 0.2 * noise(30, seed + 3))
    return where[..., None] * (np.dstack([nuclei, stroma]) @ np.float32(STAINS[stain]))


def fat(where):
    """Empty cells about 90 µm wide, whose walls fill a tenth of a pixel."""
    centres = np.random.default_rng(0).random(SHAPE) > 1 / 100
    _, cells = cv2.distanceTransformWithLabels(centres.view(np.uint8), cv2.DIST_L2, 5)
    walls = (cells != np.roll(cells, 1, 0)) | (cells != np.roll(cells, 1, 1))
    return (where * walls * 0.07 * np.exp(0.4 * noise(3, 0)))[..., None] * np.float32(STAINS["H&E"][1])


def film(where, colour, *, blur=3.0, seed=0):
    """Ink, glue or a shadow that gives white light this colour. It lies above the plane of focus."""
    thickness = cv2.GaussianBlur(where.astype(np.float32), (0, 0), blur) * np.exp(0.15 * noise(30, seed))
    return thickness[..., None] * np.log(255 / np.float32(colour))


def scan(density, glass=GLASS, *, grey_levels=0.7):
    """With a camera's noise, and through JPEG."""
    camera = grey_levels * np.dstack([noise(1, seed) for seed in (20, 21, 22)])
    pixels = np.float32(glass) * np.exp(-density) + camera
    _, stream = cv2.imencode(".jpg", pixels.clip(0, 255).round().astype(np.uint8)[..., ::-1])
    return cv2.imdecode(stream, cv2.IMREAD_COLOR_RGB)
