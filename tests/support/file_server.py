"""Run a test in a process where its folder stands in for a file server, and calls are counted."""

import functools
import os
import runpy
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.processes import run_python

_TESTS = Path(__file__).parents[1]
_STAND_IN = runpy.run_path(str(_TESTS.parent / "bench/slow_folder.py"))
serve = _STAND_IN["serve"]


@functools.cache
def _library():
    folder = tempfile.TemporaryDirectory()
    return folder, _STAND_IN["build"](folder.name)


def on_file_server(test):
    """The test takes a path, and calls `serve(path)` once its data is there."""

    def in_a_process(tmp_path):
        if sys.platform != "linux":
            pytest.skip("the stand-in for a file server needs Linux")
        code = """
            import pathlib, runpy, sys
            sys.path.append(sys.argv[1])
            runpy.run_path(sys.argv[2])[sys.argv[3]].inside(pathlib.Path(sys.argv[4]))
        """
        place = test.__code__.co_filename, test.__name__
        path = tmp_path.resolve() / "data.zarr"
        run_python(code, _TESTS, *place, path, LD_PRELOAD=_library()[1], SHARDWISE_THREADS="1")

    in_a_process.inside = test
    return in_a_process


@contextmanager
def before_each_read(server, act):
    """`act` is given the file's path, and may return an errno for the read to fail with."""
    kind = _STAND_IN["BeforeRead"]
    server.before_read = hook = kind(lambda fd: act(os.readlink(f"/proc/self/fd/{fd}")) or 0)
    try:
        yield hook
    finally:
        server.before_read = kind()
