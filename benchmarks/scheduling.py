"""Scheduling and commits, with a SIMULATED encoder that sleeps a fixed time for each patch. No slide is read.

python -m benchmarks.scheduling [efficiency] [ceiling] [commits]

The actors, the queue, the writing of vectors and the commits are the product's own.
"""

import argparse
import copy
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from slidelake._util.iteration import ahead
from slidelake.data.store.store import Store, StoredExtractor
from slidelake.data.store.vectors import Staged, slide_rows
from slidelake.encoders.inference.job import Job, Outcome
from slidelake.runtime.connection import Resources, private_ray
from slidelake.workflows.embed.actor import ActorSetup, Embedder, SlideTask
from slidelake.workflows.embed.embed_slides import Limits, run_tasks

NAME, DIM, CHUNK, PATCHES_PER_S = "simulated", 1536, 32, 1200


def identity(number):
    return {"cohort": "c", "patient": f"p{number}", "slide": f"s{number}", "revision": number}


def new_lake(folder, slides):
    store = Store(str(folder))
    store["slides"].append(store["slides"].rows(map(identity, range(slides))))
    store.register(StoredExtractor(NAME, DIM, False, {"method": {}}))
    return store, store.vectors(store.extractor(NAME))


def simulated_actor(sizes, latency, actors, arrivals):
    class Simulated(Embedder):
        def load(self):
            vectors = np.random.default_rng(0).random((CHUNK, DIM), np.float32).astype(np.float16)
            # Sixteen processes start one after another on two cores, where sixteen nodes would start together.
            tempfile.mkstemp(dir=arrivals)
            while len(list(arrivals.iterdir())) < actors:
                time.sleep(0.05)

            def chunks(jobs):
                return ((job, start) for job in jobs for start in range(0, sizes[job.number], CHUNK))

            def embed(jobs, advance):
                for job, start in ahead(chunks(jobs), depth=32):  # as far ahead as an engine with 8 threads reads
                    size = sizes[job.number]
                    time.sleep(latency * (count := min(CHUNK, size - start)))
                    advance(job, count / size, count)
                    if start + count == size:
                        values = {NAME: np.resize(vectors, (size, DIM))}
                        ones = np.ones(size, np.float32)
                        yield Outcome(job, np.zeros((size, 2)), 512, tissue_shares=ones, sharpness=ones, vectors=values)

            return embed

    return Simulated


def schedule(sizes, latency, actors):
    """Seconds to start the actors, seconds from then to the last commit, and the number of commits."""
    with tempfile.TemporaryDirectory() as name:
        (arrivals := Path(name, "arrivals")).mkdir()
        store, table = new_lake(Path(name, "lake"), len(sizes))
        slides = [identity(at) | {"stamp": None, "whole_digest": "known"} for at in range(len(sizes))]
        tasks = [SlideTask(Job("none", 0.5, (NAME,), number=at), slides[at], size) for at, size in enumerate(sizes)]
        actor = simulated_actor(sizes, latency, actors, arrivals)
        began = time.time()
        with mock.patch("slidelake.workflows.embed.actor_pool.Embedder", actor):
            run_tasks(store, tasks, ActorSetup([], {NAME: table}, {}), Resources(), Limits(), [])
        ended, ready = time.time(), max(mark.stat().st_mtime for mark in arrivals.iterdir())
        assert table.open().count_rows() == sum(sizes)
        return ready - began, ended - ready, table.open().version - 1


def efficiency(actors, slides):
    sizes = np.random.default_rng(0).lognormal(7.4, 0.8, slides).astype(int).tolist()
    start, took, commits = schedule(sizes, 1 / PATCHES_PER_S, actors)
    ideal = sum(sizes) / PATCHES_PER_S / actors
    print(
        f"{actors} actors at {PATCHES_PER_S:,} patches/s; {slides} slides of {min(sizes):,} to {max(sizes):,} patches"
    )
    print(f"  ideal {ideal:.1f} s, took {took:.1f} s in {commits} commits: efficiency {ideal / took:.1%}")
    print(f"  with the {start:.1f} s that the actors took to start: {ideal / (start + took):.1%}")


def ceiling(actors, slides):
    _, took, commits = schedule([1] * slides, 0, actors)
    print(f"{actors} actors with no latency; {slides:,} slides of one patch")
    print(f"  {slides / took:.0f} slides/s handed out, written and committed, in {commits} commits")


def commits(largest, group=64):
    """The table is filled with entries for one file, since a commit reads no vectors."""
    with tempfile.TemporaryDirectory() as name:
        store, table = new_lake(name, 1)
        rows = {"pixels": None, "microns": None, "extractor": NAME, "unreadable": 0, "background": 0}

        def stage(number):
            return table.stage([slide_rows(np.ones((1, DIM), np.float16), **rows, **identity(number))])

        (model,), filled = stage(987654321).fragments, 0

        def entry(number):
            fragment = copy.copy(model)
            fragment.metadata = {k: v.replace("987654321", str(number)) for k, v in model.metadata.items()}
            return Staged([fragment], [("c", f"s{number}")])

        print(f"One commit of {group} slides, into a table with a fragment for each slide (median of 5)")
        for size in (largest // 100, largest // 10, largest):
            table.commit([entry(number) for number in range(filled, size)])
            times, filled = [], size
            for _ in range(5):
                staged, started = [stage(filled + offset) for offset in range(group)], time.perf_counter()
                table.commit(staged)
                times.append(time.perf_counter() - started)
                filled += group
            assert len(store.vectors(store.extractor(NAME)).slide_index(table.open())) == filled
            manifest = max(file.stat().st_size for file in Path(table.uri, "_versions").iterdir())
            print(f"  {size:7,} slides: {statistics.median(times):.3f} s, manifest {manifest / 1e6:.1f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["efficiency", "ceiling", "commits"])
    parser.add_argument("--actors", type=int, default=16)
    parser.add_argument("--slides", type=int, default=320)
    parser.add_argument("--largest", type=int, default=100_000, help="slides in the largest table")
    given = parser.parse_args()
    if {"efficiency", "ceiling"} & set(given.parts):
        with private_ray(num_cpus=2, num_gpus=given.actors):
            if "efficiency" in given.parts:
                efficiency(given.actors, given.slides)
            if "ceiling" in given.parts:
                ceiling(given.actors, 5 * given.slides)
    if "commits" in given.parts:
        commits(given.largest)


if __name__ == "__main__":
    main()
