import numpy as np
from sksurv.util import Surv

from slidelake.tasks.metrics.resampling import Bootstrap


def resampled(count, resamples=1):
    """Weights, first of the patients as they are, and the patients that each row of them repeats."""
    (weights,) = Bootstrap(np.arange(count), resamples).weights(np.arange(count))
    return weights, [np.repeat(np.arange(count), row.astype(int)) for row in weights]


def censored_just_later(time, event):
    """For scikit-survival, whose weights are 1 ÷ G(T). With no censoring at an event's own time, that is G(T−)."""
    return Surv.from_arrays(event, time + 1e-7 * ~event)
