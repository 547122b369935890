"""kill -9 of a driver that embeds and compacts, at seeded moments. The long suite: python -m tests.runtime.kills 100"""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
from pathlib import Path

import slidelake
from tests.runtime.cohort import Cohort, assert_complete, assert_whole, vectors

_SHARDS = 3
_COMMITS = 1 + _SHARDS  # at least: the extractor's record, and each shard's vectors


def _victim(uri, encoder, seed):
    """Dies during one of its commits or, for odd seeds, some time after it began."""
    import lance

    chance, commit, count = random.Random(seed), lance.LanceDataset.commit, itertools.count()
    fatal, delay = chance.randrange(_COMMITS), chance.uniform(0, 0.3 if seed % 2 else 0.003)
    killer = threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL])

    def watched(*arguments, **options):
        if next(count) == fatal:
            killer.start()
        return commit(*arguments, **options)

    lance.LanceDataset.commit = watched
    lake = slidelake.open(uri, ray=False, cpus=1)
    for shard in range(_SHARDS):
        lake.embed("c", encoder, shard=(shard, _SHARDS))
    lake.compact(now=True)
    killer.join()


def kill_and_resume(cohort, place, expected, seed):
    """Returns how many slides the kill left."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "timm"])  # not Lance, which hangs after a fork
    lake = cohort.lake(place, ray=False)
    victim = context.Process(target=_victim, args=(lake.uri, cohort.encoder, seed))
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    assert_whole(left := vectors(lake), expected)
    assert lake.check() == []
    assert lake.embed("c", cohort.encoder).slides == len(expected) - len(left)
    lake.compact(now=True)
    assert_complete(lake, expected)
    return len(left)


def main(kills):
    with tempfile.TemporaryDirectory() as name:
        cohort = Cohort.generate(folder := Path(name))
        (lake := cohort.lake(folder / "undisturbed", ray=False)).embed("c", cohort.encoder)
        for seed in range(kills):
            left = kill_and_resume(cohort, folder / str(seed), vectors(lake), seed)
            print(f"Kill {seed + 1} left {left} whole slides, and a rerun completed them.", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
