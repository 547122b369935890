"""Brightness standardisation and Macenko normalisation, as in El Nahhas et al. (2025).

The stains are estimated once per slide; patches are normalised in batches, on the device.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slidelake.errors import SlideError
from slidelake.slides.plan import Plan
from slidelake.slides.recipe import Recipe

REFERENCE_STAINS = np.array([[0.5059, 0.7688, 0.3912], [0.0847, 0.8375, 0.5399]])
REFERENCE_PEAKS = np.array([2.9991, 1.3778])
_MIN_DENSITY = 0.15
_MIN_PEAK = 1e-3
_SAMPLED_PATCHES = 64
_SAMPLED_PIXELS = 200_000


@dataclass(frozen=True)
class Colours:
    """What is known of one slide's colours."""

    gain: float
    unmixing: np.ndarray | None = None  # (2, 3): optical density to haematoxylin and eosin.
    peaks: np.ndarray | None = None
    """The slide's 99th percentile concentrations; without them, each patch's own are used."""


def fit_colours(plan: Plan, recipe: Recipe) -> Colours | None:
    """Estimate a slide's brightness and stains, or return None if the recipe changes no colours."""
    if recipe.stain == "none" and not recipe.brightness:
        return None
    gain = 255 / max(1.0, float(np.percentile(plan.overview.pixels, 90))) if recipe.brightness else 1.0
    if recipe.stain == "none":
        return Colours(gain)
    pixels = _sample_pixels(plan)
    unmixing = np.linalg.pinv(estimate_stains(np.minimum(pixels * gain, 255))).T
    if recipe.stain == "macenko":
        return Colours(gain, unmixing)
    return Colours(gain, unmixing, np.percentile(_density(pixels) @ unmixing.T, 99, axis=0))


def estimate_stains(pixels: np.ndarray) -> np.ndarray:
    """Estimate the unit optical densities of haematoxylin and eosin, (2, 3), from RGB pixels, (n, 3)."""
    density = _density(pixels)
    density = density[(density > _MIN_DENSITY).any(axis=1)]
    if len(density) < 100:
        raise SlideError("it has too little stain for Macenko normalisation. Exclude it if it is blank")
    plane = np.linalg.eigh(np.cov(density.T)).eigenvectors[:, [2, 1]]
    plane *= np.where(plane[0] < 0, -1, 1)
    along, across = (density @ plane).T
    angles = np.percentile(np.arctan2(across, along), [1, 99])
    stains = np.stack([np.cos(angles), np.sin(angles)], axis=1) @ plane.T
    return stains[np.argsort(-stains[:, 0])]


def normalise(patches: Tensor, colours: Colours) -> Tensor:
    """Map uint8 patches, (n, 3, h, w), from their slide's colours to the reference's."""
    if colours.unmixing is None:
        return (patches * colours.gain).clamp_(max=255).to(torch.uint8)

    def on_device(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).float().to(patches.device, non_blocking=True)

    # The published pipeline standardises brightness to find the stains, but not to measure them.
    density = -(patches.flatten(2).clamp(min=1) / 255).log_()
    amounts = on_device(colours.unmixing) @ density
    peaks = _percentile_99(amounts) if colours.peaks is None else on_device(colours.peaks)
    amounts *= torch.where(peaks > _MIN_PEAK, on_device(REFERENCE_PEAKS) / peaks, 1.0)[..., None]
    light = (on_device(-REFERENCE_STAINS.T) @ amounts).exp_().mul_(255)
    return light.clamp_(max=255).to(torch.uint8).reshape(patches.shape)


def _percentile_99(values: Tensor) -> Tensor:
    """Interpolate the 99th percentile along the last axis. `topk` spares a full sort."""
    from_top = 0.01 * (values.shape[-1] - 1)
    top = values.topk(math.floor(from_top) + 2, dim=-1).values
    return torch.lerp(top[..., -2], top[..., -1], from_top % 1)


def _density(pixels: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(pixels, 1) / 255)


def _sample_pixels(plan: Plan) -> np.ndarray:
    stained = plan.tissue_shares > 0.25
    corners = plan.corners[stained] if stained.any() else plan.corners
    corners = corners[:: math.ceil(len(corners) / _SAMPLED_PATCHES)]
    patches, intact = plan.layer.cutter(corners, plan.side)(slice(None))
    pixels = patches[intact].reshape(-1, 3)
    return pixels[:: max(1, len(pixels) // _SAMPLED_PIXELS)].astype(np.float64)
