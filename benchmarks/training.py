"""Bags per second in training, beside the file-per-bag loop that STAMP and CLAM use.

Both sides train the same attMIL on synthetic patients, for the same steps, on bags of 600. It needs only the
compute layer, and uses a GPU if there is one.
"""

import argparse
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import psutil
import torch

from slidelake.models.bag import Bag, Patches
from slidelake.tasks.regression import Regression
from slidelake.training.bags.kmeans import cluster_patients
from slidelake.training.bags.pool import Pool
from slidelake.training.configuration import configure
from slidelake.training.fits import supervised_phase
from slidelake.training.loop import FitPlan, Peers, train_epochs
from slidelake.training.splits import Split
from slidelake.training.stack import Stack

BAG_SIZE, TASK = 600, Regression()
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Files(torch.utils.data.Dataset):
    def __init__(self, paths, steps):
        self.paths, self.steps = paths, steps

    def __len__(self):
        return self.steps

    def __getitem__(self, index):
        with h5py.File(self.paths[index % len(self.paths)]) as file:
            features = torch.from_numpy(file["feats"][:]).float()
        return features[torch.randperm(len(features))[:BAG_SIZE]]


def file_per_bag(paths, configuration, dim, bags):
    network, size = configuration.network(dim, TASK).to(DEVICE), configuration.optimiser.batch_size
    optimiser = torch.optim.AdamW(network.parameters(), 1e-4)
    workers = 0 if DEVICE.type == "cpu" else psutil.cpu_count() * 3 // 4
    started = time.perf_counter()
    for features in torch.utils.data.DataLoader(Files(paths, bags), size, shuffle=True, num_workers=workers):
        mask = torch.ones(features.shape[:2], dtype=torch.bool, device=DEVICE)
        pooled = network.aggregator(Bag(features.to(DEVICE), mask, None, None))
        optimiser.zero_grad()
        (loss := (network.head(pooled.embedding).sigmoid() - 0.3).square().mean()).backward()
        optimiser.step()
    loss.item()
    return bags / (time.perf_counter() - started)


def ours(pool, configuration, bags, fits):
    patients, targets = np.arange(bags) % len(pool.lengths), np.linspace(0, 1, len(pool.lengths))[:, None]
    splits = [Split(0, fold, patients, patients[:1], patients[:0], patients) for fold in range(fits)]
    stack = Stack([configuration.network(pool.dim, TASK) for _ in splits], DEVICE)
    encoded = [TASK.encode(targets, TASK.calibrate(targets))] * fits
    phase, _ = supervised_phase(stack, pool, splits, configuration, TASK, targets, encoded)
    pool.sampler(configuration.bagging)
    started = time.perf_counter()
    train_epochs(stack, pool, [FitPlan(patients, 0, fold) for fold in range(fits)], phase, Peers(), lambda: None)
    return fits * bags / (time.perf_counter() - started)


@contextmanager
def peak_memory():
    peaks, done, process = [0], threading.Event(), psutil.Process()

    def watch():
        while not done.wait(0.05):
            peaks[0] = max(peaks[0], process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    yield peaks
    done.set()


def read(paths):
    for path in paths:
        with h5py.File(path) as file:
            yield Patches(file["feats"][:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"patients": 128, "patches": 10_000, "dim": 1024, "bags": 256, "fits": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.h5") for number in range(given.patients)]
        vectors = torch.randn(given.patches, given.dim).half().numpy()
        for number, path in enumerate(paths):
            with h5py.File(path, "w") as file:
                file["feats"] = np.roll(vectors, number, axis=1)
        clusters = list(cluster_patients([vectors], 50, DEVICE)) * len(paths)
        print(f"{DEVICE}, {torch.get_num_threads()} threads, {len(paths) * vectors.nbytes / 1e9:.1f} GB of vectors")
        settings = {"extractor": "synthetic", "bag_size": BAG_SIZE, "epochs": 1}
        configurations = {size: configure(settings | {"batch_size": size}, TASK, "") for size in (1, 64)}
        cases = [(1, 1), (64, 1), *([(1, given.fits)] if given.fits > 1 else [])]
        rates = {}
        for tier in ["disk", "memory", "device"][: 2 if DEVICE.type == "cpu" else 3]:
            with peak_memory() as peak:
                pool = Pool(read(paths), [given.patches] * len(paths), given.dim, DEVICE, tier)
                pool.clusters[50] = clusters
                for size, fits in cases:
                    bags = given.bags * (16 if size > 1 else 1) if tier == "device" else given.bags // fits
                    ours(pool, configurations[size], 3 * size, fits)
                    rates[size, fits, tier] = ours(pool, configurations[size], bags, fits), peak[0] / 1e9
            del pool
        for size, configuration in configurations.items():
            file_per_bag(paths, configuration, given.dim, 64)
            baseline = file_per_bag(paths, configuration, given.dim, given.bags)
            print(f"batch {size}, file per bag: {baseline:,.0f} bags/s")
            for (own, fits, tier), (rate, memory) in rates.items():
                if own == size:
                    case = f"batch {size}, {fits} stacked, {tier}"
                    print(f"{case}: {rate:,.0f} bags/s, {rate / baseline:.1f}×, peak {memory:.1f} GB")


if __name__ == "__main__":
    main()
