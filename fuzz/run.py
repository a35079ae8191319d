"""Fuzz the parsers and the kernel under AddressSanitizer: python fuzz/run.py --seconds 60 --seed 0

This builds its own copy of shardwise outside the source tree. It needs Linux and GCC.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parent


def build(folder):
    # Optimising would take longer than it saves, and a report needs only line numbers.
    settings = ["-Db_sanitize=address", "-Db_lundef=false", "-Doptimization=0", "-Dc_args=-g1"]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    install += ["--no-deps", "--target", folder / "packages", f"-Cbuild-dir={folder / 'build'}"]
    install += [f"-Csetup-args={setting}" for setting in settings]
    subprocess.run([*install, FOLDER.parent], check=True, env=os.environ | {"CC": "gcc"})


def sanitized_environment(folder):
    def library(name):
        return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()

    return os.environ | {
        "PYTHONPATH": str(folder / "packages"),
        "PYTHONMALLOC": "malloc",  # Python's own pools would hide the end of a small buffer.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=3",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="not counting the build")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--first", type=int, default=0, help="the case to start from")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        build(folder)
        arguments = map(str, [FOLDER / "cases.py", folder, given.seconds, given.seed, given.first])
        done = subprocess.run([sys.executable, *arguments], env=sanitized_environment(folder))
        if done.returncode:
            case = (folder / "case").read_text() if (folder / "case").exists() else given.first
            sys.exit(f"Failed. To repeat: python fuzz/run.py --seed {given.seed} --first {case}")


if __name__ == "__main__":
    main()
