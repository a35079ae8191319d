"""Automatic shards stay within one field of view."""

import numpy as np
import pytest
import zarr
from support.commands import shardwise

import shardwise as sw

pytestmark = pytest.mark.filterwarnings("error:.*fields of view")

PIXEL = 0.1625
GRID = [(y, x, 54, 64) for y in (0, 54) for x in (0, 64)]
NAMES = ["y_micrometer", "x_micrometer", "len_y_micrometer", "len_x_micrometer"]


def add_image(group, shape, pixel, dtype):
    group.create_array("0", data=np.ones(shape, dtype), chunks=(1, 36, 32))
    scale = [{"type": "scale", "scale": [1, pixel, pixel]}]
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    levels = [{"path": "0", "coordinateTransformations": scale}]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": levels}]


def write_well(path, fields=GRID, backend="json"):
    """An image with a label of half its resolution."""
    image = zarr.create_group(path, zarr_format=2)
    add_image(image, (2, 108, 128), PIXEL, "u2")
    labels = image.create_group("labels", attributes={"labels": ["nuclei"]})
    add_image(labels.create_group("nuclei"), (2, 54, 64), 2 * PIXEL, "u4")
    table = image.create_group("tables").create_group("FOV_ROI_table")
    rows = (np.array(fields) * PIXEL).astype("f4")
    if backend == "json":
        table.create_group("table", attributes=dict(zip(NAMES, rows.T.tolist(), strict=True)))
    elif backend == "anndata":
        table.create_array("X", data=rows)
        names = table.create_group("var", attributes={"_index": "_index"})
        names.create_array("_index", shape=(4,), dtype=str)[:] = NAMES
    else:
        text = "\r\n".join(",".join(map(str, row)) for row in [NAMES, *rows, []])
        (path / f"tables/FOV_ROI_table/table.{backend}").write_text(text, "utf-8-sig")
    return path


@pytest.mark.parametrize("backend", ["json", "anndata", "csv"])
def test_an_image_and_its_labels_get_shards_within_a_field(backend, path, tmp_path):
    new = sw.convert(write_well(path, backend=backend), tmp_path / "new", levels=2, fsync=False)
    assert new["0"].shards == (2, 54, 64)
    assert new["labels/nuclei/0"].shards == (2, 27, 32)
    assert new["1"].shards == (2, 54, 64)  # All of it.


def test_the_plan_says_why(path):
    reason = "0 and 1 more stay within one field of view (54 × 64 pixels)"
    assert reason in shardwise("convert", write_well(path), path.parent / "new", "--dry-run").out
    assert reason in shardwise("plan", path).out


def test_a_table_of_fractal(test_data):
    plan = shardwise("plan", test_data / "data/microscopy/plate_ones.zarr").out
    assert "one field of view (2160 × 2560 pixels)" in plan


@pytest.mark.parametrize(
    "settings",
    [{"shards": (1, 108, 128)}, {"writes": {"z": 1}}, {"max_files": 10}, {"chunks": "keep"}],
    ids=str,
)
def test_explicit_settings_win_with_a_warning(settings, path, tmp_path):
    with pytest.warns(UserWarning, match="span fields of view"):
        new = sw.convert(write_well(path), tmp_path / "new", fsync=False, **settings)
    assert new["0"].shards[1] == 108


@pytest.mark.parametrize("settings", [{"shards": {"z": 1}}, {"max_files": 16}], ids=str)
def test_settings_that_leave_room_keep_fields_apart(settings, path, tmp_path):
    new = sw.convert(write_well(path), tmp_path / "new", fsync=False, **settings)
    assert new["0"].shards[1:] == (54, 64)


@pytest.mark.parametrize("last", [(50, 64, 54, 64), (54, 64, 54, 60), (54, np.nan, 54, 64)])
def test_fields_that_form_no_grid_change_nothing(last, path, tmp_path):
    new = sw.convert(write_well(path, [*GRID[:3], last], "csv"), tmp_path / "new", fsync=False)
    assert new["0"].shards == (2, 108, 128)


def test_a_table_that_cannot_be_read_gets_a_warning(path, tmp_path):
    with pytest.warns(UserWarning, match="tables/FOV_ROI_table cannot be read"):
        sw.convert(write_well(path, backend="parquet"), tmp_path / "new", fsync=False)
