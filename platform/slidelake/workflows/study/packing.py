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
from slidelake.workflows.study.fit_groups import Clustering, FitGroup

_MOST_STACKED = 32
_STACKED_VALUES = {0: 1 << 17, 1: 1 << 28}  # by GPUs: a CPU gains from stacking only where bags are tiny
_PATIENTS_CLUSTERED_AT_ONCE = 128
_BRIEF_VALUES = 1 << 31


def unfinished(store: Store, wanted: Sequence[FitGroup]) -> list[FitGroup]:
    """List the fits to train, and then those that are trained but have not seen the external sets."""
    done = finished_fits(store)
    rest = [
        replace(fits, splits={key: split for key, split in fits.splits.items() if key not in done}) for fits in wanted
    ]
    for fits in wanted:
        if fits.external:
            unseen = [key for key in fits.splits if key in done and not done.issuperset(fits.output_keys(key))]
            rest.append(replace(fits, source=fits.external, splits={key: fits.splits[key] for key in unseen}))
    return [fits for fits in rest if fits.splits]


def count_untrained(missing: Sequence[FitGroup]) -> int:
    """Count the fits that need training, rather than only to be applied to external sets."""
    return sum(len(fits.splits) for fits in missing if not fits.trained)


def is_brief(missing: Sequence[FitGroup]) -> bool:
    """Tell whether a CPU would be done with these before Ray had started."""
    values = 0.0
    for fits in missing:
        bags = len(fits.splits) * len(fits.source.bags) * fits.configuration.bagging.evaluation_bags
        values += bags * bag_values(fits)
    return not count_untrained(missing) and values < _BRIEF_VALUES


def shape_for(resources: Resources, missing: Sequence[FitGroup], data_parallel: bool) -> WorkerShape:
    """Plan no more workers than the fits, or with `data_parallel` the batches, can keep busy."""
    shape = shape_workers(resources, cpus_alone=1)
    networks = [fits.configuration for fits in missing for _ in fits.splits if fits.configuration.optimiser]
    if data_parallel:
        sizes = [network.optimiser.batch_size for network in networks if network.optimiser]
        if any(network.loss == "cox" for network in networks) or min(sizes, default=2) < 2:
            raise InputError(
                "--data-parallel shares out each batch. It needs batch_size over 1, and a loss other than cox."
            )
        return WorkerShape(min([shape.count, *sizes]), shape.cpus, shape.gpus)
    count = min(shape.count, max(1, len(networks)))
    if shape.gpus or count == shape.count:
        return WorkerShape(count, shape.cpus, shape.gpus)
    wider = shape_workers(resources, cpus_alone=shape.count // count)  # spare cores become threads
    return WorkerShape(min(count, wider.count), wider.cpus, 0)


def missing_clusterings(store: Store, missing: Sequence[FitGroup]) -> list[Clustering]:
    """List the patients whose patches the fits need clustered, in batches."""
    known = stored_clusterings(store)
    work = []
    for source, k in dict.fromkeys((fits.source, k) for fits in missing if (k := fits.configuration.bagging.k)):
        keys = {source.clustering(patient, k): patient for patient in range(len(source.bags))}
        lacking = [patient for key, patient in keys.items() if key not in known]
        known |= keys.keys()
        starts = range(0, len(lacking), _PATIENTS_CLUSTERED_AT_ONCE)
        work += [Clustering(source, k, lacking[start : start + _PATIENTS_CLUSTERED_AT_ONCE]) for start in starts]
    return work


def bag_values(fits: FitGroup) -> float:
    """Estimate how many values a model computes for one bag."""
    configuration = fits.configuration
    source = fits.source
    mean = sum(source.lengths) / len(source.bags)
    patches = mean if configuration.bagging.bag_size == "all" else min(mean, configuration.bagging.bag_size)
    per_patch = source.extractor.dim + MODELS[configuration.model].values_per_patch + 8192 * bool(configuration.merging)
    return patches * per_patch


def stacks_of(missing: Sequence[FitGroup], shape: WorkerShape) -> list[FitGroup]:
    """Cut the fits into stacks that train together. On a CPU a stack has one seed, whose bags need little padding."""
    groups = [
        (fits, list(group))
        for fits in missing
        for _, group in itertools.groupby(fits.splits.items(), lambda item: 0 if shape.gpus else item[1].seed)
    ]
    long_ones = sum(bool(fits.epochs) for fits, _ in groups)
    # With little work for each worker, smaller stacks let them all finish together.
    parts = shape.count // math.gcd(shape.count, long_ones) if long_ones < 4 * shape.count else 1
    stacks = []
    for fits, group in groups:
        batch_size = optimiser.batch_size if (optimiser := fits.configuration.optimiser) else 1
        fitting = int(_STACKED_VALUES[shape.gpus] // (batch_size * bag_values(fits)))
        size = max(1, min(_MOST_STACKED, fitting, math.ceil(len(group) / parts))) if fits.epochs else _MOST_STACKED
        stacks += [replace(fits, splits=dict(group[at : at + size])) for at in range(0, len(group), size)]
    return stacks
