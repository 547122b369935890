"""An actor with a simulated encoder, which starts in a second and whose reader can be made to crash or hang."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import ray.cloudpickle

from slidelake._util.iteration import ahead
from slidelake.encoders.inference.job import Outcome
from slidelake.workflows.embed.actor import Embedder

PATCHES = 3
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests


def simulate(monkeypatch, faults):
    """`faults` gives, by slide, what its reader does first."""

    class Simulated(Embedder):
        def load(self):
            def embed(jobs, advance):
                for job in ahead(iter(jobs), depth=1):  # like the engine, it holds several slides at once
                    time.sleep(0.05)
                    faults.get(Path(job.uri).stem, lambda: None)()
                    advance(job, 1.0, PATCHES)
                    values = {
                        name: np.ones((PATCHES, self._setup.tables[name].dim), np.float16) for name in job.extractors
                    }
                    corners = np.arange(2 * PATCHES).reshape(-1, 2)
                    ones = np.ones(PATCHES, np.float32)
                    yield Outcome(job, corners, 64, tissue_shares=ones, sharpness=ones, vectors=values)

            return embed

    monkeypatch.setattr("slidelake.workflows.embed.actor_pool.Embedder", Simulated)


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(3600)


def once(fault, mark):
    def first_time():
        if not mark.exists():
            mark.touch()
            fault()

    return first_time
