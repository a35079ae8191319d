"""xarray decides what CF attributes mean."""

import numpy as np
import pytest
import xarray as xr
from support.arrays import stored
from support.stats import EVERYTHING, STATISTICS, assert_matches, build

pytestmark = pytest.mark.filterwarnings("ignore:.*onsolidated", "ignore:.*multiple fill values")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("int16", {"_FillValue": -7, "scale_factor": -0.01, "add_offset": 273.15}),
        ("int16", {"missing_value": [-7, 3]}),
        ("int8", {"_FillValue": -7, "_Unsigned": "true"}),
        ("uint8", {"add_offset": 0.5}),
        ("float32", {"_FillValue": float(np.float32(1e20))}),
        ("float32", {"missing_value": -9.5, "scale_factor": 0.1}),
        ("float16", {"_FillValue": -7.0}),
    ],
)
def test_as_xarray_decodes(path, zarr_format, dtype, attributes):
    cells = np.random.default_rng(0).integers(-9, 9, (40, 3)).astype(dtype)
    cells[::3, 0] = cells[:, 2] = np.ravel(
        attributes.get("_FillValue", attributes.get("missing_value", 0))
    )[0]
    dataset = xr.Dataset({"v": (("t", "x"), cells, attributes)})
    dataset.to_zarr(path, zarr_format=zarr_format, encoding={"v": {"chunks": (4, 3)}})
    decoded = xr.open_zarr(path).v
    stats = build(path / "v", over="t", block=8, keep=EVERYTHING)
    for statistic in STATISTICS:
        assert_matches(getattr(stats, statistic)(np.s_[3:], "t"), statistic, decoded.values[3:], 0)
    np.testing.assert_array_equal(stats.nonzero(lt=0.55), np.nonzero(decoded.values < 0.55))
    assert decoded.shardwise.explain("t").over == (("t",),)


def test_zarrs_fill_value_is_a_value(path):
    array = stored(path, np.array([5, 5, 5, 5, 1, 3]), chunks=(2,), fill_value=5)
    assert build(array, over=0, block=2).mean() == 4


def test_a_marker_that_no_cell_can_hold_masks_nothing(path):
    attributes = {"_FillValue": 1e20, "missing_value": [256, 0.5, "NaN"]}
    assert build(stored(path, np.zeros(4, "uint8"), attributes=attributes), over=0).count() == 4


def test_a_malformed_attribute_is_named(path):
    with pytest.raises(ValueError, match="scale_factor 'a tenth' is not a number"):
        build(stored(path, np.zeros(4), attributes={"scale_factor": "a tenth"}), over=0)


def test_a_marker_is_rounded_to_the_type_of_the_cells(path):
    """Versions of xarray differ on this, so it is no oracle here."""
    array = stored(path, np.array([1, -9.9, 3], "float32"), attributes={"missing_value": -9.9})
    assert build(array, over=0).mean() == 2
