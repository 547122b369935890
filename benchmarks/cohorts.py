"""What surrounds the engine: `python -m benchmarks.cohorts DATA overhead|many|huge`.

`overhead` is the cost of Ray, the store and small slides; the others are memory over 1,000 slides and on a huge one.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import psutil

import slidelake
from benchmarks.embed import random_state, square_slide, timed, warm_engine
from benchmarks.slides import real_texture, write_slide
from slidelake.encoders.catalogue import ENCODERS
from slidelake.encoders.inference.job import Job
from tests.encoders.tiny import tiny_record


def copies(original, folder, count):
    """Each ends differently, since a lake refuses true copies."""
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.svs").write_bytes(original.read_bytes() + str(number).encode())
    return folder


def overhead(data, folder, rounds=5):
    """In turns, since a shared machine's speed drifts by more than these costs."""
    encoder, lake = ENCODERS["resnet18"], slidelake.open(folder / "lake")
    large, small = (square_slide(folder / f"{side}.svs", data, side) for side in (40, 5))
    lake.add_slides("one", large, patient_regex=".+")
    lake.add_slides("many", copies(small, folder / "small", 64), patient_regex=".+")
    engine = warm_engine(encoder, random_state(encoder), small)

    def alone():
        heard = []
        (outcome,) = engine.embed([Job(str(large), 0.25, ("it",))], lambda *_: heard.append(time.perf_counter()))
        return len(outcome.corners) / (time.perf_counter() - heard[0])

    def through_ray(cohort, number):
        embedded, seconds = timed(lambda: lake.embed(cohort, encoder.name, name=f"round{number}"))
        print(f"{seconds - embedded.seconds:.0f} s to start and stop", flush=True)
        return embedded.patches / embedded.seconds

    rates = np.array([[alone(), through_ray("one", it), through_ray("many", it)] for it in range(rounds)])
    print(f"Patches/s of the engine alone, through Ray into the lake, and the same on 64 slides:\n{rates.round()}")
    print("Medians:", np.median(rates, axis=0).round(), "Costs:", np.median(1 - rates[:, 1:] / rates[:, :-1], axis=0))


def memory(slides, folder):
    """In this process, with a tiny encoder, so that what is measured is the reader, the engine and the store."""
    lake, record, sizes = slidelake.open(folder / "lake", ray=False), tiny_record(folder), []
    lake.add_slides("c", slides, patient_regex=".+")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lake.embed, "c", record)
        while not sizes or not wait([running], timeout=0.02).done:
            sizes.append(psutil.Process().memory_info().rss >> 20)
    peaks = [int(part.max()) for part in np.array_split(np.array(sizes), 5)]
    print(f"{running.result()}\nMiB resident: {sizes[0]} before; at most {peaks} in each fifth of the run")


def many(data, folder):
    memory(copies(square_slide(folder / "a.svs", data, 2, tile=128, small=True), folder / "slides", 1000), folder)


def huge(data, folder):
    memory(write_slide(folder / "a.svs", real_texture(data, tile=240), size=(200_000, 100_000)), folder)


def main():
    parts = {part.__name__: part for part in (overhead, many, huge)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds slides/CMU-1-Small-Region.svs")
    parser.add_argument("part", choices=parts)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[given.part](given.data, Path(folder))


if __name__ == "__main__":
    main()
