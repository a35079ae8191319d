"""python -m bench [NAME ...] runs workloads and scaling rows, each in a process of its own."""

import argparse
import importlib
import multiprocessing
import os
import pkgutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from bench import scaling, slow_folder, workloads
from bench.harness import OURS, WORKLOADS, markdown_table, measure, milliseconds

HEADER = ["Workload", "shardwise, ms", "Best peer", "Peer, ms", "Ratio", "First", "Goal"]
HEADER += ["Limit, ms", "Peak MB (peer)"]
AREAS = ["reads", "writes", "file_server", "remote", "tiles", "conversion", "stats"]


def load_workloads():
    found = [module.name for module in pkgutil.iter_modules(workloads.__path__)]
    for name in sorted(found, key=lambda name: [*AREAS, name].index(name)):
        importlib.import_module(f"{workloads.__name__}.{name}")


def run_workload(name, folder, rounds, alone):
    load_workloads()
    with WORKLOADS[name].trial(folder) as trial:
        if alone:
            trial.contenders = {OURS: trial.contenders[OURS]}
        return measure(trial, rounds)


def run_scaling(name, folder):
    return importlib.import_module(f"{scaling.__name__}.{name}").run(folder)


def isolated(function, name, *arguments):
    with (
        tempfile.TemporaryDirectory(prefix="shardwise-bench-") as folder,
        mock.patch.dict(os.environ),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        if name in WORKLOADS and WORKLOADS[name].slow_folder:
            os.environ["LD_PRELOAD"] = slow_folder.build(folder)
        return process.submit(function, name, Path(folder), *arguments).result()


def row(workload, result):
    peer, megabytes = result.best_peer, {n: round(b / 1e6) for n, b in result.peak_bytes.items()}
    return [
        *(workload.name, milliseconds(result.seconds[OURS])),
        *(peer, milliseconds(result.seconds[peer])),
        *(f"**{result.ratio:.2f}**", workload.first, workload.goal),
        milliseconds(result.limit) if result.limit else "",
        f"{megabytes[OURS]} ({megabytes[peer]})",
    ]


def main():
    load_workloads()
    rows = [module.name for module in pkgutil.iter_modules(scaling.__path__)]
    known = [*WORKLOADS, *rows, "scaling"]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--alone", action="store_true", help="time only shardwise, for tuning")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(known)}")

    table = []
    for name in filter(WORKLOADS.get, options.names or WORKLOADS):
        result = isolated(run_workload, name, options.rounds, options.alone)
        times = sorted(result.seconds.items(), key=lambda item: item[1])
        times += [("limit", result.limit)] if result.limit else []
        print(f"{name}:", "; ".join(f"{n} {milliseconds(s)}" for n, s in times), file=sys.stderr)
        if not options.alone:
            table.append(row(WORKLOADS[name], result))
    if table:
        print(markdown_table(HEADER, table))
    for name in rows:
        if {name, "scaling"} & set(options.names):
            print(f"\n{isolated(run_scaling, name)}", flush=True)
