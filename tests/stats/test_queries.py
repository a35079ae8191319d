import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.arrays import scratch, stored
from support.stats import EVERYTHING, STATISTICS, assert_matches, build, climate, examples

import shardwise as sw


@st.composite
def built_arrays(draw):
    rank = draw(st.integers(1, 3))
    shape = draw(st.tuples(*[st.integers(1, [90, 30, 12][rank - 1])] * rank))
    chunks = draw(st.tuples(*[st.integers(1, 3)] * rank))
    shards = tuple(n * draw(st.integers(3, 9)) for n in chunks)
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    values = rng.normal(draw(st.sampled_from([0, 1e6])), 1, shape)
    values[rng.random(shape) < draw(st.sampled_from([0, 0.3, 0.95]))] = np.nan
    for outlier in draw(st.lists(st.sampled_from([np.inf, -np.inf, 1e30, -1e30]), max_size=2)):
        values.flat[rng.integers(values.size)] = outlier
    axis_sets = st.sets(st.integers(0, rank - 1), min_size=1).map(sorted).map(tuple)
    weighted = draw(axis_sets)
    weights = rng.uniform(0.1, 2, [n if a in weighted else 1 for a, n in enumerate(shape)])
    arguments = {
        "over": draw(st.lists(axis_sets, min_size=1, max_size=2)),
        "block": tuple(draw(st.sampled_from([n, 2 * n, 3])) for n in chunks),
        "weights": {weighted: weights.reshape([shape[axis] for axis in weighted])},
    }
    values = values.astype(draw(st.sampled_from(["float32", "float64"])))
    return values, {"chunks": chunks, "shards": shards}, arguments, np.broadcast_to(weights, shape)


def random_index(rng, length):
    """An index for one axis, and the cells that it selects."""
    low, a, b, high = sorted(rng.integers(0, length + 1, 4).tolist())
    cells = np.arange(length)
    if (kind := rng.integers(8)) == 0:
        return [slice(b, None), slice(low, a)], np.union1d(cells[b:], cells[low:a])
    others = [slice(None), slice(high, None, -2), rng.permutation(length)[: high + 1]]
    index = others[kind - 1] if kind <= 3 else slice(low, high)
    return index, cells[index]


@examples(24)
@given(built_arrays(), st.integers(0, 1000))
def test_every_statistic_matches_numpy(built, seed):
    values, layout, arguments, weights = built
    rng = np.random.default_rng(seed)
    with scratch() as path:
        stats = build(stored(path, values, **layout), keep=EVERYTHING, **arguments)
        for statistic, weighted in itertools.product(STATISTICS, [False, True]):
            indexes, cells = zip(*(random_index(rng, n) for n in values.shape), strict=True)
            some = tuple(np.flatnonzero(rng.random(values.ndim) < 0.5).tolist())
            axis = [None, some, *arguments["over"]][rng.integers(2 + len(arguments["over"]))]
            found = getattr(stats, statistic)(dict(enumerate(indexes)), axis, weighted=weighted)
            box = np.ix_(*cells)
            assert_matches(found, statistic, values[box], axis, weights[box] if weighted else None)


@examples(12)
@given(built_arrays(), st.integers(0, 1000))
def test_bins_match_one_query_for_each(built, seed):
    values, layout, arguments, weights = built
    rng, over = np.random.default_rng(seed), arguments["over"][0]
    along = over[0]
    edges = np.sort(rng.integers(0, values.shape[along] + 3, 5))
    index, cells = random_index(rng, values.shape[along])
    with scratch() as path:
        stats = build(stored(path, values, **layout), keep=EVERYTHING, **arguments)
        for statistic in STATISTICS:
            found = getattr(stats, statistic)(
                {along: index}, over, weighted=True, bins={along: edges}
            )
            for n, (start, stop) in enumerate(itertools.pairwise(edges)):
                inside = cells[(start <= cells) & (cells < stop)]
                chosen, factors = values.take(inside, along), weights.take(inside, along)
                assert_matches(found.take(n, along), statistic, chosen, over, factors)


@examples(12)
@given(built_arrays(), st.integers(0, 1000))
def test_nonzero_matches_numpy(built, seed):
    values, layout, arguments, _ = built
    rng = np.random.default_rng(seed)
    low, high = np.sort(np.nan_to_num(rng.choice(values.ravel(), 2))).tolist()
    indexes, cells = zip(*(random_index(rng, n) for n in values.shape), strict=True)
    selected = np.zeros(values.shape, bool)
    selected[np.ix_(*cells)] = True
    with scratch() as path:
        stats = build(stored(path, values, **layout), keep=EVERYTHING, **arguments)
        assert_array_equal(stats.nonzero(gt=high), np.nonzero(values > high))
        assert_array_equal(stats.nonzero(lt=low), np.nonzero(values < low))
        between = selected & (values > low) & (values < high)
        assert_array_equal(
            stats.nonzero(dict(enumerate(indexes)), gt=low, lt=high), between.nonzero()
        )


def test_axis_counts_the_arrays_own_axes_after_an_integer_index(path):
    array, values = climate(path)
    stats = build(array, over=["time", ("lat", "lon")], block=(4, 2, 3))
    assert_matches(stats.mean(np.s_[5, :, 1:], 2), "mean", values[5, :, 1:], 1)
    assert_matches(stats.mean(np.s_[..., -1], "time"), "mean", values[..., -1], 0)
    assert_matches(stats.mean({"lat": [4, 4, 0]}, "time"), "mean", values[:, [4, 4, 0]], 0)
    assert isinstance(stats.mean(), np.float64)


def test_an_empty_selection_has_no_mean(path):
    stats = build(climate(path)[0], over="time", keep=EVERYTHING)
    found = [getattr(stats, statistic)(np.s_[9:9]) for statistic in STATISTICS]
    assert_array_equal(found, [0, np.nan, 0, np.nan, np.nan, np.nan])


def test_float32_sums_do_not_drift(path):
    ones = np.broadcast_to(np.float32(1), 2**25)
    stats = build(stored(path, ones, chunks=(2**16,)), over=0)
    tail = np.s_[-(2**17 + 3) :]
    assert stats.explain(tail).over == ((0,),)
    assert (stats.mean(), stats.mean(tail)) == (1.0, 1.0)


@pytest.mark.parametrize("shape", [(2**21,), (2**20, 2), (2, 2**20)])
def test_long_sums_of_one_inexact_value_stay_accurate(path, shape):
    stats = build(stored(path, np.broadcast_to(0.1, shape)), over=0, keep="mean")
    along = int(np.argmax(shape))
    assert np.abs(stats.mean(axis=along) - 0.1).max() < 1e-14


@pytest.mark.parametrize("outlier", [np.inf, 1e30])
def test_an_outlier_does_not_reach_later_ranges(path, outlier):
    values = np.array([1, outlier, 1, 1, 3, 3, 3, 3, 0, 0, 0, 0])
    stats = build(stored(path, values, chunks=(2,)), over=0, block=2)
    assert stats.explain(np.s_[4:8]).data_bytes == 0
    assert (stats.mean(np.s_[4:8]), stats.mean(np.s_[8:12])) == (3, 0)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "uint32", "int64", "uint64"])
def test_integer_sums_are_exact(path, dtype):
    info = np.iinfo("uint8" if dtype == "bool" else dtype)
    low, high = (n // (1 if info.bits < 64 else 100) for n in (info.min, info.max))
    values = np.random.default_rng(0).integers(low, high, (90, 3), info.dtype).astype(dtype)
    stats = build(stored(path, values, chunks=(2, 3)), over=0, block=4)
    assert stats.explain(np.s_[1:87], 0, statistic="sum").over
    assert stats.sum(np.s_[1:87], 0).tolist() == values[1:87].astype(object).sum(0).tolist()
    assert_matches(stats.mean(axis=0), "mean", values.astype(float), 0)


def test_an_integer_sum_raises_only_if_it_does_not_fit_itself(path):
    values = np.array([2**62 + 1] * 8 + [-(2**62)] * 8)
    stats = build(stored(path, values, chunks=(2,)), over=0, block=2)
    assert stats.sum() == 8
    assert stats.sum(np.s_[8:10]) == -(2**63)
    with pytest.raises(sw.ShardwiseError, match="does not fit in int64"):
        stats.sum(np.s_[:2])


def test_nonzero_compares_as_numpy_does(path, tmp_path):
    tenths = np.full(8, 0.1, "float32")
    stats = build(stored(path, tenths, chunks=(2,)), over=0, block=2, keep=EVERYTHING)
    for bound in (0.1, np.float64(0.1)):
        assert_array_equal(stats.nonzero(gt=bound), np.nonzero(tenths > bound))
    large = stored(tmp_path / "large", np.array([2**60, 2**60 + 1, 0, 0]), chunks=(2,))
    assert_array_equal(build(large, over=0, block=2, keep="max").nonzero(gt=2**60), [[1]])
