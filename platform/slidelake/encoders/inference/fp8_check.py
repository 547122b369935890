"""Whether 8-bit arithmetic is faithful enough, judged on the user's own patches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from slidelake.encoders.extractor import Extractor
from slidelake.encoders.inference.engine import Engine
from slidelake.encoders.inference.job import Job
from slidelake.errors import SlidelakeError

MEAN_COSINE = 0.995
LEAST_COSINE = 0.99
_PATCHES_PER_SLIDE = 128


def check_fp8(
    extractor: Extractor, weights: Mapping[str, np.ndarray], jobs: Sequence[Job], device: torch.device, threads: int
) -> tuple[float, float]:
    """Return the mean and the least cosine to the default precision, or raise if either is too low."""
    pair = [extractor.model_copy(update={"name": name, "precision": name}) for name in ("fp8", "default")]
    engine = Engine(pair, {extractor.weights_digest: weights}, device, threads=threads)
    samples = [replace(job, extractors=("fp8", "default"), sample=_PATCHES_PER_SLIDE) for job in jobs]
    outcomes = list(engine.embed(samples))
    if not (read := [outcome.vectors for outcome in outcomes if not outcome.failure]):
        raise SlidelakeError(f"fp8 could not be checked on {jobs[0].uri}: {outcomes[0].failure}.")
    fp8, default = (np.concatenate([vectors[name] for vectors in read]) for name in ("fp8", "default"))
    cosines = torch.cosine_similarity(torch.from_numpy(fp8).float(), torch.from_numpy(default).float())
    mean = cosines.mean().item()
    least = cosines.min().item()
    if not (mean >= MEAN_COSINE and least >= LEAST_COSINE):
        raise SlidelakeError(
            f"In fp8, {extractor.encoder.name} strays from 16-bit on your patches: mean cosine {mean:.4f} and "
            f"least {least:.4f}, where {MEAN_COSINE} and {LEAST_COSINE} are needed. Nothing was stored. "
            "Use the default precision."
        )
    return mean, least
