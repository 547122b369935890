"""Time and memory of the models, of clustering and sampling, and of bootstrapped metrics, on synthetic inputs.

python -m benchmarks.models [pathohr] [sure] [kmeans] [sampling] [metrics] [--device cuda] [--scale 0.1]
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from slidelake.models import aggregator
from slidelake.models.bag import Bag
from slidelake.models.merging import Merging
from slidelake.models.network import Network
from slidelake.tasks.classification import Classification
from slidelake.tasks.metrics.resampling import Bootstrap
from slidelake.tasks.regression import Regression
from slidelake.tasks.survival import Survival
from slidelake.training.bags.kmeans import cluster_patients
from slidelake.training.bags.sampling import Bagging, Sampler
from tests.models import dense_sure

DIM = 1024


def seconds(work, repeats):
    """The median."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def bag_of(patches, device):
    """float16, as training holds it."""
    features = torch.empty(1, patches, DIM, dtype=torch.float16).normal_()
    positions = torch.rand(1, patches, 3) * torch.tensor([0, 1, 1])
    bag = Bag(features, torch.ones(1, patches, dtype=torch.bool), positions, torch.zeros(1, dtype=torch.int32))
    return Bag(*(it.to(device) for it in bag))


def stepper(network, forward):
    optimiser = torch.optim.AdamW(network.train().parameters(), lr=1e-4, fused=True)

    def step(bag):
        optimiser.zero_grad()
        forward(bag).square().sum().backward()
        optimiser.step()

    return step


def memory(device, *, peak):
    """Bytes. Asking for the present use starts the peak afresh."""
    if device.type == "cuda":
        if not peak:
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_allocated()
    if not peak:
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def measure_pathohr(patches, mode, device):
    """In a process of its own. Memory is the peak beyond the weights, the optimiser and the bag."""
    if mode == "training, all kept":
        aggregator._PARTS_KEPT = patches
    network = Network("pathohr", {}, Merging(), dim=DIM, outputs=4).to(device).eval()
    run = torch.no_grad()(network) if mode == "inference" else stepper(network, lambda bag: network(bag)[0])
    run(bag_of(16, device))
    bag = bag_of(patches, device)
    before = memory(device, peak=False)
    taken = seconds(lambda: run(bag), 1 if patches > 50_000 else 3)
    return taken, (memory(device, peak=True) - before) / 1e6


def pathohr(scale, device):
    cases = [(n, mode) for n in (1000, 10_000, 100_000) for mode in ("inference", "training")]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["slidelake.models.network", "torch._dynamo"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for patches, mode in [*cases, (100_000, "training, all kept")]:
            taken, megabytes = pool.submit(measure_pathohr, int(scale * patches), mode, device).result()
            print(f"pathohr, {int(scale * patches):,} patches, {mode}: {taken:.3f} s, {megabytes:,.0f} MB")


def sure(scale, device):
    def own(neighbours):
        network = Network("sure", {"neighbours": neighbours}, None, dim=DIM, outputs=1).to(device)
        return stepper(network, lambda bag: network(bag)[0])

    def dense(bag):
        select = dense_sure.best_in_rings(dense_sure.ring_masks(bag.positions[0]))
        return reference.head(dense_sure.embed(reference.aggregator, bag.features[0].float(), select))

    reference = Network("sure", {}, None, dim=DIM, outputs=1).to(device)
    steps = {"top_k": own("top_k"), "random": own("random"), "dense top_k": stepper(reference, dense)}
    for patches in (int(scale * 600), int(scale * 1200)):
        bag = bag_of(patches, device)
        for name, step in steps.items():
            step(bag)
            print(f"sure, {patches:,} patches, {name}: {seconds(lambda: step(bag), 3):.3f} s a step")  # noqa: B023


def patch_like(rng, patches, dim):
    """Overlapping kinds of tissue, which vary mostly along a few directions."""
    hidden = rng.normal(size=(20, 32))[rng.integers(20, size=patches)] + rng.normal(size=(patches, 32))
    return (hidden @ rng.normal(size=(32, dim)) + rng.normal(size=(patches, dim))).astype(np.float16)


def kmeans(scale, device):
    from sklearn.cluster import KMeans

    def inertia(vectors, labels):
        return sum(len(own := vectors[labels == it].astype(float)) * own.var(axis=0).sum() for it in np.unique(labels))

    ways = {
        "slidelake": lambda patients: list(cluster_patients(patients, 50, device)),
        "scikit-learn": lambda patients: [
            KMeans(50, n_init=1, max_iter=25, random_state=0).fit_predict(it.astype(np.float32)) for it in patients
        ],
    }
    for count, patches, dim in [(100, 200, 192), (3, int(scale * 20_000), DIM)]:
        patients = [patch_like(np.random.default_rng(it), patches, dim) for it in range(count)]
        for name, way in ways.items():
            way([patients[0][:100]])
            labels = []
            taken = seconds(lambda: labels.extend(way(patients)), 1)  # noqa: B023
            total = sum(map(inertia, patients, labels))
            print(
                f"k-means, {patches:,} × {dim:,}, {name}: {1e3 * taken / count:.1f} ms a patient, inertia {total:.5g}"
            )


def sampling(scale, device):
    rng, patients, patches = np.random.default_rng(0), 100, 20_000
    labels = [rng.choice(50, patches, p=rng.dirichlet([2] * 50)).astype(np.int16) for _ in range(patients)]
    numbers = torch.arange(patients, device=device)

    def measure(way):
        def build():
            return Sampler(np.full(patients, patches), labels, Bagging(bag_size=1200, sampling=way), device)

        sampler = build()
        taken = seconds(build, 3), seconds(lambda: sampler.rows(numbers, numbers.int(), 1200), 5)
        setup, draw = (1e6 * it / patients for it in taken)
        print(f"sampling 1,200 of 20,000, {way}: {draw:.0f} µs a bag, after {setup:.0f} µs once a patient")

    for way in ("cluster_weighted", "clustered_random", "random"):
        measure(way)


def metrics(scale, device):
    rng, patients = np.random.default_rng(0), int(scale * 1000)
    values, everyone = rng.gamma(3, 10, patients), np.arange(patients)
    weights = np.vstack(list(Bootstrap(everyone, 1000).weights(everyone)))

    def measure(task, targets):
        outputs = rng.normal(size=(patients, task.width))
        calibration = task.finish(task.calibrate(targets), targets, outputs, train=everyone, validation=everyone)
        columns = task.decode(outputs, calibration)
        count = len(task.metrics(weights[:1], targets, columns))
        taken = seconds(lambda: task.metrics(weights, targets, columns), 5)
        print(f"{count} {task.kind} metrics, {patients:,} patients, 1,000 resamples: {1e3 * taken:.0f} ms")

    measure(Regression(thresholds=[">42", "median", "tertiles"]), values.round()[:, None])
    measure(Classification(classes=[0, 1]), 1.0 * (values[:, None] > 42))
    measure(Survival(times=[15, 25, 40]), np.column_stack([values, rng.random(patients) < 0.3]))


def main():
    known = {it.__name__: it for it in (pathohr, sure, kmeans, sampling, metrics)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--scale", type=float, default=1.0, help="of the sizes")
    given = parser.parse_args()
    print(f"{given.device}, {torch.get_num_threads()} threads")
    for name in given.names or known:
        known[name](given.scale, given.device)


if __name__ == "__main__":
    main()
