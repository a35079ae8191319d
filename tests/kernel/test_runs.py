"""The kernel's runs of labels, against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from shardwise.kernel._runs import matches, paint, runs_of


def labels(shape, seed, dtype="u4"):
    rng = np.random.default_rng(seed)
    changes = rng.random(np.prod(shape)) < rng.choice([0.02, 0.5])
    return rng.integers(0, 6, len(changes) + 1)[changes.cumsum()].reshape(shape).astype(dtype)


@given(
    st.sampled_from([(1,), (64,), (65,), (3, 128), (2, 3, 200), (70, 2)]),
    st.sampled_from(["i1", "u2", ">i2", "i4", "u8"]),
    st.sampled_from([np.asarray, np.flip, np.flipud, np.transpose, lambda x: x[..., 1:]]),
    st.integers(0, 99),
)
def test_runs_hold_the_cells_and_end_with_each_row(shape, dtype, view, seed):
    cells = view(labels(shape, seed, dtype))
    stops, objects = runs_of(cells)
    assert_array_equal(stops, np.flatnonzero(np.diff(cells.astype(int), append=-1)) + 1)
    assert_array_equal(objects, cells.ravel()[stops - 1], strict=True)
    if cells.size:
        ids = np.arange(10, 16, dtype=f"u{cells.itemsize}")
        paint(stops, objects.astype("u4"), ids, painted := np.empty(cells.size, ids.dtype))
        assert_array_equal(painted, cells.ravel() + 10)


@given(st.integers(0, 99), st.integers(0, 99), st.sampled_from([0, 0.1, 0.3, 1]))
def test_matches_are_the_pairs_that_share_enough(seed, other_seed, match):
    one, other = labels((5, 40), seed), labels((5, 40), other_seed)
    expected = [
        (a, b)
        for a in range(1, 6)
        for b in range(1, 6)
        if ((one == a) & (other == b)).sum() / max(1, ((one == a) | (other == b)).sum()) > match
    ]
    assert sorted(zip(*matches(runs_of(one), runs_of(other), match), strict=True)) == expected


@pytest.mark.parametrize(
    ("stops", "objects"),
    [([], []), ([3], [1]), ([5], [1]), ([9, 4], [1, 1]), ([2, 4], [1]), ([0, 4], [1, 1])],
)
def test_runs_that_leave_their_box_are_refused(stops, objects):
    runs, cells = (np.array(stops, "u4"), np.array(objects, "u4")), np.ones(4, "u4")
    with pytest.raises(ValueError, match="do not fit"):
        paint(*runs, np.arange(2, dtype="u4"), cells)
    with pytest.raises(ValueError, match="do not fit"):
        matches(runs_of(cells), runs, 0)


def test_an_object_without_an_id_is_refused():
    with pytest.raises(ValueError, match="do not fit"):
        paint(*runs_of(np.full(4, 2, "u4")), np.arange(2, dtype="u4"), np.empty(4, "u4"))
