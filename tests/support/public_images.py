"""Public files of microscopes, against what their makers' reference readers give."""

import hashlib
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import shardwise as sw
from shardwise.format.geometry import whole_box
from shardwise.sources import open_dataset
from support.ome import valid

_MICROMETERS = {"angstrom": 1e-4, "nanometer": 1e-3, "micrometer": 1, "millimeter": 1e3}


def images_of(path):
    root = zarr.open_group(path, mode="r")
    if "multiscales" in root.attrs["ome"]:
        return [root]
    return [root[name] for name in root["OME"].attrs["ome"]["series"]]


def converted(source, out, **arguments):
    """The images that a source becomes, once ome-zarr-models has accepted them."""
    sw.convert(source, out, fsync=False, **arguments)
    valid(out)
    return images_of(out)


def _by_axis(image, kind):
    (multiscale,) = image.attrs["ome"]["multiscales"]
    steps = {step["type"]: step for step in multiscale["datasets"][0]["coordinateTransformations"]}
    numbers = steps[kind][kind] if kind in steps else [0] * len(multiscale["axes"])
    return {
        axis["name"]: number * _MICROMETERS.get(axis["unit"], 1)
        for axis, number in zip(multiscale["axes"], numbers, strict=True)
        if "unit" in axis
    }


def steps_of(image):
    """In micrometres or seconds, along the axes that have a unit."""
    return _by_axis(image, "scale")


def position_of(image):
    return {axis: at for axis, at in _by_axis(image, "translation").items() if at}


def channels_of(image, key="label"):
    return [channel[key] for channel in image.attrs["ome"]["omero"]["channels"]]


def check_public_files(test_data, folder, out):
    """Convert each file of a format, and return the images by its name."""
    root, found = test_data / "data/sources", {}
    for entry in json.loads((root / "expected.json").read_text()):
        if entry["path"].startswith(f"{folder}/"):
            source = root / entry["path"]
            target = out / f"{source.name}.zarr"
            found[source.name] = images = converted(source, target)
            assert sw.verify(target, against=source).ok
            compared = images[:1] if entry.get("first_only") else images
            for image, expected in zip(compared, entry["images"], strict=True):
                _check_image(image, expected)
            _check_boxes(source)
    assert found
    return found


def _check_image(image, expected):
    values = image["0"][...]
    assert "".join(image["0"].metadata.dimension_names) == expected["axes"]
    assert (list(values.shape), values.dtype.name) == (expected["shape"], expected["dtype"])
    assert hashlib.sha256(values.tobytes()).hexdigest() == expected["sha256"]
    sizes = {axis: step for axis, step in steps_of(image).items() if axis != "t"}
    assert sizes == pytest.approx(expected.get("micrometres", {}), rel=1e-3)
    for key, name in (("channels", "label"), ("colors", "color")):
        if key in expected:
            assert channels_of(image, name) == expected[key]


def _check_boxes(source):
    """Threads read any box at once, also from what a worker of a cluster would get."""
    cells = next(iter(open_dataset(source).arrays.values())).cells
    whole, copy = cells[whole_box(cells.shape)], pickle.loads(pickle.dumps(cells))
    rng = np.random.default_rng(0)
    starts = rng.integers(0, cells.shape, (24, len(cells.shape)))
    stops = np.minimum(cells.shape, starts + rng.integers(1, 200, starts.shape))
    boxes = [tuple(map(slice, *ends)) for ends in zip(starts.tolist(), stops.tolist(), strict=True)]
    with ThreadPoolExecutor(8) as pool:
        for box, values in zip(boxes, pool.map(copy.__getitem__, boxes), strict=True):
            assert_array_equal(values, whole[box], strict=True)


def check_spoilt_copies(source, folder, most=0.999):
    """A file that is cut to `most` of it or less, or encrypted, is refused before any write."""
    data, spoilt = source.read_bytes(), folder / f"spoilt{source.suffix}"
    cuts = [data[: int(share * len(data))] for share in (0, 0.001, 0.1, 0.5, 0.9, most)]
    for content in (*cuts, np.random.default_rng(0).bytes(len(data))):
        spoilt.write_bytes(content)
        with pytest.raises(sw.CorruptDataError, match=spoilt.name):
            sw.convert(spoilt, folder / "never.zarr")
        assert not (folder / "never.zarr").exists()
