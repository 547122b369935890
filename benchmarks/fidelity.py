"""Cosine to float32 on plain OpenSlide pixels, with real weights: `python -m benchmarks.fidelity DATA`."""

import argparse
import tempfile
from pathlib import Path

import tifffile
import torch

from benchmarks.embed import DEVICE
from benchmarks.plain import cosines, plain_vectors
from benchmarks.slides import write_slide
from slidelake.encoders.catalogue import find_encoder
from slidelake.encoders.extractor import Extractor
from slidelake.encoders.inference.engine import Engine
from slidelake.encoders.inference.job import Job
from slidelake.encoders.networks import build_network
from slidelake.encoders.weights import load_weights
from slidelake.slides.recipe import Recipe


def cases(slides, folder):
    cmu, tcga = slides / "CMU-1-Small-Region.svs", slides / "tcga-cr-7395-01a-01-ts1.svs"
    yield "CMU-1, 20× JPEG", cmu, 0.499, Recipe()
    yield "CMU-1, in the HRD paper's patches", cmu, 0.499, Recipe(mpp=256 / 224, patch_px=224, overlap=0.25)
    yield "TCGA-CR-7395, JPEG 2000 taken as 20×", tcga, 0.5, Recipe()
    picture = tifffile.imread(slides / "OS-1-detail.ome.tif")
    for codec in ("jpeg-ycbcr", "jpeg-rgb", "jpeg2000-ycbcr"):
        path = write_slide(Path(folder, f"{codec}.svs"), picture, codec=codec, levels=(1,))
        yield f"OS-1, true 40× saved as {codec}, half scale", path, 0.227, Recipe(overlap=0.75)
    yield "CMU-1 taken as 40×, half scale", cmu, 0.25, Recipe(overlap=0.25)
    yield "TCGA-CR-7395 taken as 40×, its stored half level", tcga, 0.25, Recipe()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds slides/")
    parser.add_argument("encoders", nargs="*", default=["resnet18", "dinov2-small"])
    given = parser.parse_args()
    print("| Encoder | Slide | Patches | Mean | Least |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for encoder in map(find_encoder, given.encoders):
            weights = load_weights(encoder)
            network = build_network(encoder, {name: torch.tensor(it) for name, it in weights.arrays.items()})
            for case, path, mpp, recipe in cases(given.data / "slides", folder):
                described = {"encoder": encoder, "recipe": recipe, "dim": weights.dim}
                extractor = Extractor(name="it", weights_digest=weights.digest, **described)
                engine = Engine([extractor], {weights.digest: weights.arrays}, DEVICE, threads=2)
                (outcome,) = engine.embed([Job(str(path), mpp, ("it",), sample=16)])
                plain = plain_vectors(network, encoder, path, outcome.corners, outcome.extent)
                found = cosines(outcome.vectors["it"], plain)
                print(
                    f"| {encoder.name} | {case} | {len(found)} | {found.mean():.4f} | {found.min():.4f} |", flush=True
                )


if __name__ == "__main__":
    main()
