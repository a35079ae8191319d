"""batch-2d and read-all on a cold page cache, and on one thread against all."""

import os
from dataclasses import replace

from bench.data import IMAGES, volume
from bench.harness import OURS, Trial, fastest, markdown_table, measure, milliseconds
from bench.workloads.reads import CROP_2D, batch, crops
from shardwise.kernel import thread_count
from shardwise.kernel._chunks import set_threads

HEADER = ["ms", "Warm", "Warm, one thread", "Cold", "Cold, best peer", "Cold ratio"]


def run(folder):
    whole, rows = volume(64, "zstd"), []
    trials = {
        "batch-2d": lambda path: batch(path, IMAGES, CROP_2D),
        "read-all": lambda path: crops(path, whole, whole.shape, 1),
    }
    for name, make in trials.items():
        trial = make(folder / name)
        warm = fastest(trial.contenders[OURS], rounds=5)
        set_threads(1)
        single = fastest(trial.contenders[OURS], rounds=5)
        set_threads(thread_count())
        contenders = {n: evicting(c, folder / name) for n, c in trial.contenders.items()}
        cold = measure(Trial(contenders, trial.check), rounds=5)
        times = map(milliseconds, [warm, single, cold.seconds[OURS], cold.seconds[cold.best_peer]])
        rows.append([name, *times, f"{cold.ratio:.2f}"])
    return markdown_table(HEADER, rows)


def evicting(contender, folder):
    def prepare():
        contender.prepare()
        for path in folder.rglob("*"):
            if path.is_file():
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    return replace(contender, prepare=prepare)
