import json

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from support.arrays import stored
from support.stats import assert_matches, build, climate

import shardwise as sw

VALUES = np.array([[1, 2, 3, 4, 5], [6, np.nan, 8, 9, 10], [2, 4, 6, np.nan, 1]])
WEIGHTS = {"y": [1, 0.5, 2]}
LISTING = {
    "y": {"x": {"_DATA_WEIGHTED": "d_yx", "_WEIGHTS": "w_yx"}},
    "x": {"_DATA_WEIGHTED": "d_x", "_WEIGHTS": "w_x"},
}
SUMS = {
    "d_x": ([0, 1], [[3, 10], [3, 11.5], [12, 24]]),
    "w_x": ([0, 1], [[2, 4], [0.5, 1.5], [4, 6]]),
    "d_yx": ([1, 1], [[3, 10], [6, 21.5], [18, 45.5]]),
    "w_yx": ([1, 1], [[2, 4], [2.5, 5.5], [6.5, 11.5]]),
}


@pytest.fixture
def example(path):
    """The worked example in Zarr v2, as zarr-python writes it, with some axes permuted."""
    root = zarr.open_group(path, zarr_format=2)
    names = {"_ARRAY_DIMENSIONS": ["y", "x"]}
    root.create_array("v", data=VALUES, chunks=(1, 2), attributes=names, fill_value=None)
    group = root.create_group("v_accumulation_group", attributes={"_ACCUMULATION_GROUP": LISTING})
    for name, (stride, sums) in SUMS.items():
        order = -1 if name.startswith("w") else 1
        attributes = {
            "_ARRAY_DIMENSIONS": ["y", "x"][::order],
            "_ACCUMULATION_STRIDE": stride[::order],
        }
        group.create_array(name, data=np.transpose(sums, [0, 1][::order]), attributes=attributes)
    return path / "v"


def test_the_worked_example_is_read(example):
    stats = sw.open_stats(example, weights=WEIGHTS)
    assert stats.explain(np.s_[1:3, 2:5], weighted=True).over == (("y", "x"),)
    assert stats.mean(np.s_[1:3, 2:5], weighted=True) == 5.0
    assert_array_equal(stats.sum(axis="x", weighted=True), [15, 16.5, 26])
    assert stats.explain().over == ()
    assert stats.mean() == np.nanmean(VALUES)


def test_the_worked_example_is_written(path):
    array = stored(path / "v", VALUES, chunks=(1, 2), shards=None, dimension_names=("y", "x"))
    build(array, over=[("y", "x"), "x"], weights=WEIGHTS, block=(1, 2), zep5=True)
    group = zarr.open_group(path / "v_accumulation_group", mode="r")
    listing = group.attrs["_ACCUMULATION_GROUP"]
    for ours, theirs in [(listing["x"], LISTING["x"]), (listing["y"]["x"], LISTING["y"]["x"])]:
        for key, name in theirs.items():
            written = group[ours[key]]
            assert written.attrs["_ARRAY_DIMENSIONS"] == ["y", "x"]
            assert (written.attrs["_ACCUMULATION_STRIDE"], written[...].tolist()) == SUMS[name]


def test_rims_need_the_weights(example):
    stats = sw.open_stats(example)
    assert stats.mean(np.s_[1:3, 2:4], weighted=True) == 20.5 / 3
    with pytest.raises(ValueError, match="Pass them to open_stats"):
        stats.mean(np.s_[1:3, 2:5], weighted=True)
    with pytest.raises(PermissionError, match="records nothing to update"):
        stats.update()


def test_the_generators_private_filter_is_undone(example):
    folder = example.parent / "v_accumulation_group/d_x"
    zarr.open_array(folder)[...] = np.diff(SUMS["d_x"][1], prepend=0)
    document = json.loads((folder / ".zarray").read_text())
    filters = [{"id": "accumulation_delta_filter"}]
    (folder / ".zarray").write_text(json.dumps(document | {"filters": filters}))
    assert_array_equal(sw.open_stats(example).sum(np.s_[:, 2:4], "x", weighted=True), [7, 8.5, 12])


def test_a_group_that_does_not_fit_is_refused(example):
    zarr.open_array(example).resize((3, 9))
    with pytest.raises(ValueError, match="does not fit the array's"):
        sw.open_stats(example)


@pytest.mark.parametrize("weights", [None, {"lat": np.linspace(1, 2, 8)}])
def test_what_we_write_answers_like_numpy_and_follows_updates(path, weights):
    array, values = climate(path / "sst", shards=(4, 2, 6))
    ours = build(array, over=["time", ("lat", "lon")], weights=weights, block=(6, 2, 3), zep5=True)
    array[7] = values[7] = 40
    ours.update()
    stats = sw.open_stats(array, location=path / "sst_accumulation_group", weights=weights)
    factors = weights and weights["lat"][1:, None]
    for axis in (0, (1, 2), None):
        query = {"sel": np.s_[5:66, 1:], "axis": axis, "weighted": bool(weights)}
        assert stats.explain(**query).over
        assert_matches(stats.mean(**query), "mean", values[5:66, 1:], axis, factors)
    by_year = stats.sum(bins={"time": np.arange(0, 61, 12)})
    assert_allclose(by_year, np.nansum(values[:60].reshape(5, -1), 1, float), rtol=1e-12)


def test_it_needs_dimension_names(path):
    with pytest.raises(ValueError, match="ZEP 5 needs a distinct name"):
        build(stored(path, VALUES), over=0, zep5=True)
