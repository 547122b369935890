"""What a wide label table costs, in CPU time.

python -m benchmarks.labels --patients 1000 --columns 20000
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

import slidelake


def write_table(path, patients, columns):
    """Synthetic expression values, with four decimals."""
    random = np.random.default_rng(0)
    with path.open("w") as file:
        print("patient", *(f"g{number}" for number in range(columns)), sep=",", file=file)
        for number in range(patients):
            print(f"p{number}", *random.uniform(0, 15, columns).round(4).tolist(), sep=",", file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patients", type=int, default=1000)
    parser.add_argument("--columns", type=int, default=20_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_table(path := Path(folder, "genes.csv"), arguments.patients, arguments.columns)
        lake = slidelake.open(Path(folder, "lake"))
        steps = {
            f"add-labels, {path.stat().st_size / 1e6:.0f} MB": lambda: lake.add_labels("c", path),
            "one column": lambda: lake.sql(f"SELECT avg(g{arguments.columns - 1}) FROM labels").fetchall(),
            "disputes": lambda: lake.sql("FROM disputes").fetchall(),
            "every column": lambda: lake.sql("FROM labels").to_arrow_table(),
        }
        for name, step in steps.items():
            started = time.process_time()
            step()
            print(f"  {name:24} {time.process_time() - started:.2f} s", flush=True)
    print(f"  peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")


if __name__ == "__main__":
    main()
