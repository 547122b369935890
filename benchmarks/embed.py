"""Slide to vectors, beside the plain loop and the model alone: `python -m benchmarks.embed DATA ENCODER...`.

It needs only the compute layer, and uses a GPU if there is one. Weights are random, which costs the same.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.plain import plain_loop
from benchmarks.slides import real_texture, write_slide
from slidelake.encoders.catalogue import find_encoder
from slidelake.encoders.extractor import Extractor
from slidelake.encoders.inference.engine import Engine
from slidelake.encoders.inference.job import Job
from slidelake.encoders.networks import build_network
from slidelake.encoders.weights import random_weights
from slidelake.slides.recipe import Recipe

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def random_state(encoder):
    return {name: torch.from_numpy(array) for name, array in random_weights(encoder).arrays.items()}


def warm_engine(encoder, state, path, precision="default"):
    described = {"encoder": encoder, "recipe": Recipe(), "precision": precision, "dim": encoder.dim}
    extractor = Extractor(name="it", weights_digest="random", **described)
    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    engine = Engine([extractor], {"random": arrays}, DEVICE, threads=torch.get_num_threads())
    list(engine.embed([Job(str(path), 0.25, ("it",), sample=16)]))
    return engine


def timed(function, *arguments):
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def model_only(runner, patches):
    side = runner.extractor.encoder.input_px
    batch = torch.randint(256, (runner.batch_size, side, side, 3), dtype=torch.uint8, device=DEVICE).permute(0, 3, 1, 2)
    return sum(len(finish()) for finish in [runner.start(batch) for _ in range(max(1, patches // len(batch)))])


def square_slide(path, data, side, *, codec="jpeg-ycbcr", tile=240, small=False):
    """At 40×, with `side` × `side` patches, all tissue."""
    texture = real_texture(data, tile=tile)
    return write_slide(path, texture, size=(512 * side,) * 2, tile=tile, codec=codec, small=small)


def compare(encoder, paths, precisions):
    """A row for each slide and precision. Engines are warm, but each slide is opened and planned anew."""
    state, path = random_state(encoder), next(iter(paths.values()))
    network, plain = build_network(encoder, state).to(DEVICE), {}
    plain_loop(network, encoder, path, [(0, 0)] * 16, 512, DEVICE)
    for precision in precisions:
        engine, start_up = timed(warm_engine, encoder, state, path, precision)
        for kind, path in paths.items():
            (outcome,), ours = timed(list, engine.embed([Job(str(path), 0.25, ("it",))]))
            count = len(outcome.corners)
            inferred, ceiling = timed(model_only, engine.runners["it"], count // 3)
            if kind not in plain:
                _, plain[kind] = timed(plain_loop, network, encoder, path, outcome.corners, outcome.extent, DEVICE)
            rates = [f"{count / plain[kind]:,.1f}", f"{count / ours:,.1f}", f"{plain[kind] / ours:.2f}×"]
            limits = [f"{inferred / ceiling:,.1f}", f"{outcome.waited_s / ours:.0%}", f"{start_up:.0f} s"]
            yield [encoder.name + " in fp8" * (precision == "fp8"), kind, *rates, *limits]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds slides/CMU-1-Small-Region.svs")
    parser.add_argument("encoders", nargs="+")
    parser.add_argument("--side", type=int, default=20 if DEVICE.type == "cpu" else 100, help="in patches")
    parser.add_argument("--slides", nargs="+", default=["jpeg-ycbcr:240", "jpeg-rgb:512", "jpeg2000-ycbcr:240"])
    parser.add_argument("--fp8", action="store_true", help="time transformers in fp8 too")
    given = parser.parse_args()
    name = torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else "the CPU"
    print(f"Patches/s on {name} with {torch.get_num_threads()} threads, {given.side**2:,} patches a slide\n")
    print("| Encoder | Slide | Plain loop | slidelake | Ratio | Model only | Waited | Start-up |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        paths = {}
        for kind in given.slides:
            codec, tile = kind.split(":")
            path = Path(folder, f"{len(paths)}.svs")
            paths[f"{codec}, {tile} px"] = square_slide(path, given.data, given.side, codec=codec, tile=int(tile))
        for encoder in map(find_encoder, given.encoders):
            fp8 = given.fp8 and encoder.architecture.startswith("vit")
            for row in compare(encoder, paths, ["default", "fp8"] if fp8 else ["default"]):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
