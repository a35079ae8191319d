"""Small arrays with distinct values, and other libraries' view of what we store."""

import math
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tensorstore
import zarr
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import shardwise as sw


def counting(shape, dtype="int32"):
    """Values that count up from 1, and wrap around before they would be 0."""
    values = np.arange(math.prod(shape)).reshape(shape)
    if np.dtype(dtype).kind in "iu":
        values = values % min(np.iinfo(dtype).max, 1 << 62)
    return np.asarray(values + 1).astype(dtype)


def stored(path, values, **settings):
    return sw.create_array(path, data=values, fsync=False, **settings)


@contextmanager
def scratch():
    """A fresh path for each Hypothesis example."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "data.zarr"


@st.composite
def layouts(draw, min_rank=0, max_rank=4, min_side=0, max_side=9):
    """A shape, chunks and shards, with unequal axes and ragged edges."""
    rank = draw(st.integers(min_rank, max_rank))
    shape = draw(st.tuples(*[st.integers(min_side, max_side)] * rank))
    chunks = draw(st.tuples(*[st.integers(1, 4)] * rank))
    if not draw(st.integers(0, 4)):
        return shape, chunks, None
    return shape, chunks, tuple(n * draw(st.integers(1, 3)) for n in chunks)


def open_tensorstore(path, **spec):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}} | spec
    return tensorstore.open(spec).result()


def assert_everyone_reads(path, expected):
    assert_array_equal(sw.open(path)[...], expected, strict=True)
    assert_array_equal(zarr.open_array(path, mode="r")[...], expected)
    assert_array_equal(open_tensorstore(path).read().result(), expected)


def files_in(folder):
    """Each file's bytes, by its path within the folder."""
    paths = sorted(p for p in Path(folder).rglob("*") if p.is_file())
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths}
