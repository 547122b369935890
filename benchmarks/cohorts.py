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
from slidelake.embedding.job import Job
from slidelake.encoders.catalogue import ENCODERS
from tests.encoders.tiny import tiny_record


def copies(original, folder, count):
    """Each ends differently, since a lake refuses true copies."""
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.svs").write_bytes(original.read_bytes() + str(number).encode())
    return folder


def overhead(data, folder):
    encoder, lake = ENCODERS["resnet18"], slidelake.open(folder / "lake")
    large, small = (square_slide(folder / f"{side}.svs", data, side) for side in (30, 5))
    engine, heard = warm_engine(encoder, random_state(encoder), small), []
    (outcome,) = engine.embed([Job(str(large), 0.25, ("it",))], lambda *_: heard.append(time.perf_counter()))
    print(f"The engine alone, one slide: {len(outcome.corners) / (time.perf_counter() - heard[0]):.1f} patches/s")
    for cohort, path in {"one slide": large, "36 slides": copies(small, folder / "small", 36)}.items():
        lake.add_slides(cohort, path, patient_regex=".+")
        embedded, seconds = timed(lake.embed, cohort, encoder.name)
        rate, around = embedded.patches / embedded.seconds, seconds - embedded.seconds
        print(f"Ray and the store, {cohort}: {rate:.1f} patches/s, and {around:.0f} s to start and stop", flush=True)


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
    memory(copies(square_slide(folder / "a.svs", data, 2, tile=128), folder / "slides", 1000), folder)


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
