"""Every check and benchmark of a GPU, on the compute layer alone: `python -m benchmarks.gpu DATA`."""

import argparse
import subprocess
import sys
import time

from slidelake._util.devices import CPU, choose_device

PARTS = {
    "tests": "pytest -q --tb=short --numprocesses 6 tests/gpu",
    "embedding": "benchmarks.embed DATA resnet50 uni uni2 virchow2 --fp8 --slides jpeg-ycbcr:240",
    "codecs": "benchmarks.embed DATA resnet50 --side 60 --slides jpeg-rgb:240 jpeg2000-ycbcr:240",
    "training": "benchmarks.training --patients 64 --patches 4000 --dim 1536 --bags 1024 --fits 25",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder that holds slides/CMU-1-Small-Region.svs")
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; by default all")
    given = parser.parse_args()
    if choose_device() == CPU:
        sys.exit("This machine has no GPU.")
    failed = []
    for part in given.parts or PARTS:
        print(f"\n## {part}\n", flush=True)
        started = time.monotonic()
        command = [given.data if word == "DATA" else word for word in PARTS[part].split()]
        if subprocess.run([sys.executable, "-m", *command], check=False).returncode:
            failed.append(part)
        print(f"\n{part} took {time.monotonic() - started:.0f} s.", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
