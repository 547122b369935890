"""A model's view of one patient."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from slidelake.errors import SlideError
from slidelake.models.bag import Bag, Patches
from slidelake.tasks.task import Columns, ensemble
from slidelake.training.bags.kmeans import cluster_patients
from slidelake.training.bags.pool import Pool
from slidelake.training.novelty import novelty
from slidelake.training.stack import Stack
from slidelake.workflows.predict.saved_model import Model

_ALONE_AT_ONCE = 2048


class Evidence(NamedTuple):
    """A value for each of a patient's patches, whether or not training sampled them."""

    scores: np.ndarray  # what the model predicts from that patch alone
    attention: np.ndarray  # its weight in the prediction, where 1 is an even share

    def split(self, lengths: Sequence[int]) -> list["Evidence"]:
        """Divide a patient's values among slides with these numbers of patches."""
        ends = np.cumsum(lengths)[:-1]
        return list(map(Evidence, np.split(self.scores, ends), np.split(self.attention, ends)))


class Scorer:
    """Applies a model's ensemble to one patient at a time."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._networks = [network.to(device) for network in model.networks()]
        self._stacks = [Stack([network], device) for network in self._networks]
        self._references = model.states("reference")

    def predict(self, patches: Patches) -> Columns:
        """Predict with the same bags and the same code as a study's own predictions."""
        self._require_usable(patches)
        bagging = self._model.configuration.bagging
        pool = Pool([patches], [len(patches.vectors)], patches.vectors.shape[1], self._device)
        if bagging.k:
            pool.clusters[bagging.k] = list(cluster_patients([patches.vectors], bagging.k, self._device))
        return self._decode([stack.predict(pool, bagging)[0][0] for stack in self._stacks])

    def _require_usable(self, patches: Patches) -> None:
        configuration = self._model.configuration
        if configuration.needs_positions and patches.positions is None:
            raise SlideError("the model needs patches' coordinates, and these came without. Give files that have them")
        limit = configuration.max_patches
        if configuration.bagging.bag_size == "all" and len(patches.vectors) > limit:
            raise SlideError(f"{configuration.model} takes up to {limit:,} patches. Train it with a bag_size")

    def novelty(self, vectors: np.ndarray) -> float:
        """Measure how unlike the training patients one slide is. Above 1, it counts as unfamiliar."""
        mean = torch.from_numpy(vectors.mean(axis=0, dtype=np.float32))[None]
        return float(np.median([novelty(reference, mean).item() for reference in self._references]))

    @torch.no_grad()
    def explain(self, patches: Patches, prediction: Columns) -> Evidence:
        """Find each patch's score and attention. With several classes, the score is for the predicted one."""
        features = torch.tensor(patches.vectors, device=self._device)
        count = len(features)
        positions = torch.zeros(count, 3) if patches.positions is None else torch.from_numpy(patches.positions)
        positions = positions.to(self._device)

        def bag(rows: torch.Tensor) -> Bag:
            rows = rows.to(self._device)
            return Bag(features[rows], rows >= 0, positions[rows], torch.zeros_like(rows[:, 0], dtype=torch.int32))

        singles = torch.arange(count)[:, None].split(_ALONE_AT_ONCE)
        alone = self._decode([torch.cat([network(bag(rows))[0] for rows in singles]) for network in self._networks])
        scores = alone["prediction"]
        if len(getattr(self._model.task, "classes", ())) > 2:
            scores = alone["probabilities"][:, prediction["probabilities"][0].argmax()]

        # Bags of the size that the model knows, which between them hold every patch once.
        size = self._model.configuration.bagging.bag_size
        shuffled = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        attention = torch.zeros(count)
        for rows in shuffled.tensor_split(1 if size == "all" else math.ceil(count / size)):
            rows = rows.sort().values
            batch = bag(rows[None])
            shares = torch.cat([network.attention(batch) for network in self._networks])
            attention[rows] = len(rows) * shares.mean(0).cpu()
        return Evidence(scores.astype(np.float32), attention.numpy())

    def _decode(self, outputs: list[torch.Tensor]) -> Columns:
        arrays = [output.double().cpu().numpy() for output in outputs]
        return ensemble(list(map(self._model.task.decode, arrays, self._model.card.calibrations)))
