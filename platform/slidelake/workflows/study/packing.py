"""Cutting a study's unfinished fits into pieces of work that suit the workers."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from slidelake.data.store.runs import finished_fits, stored_clusterings
from slidelake.data.store.store import Store
from slidelake.errors import InputError
from slidelake.models.network import MODELS
from slidelake.runtime.connection import Resources
from slidelake.runtime.workers import WorkerShape, shape_workers
from slidelake.workflows.study.fit_groups import BagSource, Clustering, FitGroup

_MOST_STACKED = 32
_STACKED_VALUES = {0: 1 << 17, 1: 1 << 28}  # by GPUs: a CPU gains from stacking only where bags are tiny
_PATIENTS_CLUSTERED_AT_ONCE = 128
_BRIEF_VALUES = 1 << 31


def unfinished(store: Store, wanted: Sequence[FitGroup]) -> list[FitGroup]:
    """The fits to train, and then those that are trained but have not seen the external sets."""
    done = finished_fits(store)
    rest = [
        replace(fits, splits={key: split for key, split in fits.splits.items() if key not in done}) for fits in wanted
    ]
    for fits in wanted:
        if external := fits.external:
            unseen = {key: split for key, split in fits.splits.items() if key in done and external.key(key) not in done}
            rest.append(replace(fits, source=external.source, splits=unseen))
    return [fits for fits in rest if fits.splits]


def count_untrained(missing: Sequence[FitGroup]) -> int:
    return sum(len(fits.splits) for fits in missing if not fits.trained)


def is_brief(sources: Sequence[BagSource], missing: Sequence[FitGroup]) -> bool:
    """Whether a CPU would be done with these before Ray had started."""
    bags = (
        len(fits.splits) * len(sources[fits.source].bags) * fits.configuration.bagging.evaluation_bags
        for fits in missing
    )
    values = sum(count * bag_values(sources[fits.source], fits) for count, fits in zip(bags, missing, strict=True))
    return not count_untrained(missing) and values < _BRIEF_VALUES


def shape_for(resources: Resources, missing: Sequence[FitGroup], data_parallel: bool) -> WorkerShape:
    shape = shape_workers(resources, cpus_alone=1)
    descents = [it.configuration for it in missing for _ in it.splits if it.configuration.optimiser]
    if data_parallel:
        sizes = [it.optimiser.batch_size for it in descents if it.optimiser]
        if any(it.loss == "cox" for it in descents) or min(sizes, default=2) < 2:
            raise InputError(
                "--data-parallel shares out each batch. It needs batch_size over 1, and a loss other than cox."
            )
        return WorkerShape(min([shape.count, *sizes]), shape.cpus, shape.gpus)
    count = min(shape.count, max(1, len(descents)))
    if shape.gpus or count == shape.count:
        return WorkerShape(count, shape.cpus, shape.gpus)
    wider = shape_workers(resources, cpus_alone=shape.count // count)  # spare cores become threads
    return WorkerShape(min(count, wider.count), wider.cpus, 0)


def missing_clusterings(store: Store, sources: Sequence[BagSource], missing: Sequence[FitGroup]) -> list[Clustering]:
    known, work = stored_clusterings(store), []
    for number, k in {(it.source, k) for it in missing if (k := it.configuration.bagging.k)}:
        keys = {sources[number].clustering(patient, k): patient for patient in range(len(sources[number].bags))}
        lacking = [patient for key, patient in keys.items() if key not in known]
        known |= keys.keys()
        starts = range(0, len(lacking), _PATIENTS_CLUSTERED_AT_ONCE)
        work += [Clustering(number, k, lacking[start : start + _PATIENTS_CLUSTERED_AT_ONCE]) for start in starts]
    return work


def bag_values(source: BagSource, fits: FitGroup) -> float:
    """Roughly how many values a model computes for one bag."""
    configuration, mean = fits.configuration, sum(source.lengths) / len(source.bags)
    patches = mean if configuration.bagging.bag_size == "all" else min(mean, configuration.bagging.bag_size)
    per_patch = source.extractor.dim + MODELS[configuration.model].values_per_patch + 8192 * bool(configuration.merging)
    return patches * per_patch


def stacks_of(sources: Sequence[BagSource], missing: Sequence[FitGroup], shape: WorkerShape) -> list[FitGroup]:
    """Only one seed's folds meet bags of like size, and a CPU pays for padding, so there a stack keeps to one seed."""
    groups = [
        (fits, list(group))
        for fits in missing
        for _, group in itertools.groupby(fits.splits.items(), lambda item: 0 if shape.gpus else item[1].seed)
    ]
    long_ones, stacks = sum(bool(fits.epochs) for fits, _ in groups), []
    # With little work for each worker, smaller stacks let them all finish together.
    parts = shape.count // math.gcd(shape.count, long_ones) if long_ones < 4 * shape.count else 1
    for fits, group in groups:
        batch_size = optimiser.batch_size if (optimiser := fits.configuration.optimiser) else 1
        fitting = int(_STACKED_VALUES[shape.gpus] // (batch_size * bag_values(sources[fits.source], fits)))
        size = max(1, min(_MOST_STACKED, fitting, math.ceil(len(group) / parts))) if fits.epochs else _MOST_STACKED
        stacks += [replace(fits, splits=dict(group[at : at + size])) for at in range(0, len(group), size)]
    return stacks
