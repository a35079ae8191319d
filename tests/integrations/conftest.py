import numpy as np
import pytest
from support.arrays import counting

import shardwise as sw


def add_levels(group, values, names, scale=0.5, **ome):
    """Two levels, of which the second has every other row and column."""
    datasets = []
    for n, step in enumerate([1, 2]):
        level = values[..., ::step, ::step]
        group.create_array(f"s{n}", data=level, dimension_names=list(names), fsync=False)
        scales = [*[1] * (len(names) - 2), scale * step, scale * step]
        transforms = [{"type": "scale", "scale": scales}]
        datasets.append({"path": f"s{n}", "coordinateTransformations": transforms})
    axes = [{"name": name} for name in names]
    multiscales = [{"axes": axes, "datasets": datasets}]
    group.attrs["ome"] = {"version": "0.5", "multiscales": multiscales, **ome}


def add_image(group, values, cells=None):
    channels = [{"label": "DAPI", "color": "0000FF", "window": {"start": "1", "end": 90}}, {}]
    add_levels(group, values, "czyx", omero={"channels": channels})
    if cells is not None:
        labels = group.create_group("labels", attributes={"ome": {"labels": ["cells"]}})
        add_levels(labels.create_group("cells"), cells, "yx", scale=1, **{"image-label": {}})


@pytest.fixture
def image(path):
    """The pixels and labels of an image at `path`. The labels are flat, and half as fine."""
    values, cells = counting((2, 3, 8, 12), "u2"), counting((4, 6), "u1")
    add_image(sw.create_group(path, fsync=False), values, cells)
    return values, cells


@pytest.fixture
def plate(path):
    """The mosaics of pixels and labels of a plate at `path`, with uneven and missing wells."""
    wells = {"B/2": [(2, 1, 6, 8), (2, 1, 5, 8)], "C/3": [(2, 3, 7, 6)], "B/3": []}
    layout = {
        "rows": [{"name": name} for name in "ABC"],
        "columns": [{"name": name} for name in "123"],
        "wells": [{"path": name} for name in wells],
    }
    group = sw.create_group(path, attributes={"ome": {"plate": layout}}, fsync=False)
    values, cells = np.zeros((2, 3, 16, 24), "u2"), np.zeros((8, 12), "u1")
    for name, (y, x) in {"B/2": (0, 0), "C/3": (8, 16)}.items():
        images = [{"path": str(n)} for n in range(len(wells[name]))]
        well = group.create_group(name, attributes={"ome": {"well": {"images": images}}})
        for n, shape in enumerate(wells[name]):
            field = counting(shape, "u2") + 1000 * (n + y)
            values[:, : shape[1], y : y + shape[2], x + 8 * n : x + 8 * n + shape[3]] = field
            add_image(well.create_group(str(n)), field, counting((4, 3), "u1") if y else None)
    cells[4:, 8:11] = counting((4, 3))
    return values, cells
