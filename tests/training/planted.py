"""Synthetic patients whose target is the share of their patches that are shifted."""

import numpy as np
import torch

from slidelake.models.bag import Patches
from slidelake.training.bags.pool import Pool


def planted_patients(count, *, dim=8, most=24, seed=0):
    random, patients, shares = np.random.default_rng(seed), [], []
    for _ in range(count):
        size = int(random.integers(most // 3, most + 1))
        marked = random.random(size) < random.random()
        vectors = random.normal(size=(size, dim)) + 3 * marked[:, None] * (np.arange(dim) < 2)
        patients.append(vectors.astype(np.float16))
        shares.append(marked.mean())
    return patients, np.array(shares)


def pool_of(patients, tier="memory"):
    lengths = [len(vectors) for vectors in patients]
    return Pool(map(Patches, patients), lengths, patients[0].shape[1], torch.device("cpu"), tier)
