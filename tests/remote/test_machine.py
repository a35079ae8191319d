"""Random sequences of operations on each kind of writable store, against NumPy."""

import itertools

import numpy as np
import pytest
import zarr
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from numpy.testing import assert_array_equal
from support.arrays import counting, layouts

import shardwise as sw


class ArrayMachine(RuleBasedStateMachine):
    """Two handles take turns, so each one's cached indexes go out of date."""

    def __init__(self, target, options, judge):
        super().__init__()
        self.target, self.options, self.judge, self.used = target, options, judge, 0

    @initialize(layout=layouts(1, 3, 1, 6), fill=st.sampled_from([0, -1]))
    def create(self, layout, fill):
        shape, chunks, shards = layout
        self.model, self.fill = np.full(shape, fill, "i4"), fill
        arguments = {"chunks": chunks, "shards": shards, "fill_value": fill, "fsync": False}
        self.array = sw.create_array(
            self.target, shape=shape, dtype="i4", storage_options=self.options, **arguments
        )
        self.reopen()

    def fresh(self, shape):
        """Values that no earlier write has used."""
        self.used += 1000
        return counting(shape) + np.int32(self.used)

    @rule()
    def reopen(self):
        self.other = sw.open(self.target, "r+", storage_options=self.options, fsync=False)

    @rule()
    def swap(self):
        self.array, self.other = self.other, self.array

    @rule(data=st.data(), erase=st.booleans())
    def write(self, data, erase):
        index = data.draw(basic_indices(self.model.shape))
        values = self.fill if erase else self.fresh(self.model[index].shape)
        self.array[index] = self.model[index] = values

    @rule()
    def write_everything(self):
        self.array[...] = self.model[...] = self.fresh(self.model.shape)

    @rule(data=st.data())
    def read(self, data):
        index = data.draw(basic_indices(self.model.shape))
        assert_array_equal(self.other[index], self.model[index], strict=True)

    @rule(data=st.data())
    def resize(self, data):
        shape = data.draw(st.tuples(*[st.integers(0, 6)] * self.model.ndim))
        kept = tuple(slice(min(pair)) for pair in zip(shape, self.model.shape, strict=True))
        old, self.model = self.model, np.full(shape, self.fill, "i4")
        self.model[kept] = old[kept]
        self.array.resize(shape)
        self.reopen()

    @rule(rows=st.integers(1, 2))
    def append_behind_a_stale_handle(self, rows):
        block, before = self.fresh((rows, *self.model.shape[1:])), self.fresh(self.model.shape)
        self.array.append(block)
        self.other[...] = before
        self.model = np.concatenate([before, block])
        self.reopen()

    @precondition(lambda self: self.model.size)
    @rule(data=st.data())
    def delete_chunks(self, data):
        sides = self.array.chunks
        axes = (st.integers(0, (n - 1) // c) for n, c in zip(self.model.shape, sides, strict=True))
        chunks = data.draw(st.lists(st.tuples(*axes), min_size=1, max_size=4))
        self.array.delete_chunks(chunks)
        for chunk in chunks:
            box = (slice(n * side, (n + 1) * side) for n, side in zip(chunk, sides, strict=True))
            self.model[tuple(box)] = self.fill

    @invariant()
    def holds_the_model(self):
        assert_array_equal(self.other[...], self.model, strict=True)

    def teardown(self):
        if hasattr(self, "other"):
            assert_array_equal(zarr.open_array(self.judge(), mode="r")[...], self.model)


def local(request, name):
    path = request.getfixturevalue("tmp_path") / name
    return path, None, lambda: path


def in_memory(request, name):
    store = zarr.storage.MemoryStore()
    return store, None, lambda: store


def on_s3(request, name):
    s3 = request.getfixturevalue("s3")
    root = zarr.storage.ObjectStore(s3.obstore(), read_only=True)
    return f"{s3.url}/{name}", s3.options, lambda: zarr.storage.StorePath(root, name)


@pytest.mark.parametrize(("place", "share"), [(local, 2), (in_memory, 3), (on_s3, 5)])
def test_any_sequence_of_operations_matches_numpy(request, place, share):
    names = map(str, itertools.count())
    run_state_machine_as_test(
        lambda: ArrayMachine(*place(request, next(names))),
        settings=settings(max_examples=settings().max_examples // share, stateful_step_count=12),
    )
