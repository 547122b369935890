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
from slidelake.embedding.engine import Engine
from slidelake.embedding.extractor import Extractor
from slidelake.embedding.job import Job
from slidelake.encoders.catalogue import find_encoder
from slidelake.encoders.networks import build_network, empty_network
from slidelake.slides.recipe import Recipe

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def random_state(encoder):
    torch.manual_seed(0)
    state = empty_network(encoder).state_dict()
    return {name: 0.02 * torch.randn(it.shape) if it.is_meta else it for name, it in state.items()}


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


def square_slide(path, data, side, *, codec="jpeg-ycbcr", tile=240):
    """At 40×, with `side` × `side` patches, all tissue."""
    texture = real_texture(data, tile=tile)
    return write_slide(path, texture, size=(512 * side,) * 2, tile=tile, codec=codec, small=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds slides/CMU-1-Small-Region.svs")
    parser.add_argument("encoders", nargs="+")
    parser.add_argument("--side", type=int, default=20 if DEVICE.type == "cpu" else 100, help="in patches")
    parser.add_argument("--slides", nargs="+", default=["jpeg-ycbcr:240", "jpeg-rgb:512", "jpeg2000-ycbcr:240"])
    parser.add_argument("--precision", default="default")
    given = parser.parse_args()
    print(f"Patches/s on {DEVICE} with {torch.get_num_threads()} threads, {given.side**2:,} patches a slide\n")
    print("| Encoder | Slide | Plain loop | slidelake | Ratio | Model only |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        paths = {}
        for kind in given.slides:
            codec, tile = kind.split(":")
            path = Path(folder, f"{len(paths)}.svs")
            paths[f"{codec}, {tile} px"] = square_slide(path, given.data, given.side, codec=codec, tile=int(tile))
        for encoder in map(find_encoder, given.encoders):
            state = random_state(encoder)
            engine, network = (
                warm_engine(encoder, state, path, given.precision),
                build_network(encoder, state).to(DEVICE),
            )
            plain_loop(network, encoder, path, [(0, 0)] * 16, 512, DEVICE)
            for kind, path in paths.items():
                (outcome,), ours = timed(list, engine.embed([Job(str(path), 0.25, ("it",))]))
                count = len(outcome.corners)
                inferred, ceiling = timed(model_only, engine.runners["it"], count // 2)
                _, plain = timed(plain_loop, network, encoder, path, outcome.corners, outcome.extent, DEVICE)
                rates = f"{count / plain:,.1f} | {count / ours:,.1f} | {plain / ours:.2f}× | {inferred / ceiling:,.1f}"
                print(f"| {encoder.name} | {kind} | {rates} |", flush=True)


if __name__ == "__main__":
    main()
