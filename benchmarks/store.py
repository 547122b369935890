"""The store and SQL on a synthetic lake, beside the same questions answered from HDF5 files.

python -m benchmarks.store --slides 10000 [--features FILE.npz]

With `--keep FOLDER`, the steps can be run one by one, in order.
"""

import argparse
import csv
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import h5py
import lance
import numpy as np
import pyarrow as pa

import slidelake
from slidelake.data.ingest.slide_table import change_slides
from slidelake.data.store.store import Store
from slidelake.data.store.vectors import as_matrix, slide_rows

PATCHES, DIM, TISSUES, FACTORS = 1000, 384, 200, 24
OPTIONS = {"patient_regex": r"^P\d+", "mpp": 0.5}
SMALL = [
    "SELECT count(*) FROM slides",
    "SELECT max(x) FROM patches WHERE patient = 'P00007'",
    "FROM patches WHERE patient = 'P00007' AND x > 0 LIMIT 5",
]
COUNTS = {
    relation: f"SELECT patient, score, {count} FROM {relation} JOIN labels USING (cohort, patient) GROUP BY ALL"
    for relation, count in [("embedded", "sum(patches)"), ("patches", "count(*)")]
}


def seconds(work, repeats=1):
    """The median."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def show(what, took):
    print(f"  {what:58} {took:.2f} s" if took >= 1 else f"  {what:58} {took * 1e3:.1f} ms", flush=True)


def command(*arguments):
    return lambda: subprocess.run(
        [sys.executable, "-m", "slidelake", *map(str, arguments)], check=True, capture_output=True
    )


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def patients(folder):
    """An endless supply of different ones."""
    names = sorted({file.stem.partition("_")[0] for file in (folder / "files").iterdir()})
    return itertools.cycle(np.random.default_rng(0).permutation(names).tolist())


def write_files(folder, slides):
    """Two slides a patient. A slide has a few kinds of tissue, which vary along some factors, and its own tint."""
    random = np.random.default_rng(0)
    centres = random.standard_normal((TISSUES, DIM), np.float32)
    factors = random.standard_normal((FACTORS, DIM), np.float32) * (0.6 / FACTORS**0.5)
    noise = random.standard_normal((50 * PATCHES, DIM), np.float32) * 0.2
    corners = np.stack(np.divmod(np.arange(PATCHES), 32), axis=1).astype(np.float32) * 128
    (folder / "files").mkdir()
    for number in range(slides):
        vectors = centres[random.choice(random.choice(TISSUES, 8), PATCHES)]
        vectors += random.standard_normal((PATCHES, FACTORS), np.float32) @ factors
        vectors += noise[random.integers(len(noise), size=PATCHES)] * random.choice(np.float32([-1, 1]), DIM)
        vectors += random.standard_normal(DIM, np.float32) * 0.1
        with h5py.File(folder / "files" / f"P{number // 2:05}_{number % 2}.h5", "w") as file:
            file["feats"] = pa.array(vectors.ravel()).cast(pa.float16()).to_numpy().reshape(PATCHES, DIM)
            file["coords"] = corners
            file.attrs.update({"unit": "um", "tile_size_um": 128.0, "tile_size_px": 256})
    (folder / "labels.csv").write_text("patient,score\n" + "".join(f"P{n:05},{n % 97}\n" for n in range(slides // 2)))
    os.sync()


def import_files(folder, slides):
    lake, raw = slidelake.open(folder / "lake"), slides * PATCHES * DIM * 2
    took = seconds(lambda: lake.import_features("c", folder / "files", extractor="e", **OPTIONS))
    lake.add_labels("c", folder / "labels.csv")
    print(f"  import: {raw / took / 1e6:.0f} MB/s; on disk: {size(folder / 'lake') / raw:.3f} × the raw float16")


def append_plainly(folder, slides):
    """The floor under `import`: the same files into a bare Lance table, with no checks, names or coordinates."""

    def append():
        paths = sorted((folder / "files").iterdir())
        for start in range(0, slides, 300):
            parts = []
            for path in paths[start : start + 300]:
                with h5py.File(path) as file:
                    parts.append(pa.FixedSizeListArray.from_arrays(file["feats"][()].ravel(), DIM))
            lance.write_dataset(pa.table({"embedding": pa.chunked_array(parts)}), folder / "plain", mode="append")

    print(f"  plain Lance appends: {slides * PATCHES * DIM * 2 / seconds(append) / 1e6:.0f} MB/s")
    shutil.rmtree(folder / "plain")


def ask_files(folder, _):
    def counts():
        found = Counter()
        for path in (folder / "files").iterdir():
            with h5py.File(path) as file:
                found[path.stem.partition("_")[0]] += len(file["feats"])
        with (folder / "labels.csv").open() as file:
            return [(row["patient"], row["score"], found[row["patient"]]) for row in csv.DictReader(file)]

    def vectors(patient):
        for number in range(2):
            with h5py.File(folder / "files" / f"{patient}_{number}.h5") as file:
                file["feats"][()].astype(np.float32)

    supply = patients(folder)
    show("counts per patient joined to labels", seconds(counts, 3))
    show("one patient's vectors", seconds(lambda: vectors(next(supply)), 21))


def ask_lake(folder, slides, name="lake"):
    uri, supply = folder / name, patients(folder)
    lake = slidelake.open(uri)
    one = "SELECT embedding FROM embeddings_e WHERE patient = $patient"
    assert len(lake.sql(one, patient=next(supply)).to_arrow_table()) == 2 * PATCHES
    show("--help, whole process", seconds(command("--help"), 3))
    for small in SMALL:
        show(f"sql {small}"[:57], seconds(command("--lake", uri, "sql", small), 3))
    for relation, query in COUNTS.items():
        assert sum(row[2] for row in lake.sql(query).fetchall()) == slides * PATCHES
        show(f"counts per patient joined to labels, from {relation}", seconds(lambda: lake.sql(query).fetchall(), 3))  # noqa: B023
        show("  the same, opening the lake", seconds(lambda: slidelake.open(uri).sql(query).fetchall(), 3))  # noqa: B023
    show("one patient's vectors", seconds(lambda: lake.sql(one, patient=next(supply)).to_arrow_table(), 21))
    show("committing one more slide", _one_more_slide(uri))
    with tempfile.TemporaryDirectory(dir=folder) as empty:
        slidelake.open(empty).import_features("c", folder / "files" / "P00000_0.h5", extractor="e", **OPTIONS)
        show("the same in a lake of one slide", _one_more_slide(empty))


def _one_more_slide(uri):
    """Writing a slide's file and committing it, as `embed` does. The table is then put back as it was."""
    store = Store(str(uri))
    table = store.vectors(store.extractor("e"))
    before = table.create()
    table.slide_index(before)
    vectors = np.random.default_rng(0).standard_normal((PATCHES, DIM)).astype(np.float16)
    known = {"pixels": None, "microns": None, "cohort": "c", "patient": "new", "extractor": "e"}
    slides = iter([slide_rows(vectors, slide=f"new{n}", revision=n, **known) for n in range(21)])
    took = seconds(lambda: table.commit([table.stage([next(slides)])]), 21)
    table.commit(drop=[("c", f"new{n}") for n in range(21)])
    return took


def summarise(folder, _):
    lake = slidelake.open(folder / "lake")
    for name in ("mean_embeddings", "outlying_slides"):
        show(f"query {name}", seconds(lambda: lake.query(name, extractor="e", cohort="c").to_arrow_table()))  # noqa: B023


def build_index(folder, _):
    before = size(folder / "lake")
    show("compact --index", seconds(lambda: slidelake.open(folder / "lake").compact(index=True)))
    print(f"  the index: {size(folder / 'lake' / 'embeddings_e.lance' / '_indices') / before:.1%} of the lake")


def search(folder, _, queries=30):
    lake, store = slidelake.open(folder / "lake"), Store(str(folder / "lake"))
    contents, random = store.contents(store.extractor("e")), np.random.default_rng(1)
    entries = list(contents.current.values())
    asked = [(it := entries[random.integers(len(entries))], int(random.integers(it.patches))) for _ in range(queries)]
    found, times = [], []
    for entry, patch in asked:
        started = time.perf_counter()
        hits = lake.similar("c", entry.slide, patch, extractor="e")
        times.append(time.perf_counter() - started)
        found.append(set(zip(hits["slide"].to_pylist(), hits["patch"].to_pylist(), strict=True)))
    show("20 nearest patches", statistics.median(times))
    show("the slowest but the first", max(times[1:]))
    entry, patch = asked[0]
    among = "slide LIKE '%0'"
    show("among half the slides", seconds(lambda: lake.similar("c", entry.slide, patch, extractor="e", among=among), 5))

    def unit(entry):
        vectors = contents.table.slide(contents.dataset, entry, ["embedding"])["embedding"]
        matrix = as_matrix(vectors.cast(pa.list_(pa.float32(), contents.table.dim)))
        return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)

    targets = np.stack([unit(entry)[patch] for entry, patch in asked])
    cosines = np.concatenate([targets @ unit(entry).T for entry in entries], axis=1)
    starts = np.cumsum([0, *(entry.patches for entry in entries)])
    recalls = []
    for own, hits in zip(cosines, found, strict=True):
        best = np.argpartition(-own, 21)[:21]  # the patch itself is one of them
        owners = np.searchsorted(starts, best, side="right") - 1
        recalls.append(len(hits & {(entries[it].slide, at - starts[it]) for it, at in zip(owners, best, strict=True)}))
    print(f"  recall against an exact scan, over {queries} patches: {np.mean(recalls) / 20:.3f}")


def search_files(folder, _):
    def scan():
        with h5py.File(folder / "files" / "P00000_0.h5") as file:
            target = file["feats"][0].astype(np.float32)
        cosines = []
        for path in (folder / "files").iterdir():
            with h5py.File(path) as file:
                vectors = pa.array(file["feats"][()].ravel()).cast(pa.float32()).to_numpy().reshape(-1, DIM)
            cosines.append(vectors @ target / np.sqrt(np.einsum("ij,ij->i", vectors, vectors)))
        return np.argpartition(-np.concatenate(cosines), 21)[:21]

    show("20 nearest patches", seconds(scan))


def scatter(folder, _):
    """The same lake as `embed` leaves it before `compact`: a file for each slide."""
    source, target = Store(str(folder / "lake")), Store(str(folder / "scattered"))
    contents = source.contents(extractor := source.extractor("e"))
    target.register(extractor)
    change_slides(target, "c", lambda slides: slides.update({row["slide"]: row for row in source.slides("c")}))
    table = target.vectors(extractor)
    table.commit([table.stage([contents.table.slide(contents.dataset, it)]) for it in contents.current.values()])
    slidelake.open(target.root).add_labels("c", folder / "labels.csv")
    os.sync()


def search_real(features):
    with tempfile.TemporaryDirectory() as name, np.load(features) as bags:
        folder, vectors = Path(name), bags["features"]
        (folder / "files").mkdir()
        for slide, (start, end) in zip(bags["slide_id"], itertools.pairwise(bags["offsets"]), strict=True):
            with h5py.File(folder / "files" / f"{slide}.h5", "w") as file:
                file["features"] = vectors[start:end]
        slidelake.open(folder / "lake").import_features("c", folder / "files", extractor="e")
        build_index(folder, None)
        search(folder, None, queries=200)


STEPS = {
    "write": write_files,
    "import": import_files,
    "append": append_plainly,
    "hdf5": ask_files,
    "hdf5-search": search_files,
    "lake": ask_lake,
    "summaries": summarise,
    "index": build_index,
    "search": search,
    "scatter": scatter,
    "scattered": lambda folder, slides: ask_lake(folder, slides, "scattered"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--slides", type=int, default=1000, help="of 1,000 patches each; an even number")
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=list(STEPS))
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    parser.add_argument("--features", type=Path, help="real vectors to search too: features, offsets and slide_id")
    arguments = parser.parse_args()
    folder = arguments.keep or Path(tempfile.mkdtemp(prefix="slidelake-store-"))
    folder.mkdir(exist_ok=True)
    try:
        for step in arguments.steps:
            print(step, flush=True)
            STEPS[step](folder, arguments.slides)
    finally:
        if not arguments.keep:
            shutil.rmtree(folder)
    if arguments.features:
        print("real vectors")
        search_real(arguments.features)


if __name__ == "__main__":
    main()
