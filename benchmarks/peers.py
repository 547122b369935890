"""LazySlide and slide2vec beside slidelake: `python -m benchmarks.peers DATA --lazyslide PYTHON --slide2vec PYTHON`.

Each, once warm, finds the tissue of one synthetic 40× slide and embeds it with ResNet-18.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.embed import random_state, timed, warm_engine
from benchmarks.slides import real_texture, write_slide
from slidelake.encoders.catalogue import ENCODERS
from slidelake.encoders.inference.job import Job


def on_glass(path, data, side):
    texture = real_texture(data, tile=256)
    picture = np.full((512 * (side + 2), 512 * (side + 2), 3), 243, np.uint8)
    repeats = -(-512 * side // len(texture))
    picture[512:-512, 512:-512] = np.tile(texture, (repeats, repeats, 1))[: 512 * side, : 512 * side]
    return write_slide(path, picture)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds slides/CMU-1-Small-Region.svs")
    parser.add_argument("--lazyslide", help="the Python of an environment that has it")
    parser.add_argument("--slide2vec", help="likewise")
    parser.add_argument("--side", type=int, default=20, help="of the tissue, in patches")
    parser.add_argument("--workers", type=int, default=max(1, os.cpu_count() * 3 // 4), help="of the peers' loaders")
    given, encoder = parser.parse_args(), ENCODERS["resnet18"]
    print("| Tool | Patches | Patches/s |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        small, large = (on_glass(Path(folder, f"{side}.svs"), given.data, side) for side in (3, given.side))
        engine = warm_engine(encoder, random_state(encoder), small)
        (outcome,), seconds = timed(list, engine.embed([Job(str(large), 0.25, ("it",))]))
        print(f"| slidelake | {len(outcome.corners)} | {len(outcome.corners) / seconds:,.1f} |", flush=True)
        for name in ("lazyslide", "slide2vec"):
            if python := getattr(given, name):
                command = [
                    python,
                    Path(__file__).with_name("peer.py").absolute(),
                    name,
                    str(given.workers),
                    small,
                    large,
                ]
                offline = os.environ | {"WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1"}
                run = subprocess.run(command, cwd=folder, env=offline, capture_output=True, text=True, check=False)
                if run.returncode:
                    print(f"{name} did not run:\n{run.stderr[-1500:]}")
                else:
                    patches, seconds = map(float, run.stdout.split()[-2:])
                    print(f"| {name} | {patches:.0f} | {patches / seconds:,.1f} |", flush=True)


if __name__ == "__main__":
    main()
