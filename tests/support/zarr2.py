"""zarr-python 2, which lives in an environment of its own."""

import os
import pickle
import subprocess

import pytest

_READ = """
import pickle, sys, zarr
assert zarr.__version__.startswith("2.")
found = {}
for place in sys.argv[1:]:
    root = zarr.open_consolidated(place, mode="r") if "://" in place else zarr.open(place, mode="r")
    nodes = {"": root}
    root.visititems(nodes.__setitem__)
    found[place] = {
        path: (node.attrs.asdict(), node[...] if isinstance(node, zarr.Array) else None)
        for path, node in nodes.items()
    }
pickle.dump(found, sys.stdout.buffer)
"""


def read_with_zarr2(*groups):
    """For each folder or URL, the attributes and the values of its nodes by path."""
    if not (python := os.environ.get("SHARDWISE_ZARR2_PYTHON")):
        pytest.skip("SHARDWISE_ZARR2_PYTHON does not name a Python with zarr-python 2")
    done = subprocess.run([python, "-I", "-c", _READ, *map(str, groups)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return list(pickle.loads(done.stdout).values())
