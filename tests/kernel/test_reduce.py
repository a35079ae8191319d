import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardwise.kernel import _reduce

VALUES, EDGES = np.arange(24.0).reshape(2, 4, 3), np.array([0, 4])


@pytest.mark.parametrize("edges", [[], [5], [-1, 2], [0, 5], [0, 3, 2], [0, 9, 4]])
def test_edges_must_rise_within_the_values(edges):
    with pytest.raises(ValueError, match="edges"):
        _reduce.extremes(VALUES, np.array(edges, np.int64))


def test_weights_and_means_must_fit():
    with pytest.raises(ValueError, match="weights"):
        _reduce.sums(VALUES, EDGES, np.ones((2, 3, 3)))
    with pytest.raises(ValueError, match="means"):
        _reduce.spread(VALUES, EDGES, None, np.zeros((1, 1, 3)))


def test_weights_may_lie_at_any_byte():
    weights = np.zeros((2, 4), [("flag", "u1"), ("weights", "f8", 3)])["weights"]
    weights[...] = VALUES
    assert_array_equal(_reduce.sums(VALUES, EDGES, weights)[1][:, 0], (VALUES**2).sum(axis=1))


@pytest.mark.parametrize("inner", [1, 37, 600])
def test_floats_without_weights_give_the_sums_of_doubles(inner):
    rng, edges = np.random.default_rng(0), np.array([0, 0, 3, 10, 110])
    values = rng.integers(-99, 99, (2, 110, inner)).astype("f4")
    values[values < -50], values[0, 1, 0] = np.nan, np.inf
    counts, sums = _reduce.sums(values, edges, None)
    for group, some in enumerate(np.split(values.astype("f8"), edges[1:-1], axis=1)):
        assert_array_equal(counts[:, group], (~np.isnan(some)).sum(axis=1))
        assert_array_equal(sums[:, group], np.nansum(some, axis=1))
