import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.arrays import counting, layouts, scratch, stored


@given(layouts(1, 3, min_side=1), st.sampled_from(["constant", "edge", "reflect"]), st.data())
def test_crops_equal_slices_of_the_padded_array(layout, pad, data):
    shape, chunks, shards = layout
    crop = data.draw(st.tuples(*[st.integers(0, 8)] * len(shape)))
    origins = data.draw(st.lists(st.tuples(*[st.integers(-12, 12)] * len(shape)), max_size=6))
    padded = np.pad(
        counting(shape), 20, pad, **({"constant_values": 7} if pad == "constant" else {})
    )
    with scratch() as path:
        array = stored(path, counting(shape), chunks=chunks, shards=shards, fill_value=7)
        crops = array.read_crops(origins, crop, pad=pad)
    assert crops.shape == (len(origins), *crop)
    for got, origin in zip(crops, origins, strict=True):
        box = tuple(slice(at + 20, at + 20 + n) for at, n in zip(origin, crop, strict=True))
        assert_array_equal(got, padded[box], strict=True)


def test_a_shape_by_name_leaves_other_axes_whole(path):
    expected = counting((3, 20, 30))
    array = stored(path, expected, chunks=(1, 4, 4), dimension_names=("c", "y", "x"))
    out = np.empty((2, 3, 5, 6), "i4")
    assert array.read_crops([(0, 1, 2), (0, 15, 24)], {"y": 5, "x": 6}, out=out) is out
    assert_array_equal(out, [expected[:, 1:6, 2:8], expected[:, 15:, 24:]])


@pytest.mark.parametrize(
    ("origins", "settings", "message"),
    [
        ([(0, 0), (7, 0)], {}, r"Crop 1.*\(7, 0\).*pad="),
        ([(-1, 0)], {}, "reaches outside"),
        ([(0, 0, 0)], {}, "rows of 2"),
        ([(0.5, 0)], {}, "whole numbers"),
        ([(0, 0)], {"pad": "wrap"}, "pad is 'wrap'"),
        ([(0, 0)], {"out": np.zeros((2, 2), "i4")}, "out has shape"),
    ],
)
def test_bad_crops(path, origins, settings, message):
    with pytest.raises((IndexError, ValueError), match=message):
        stored(path, counting((8, 8))).read_crops(origins, (2, 2), **settings)
