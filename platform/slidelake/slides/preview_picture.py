"""A picture of what a recipe keeps of a slide."""

import cv2
import numpy as np
from PIL import Image

from slidelake.slides.layer import UNREADABLE
from slidelake.slides.plan import Plan

_SMALLEST_PX, _LARGEST_PX = 1000, 3000
_OUTLINE, _INK, _PATCH = (0, 170, 0), (255, 170, 0), (20, 20, 20)


def draw_plan(plan: Plan, kept: np.ndarray) -> Image.Image:
    """The slide with tissue outlined in green, ink in orange, and a square at each of the `kept` corners."""
    overview = plan.overview
    longest = max(plan.tissue.shape)
    zoom = float(np.clip(longest, _SMALLEST_PX, _LARGEST_PX)) / longest
    pixels = overview.pixels.copy()
    pixels[overview.unreadable] = UNREADABLE
    canvas = cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
    squares = (np.stack([kept, kept + plan.extent], axis=1) - overview.origin) * zoom / overview.downsample
    for top_left, bottom_right in np.rint(squares).astype(int).tolist():
        cv2.rectangle(canvas, top_left, bottom_right, _PATCH)
    for mask, colour in [(plan.tissue, _OUTLINE), (plan.ink, _INK)]:
        zoomed = cv2.resize(mask.view(np.uint8), canvas.shape[1::-1], interpolation=cv2.INTER_NEAREST)
        cv2.drawContours(canvas, cv2.findContours(zoomed, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], -1, colour, 2)
    return Image.fromarray(canvas)
