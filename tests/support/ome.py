"""OME-Zarr as other tools write and judge it."""

import numpy as np
import zarr
from ome_zarr_models.v05 import HCS, Image, ImageLabel

_TYPES = {"t": "time", "c": "channel"}


def counting(shape, dtype="u2"):
    return (np.arange(np.prod(shape)) % 251 + 1).reshape(shape).astype(dtype)


def write_image(path, values, axes, levels=1, chunks="auto", separator="/", **attributes):
    """An image of OME-Zarr 0.4, whose levels take every other cell along y and x."""
    group = zarr.open_group(path, mode="a", zarr_format=2)
    datasets = []
    for level in range(levels):
        step = 2**level
        group.create_array(
            str(level),
            data=values[..., ::step, ::step],
            chunks=chunks,
            chunk_key_encoding={"name": "v2", "separator": separator},
        )
        scale = {"type": "scale", "scale": [1.0] * (len(axes) - 2) + [0.5 * step] * 2}
        datasets.append({"path": str(level), "coordinateTransformations": [scale]})
    described = [{"name": name, "type": _TYPES.get(name, "space")} for name in axes]
    multiscale = {"version": "0.4", "axes": described, "datasets": datasets}
    group.attrs.update({"multiscales": [multiscale]} | attributes)
    return group


def write_label(image, name, values, axes, **arguments):
    zarr.open_group(image / "labels", mode="a", zarr_format=2).attrs["labels"] = [name]
    marks = {"image-label": {"version": "0.4"}}
    return write_image(image / "labels" / name, values, axes, **marks, **arguments)


def valid(path):
    """The group, once ome-zarr-models has accepted it and every image in it as 0.5."""
    root = zarr.open_group(path, mode="r")
    members = [node for _, node in root.members(max_depth=None) if isinstance(node, zarr.Group)]
    models = {"plate": HCS, "image-label": ImageLabel, "multiscales": Image}
    checked = [
        model.from_zarr(group)
        for group in (root, *members)
        for key, model in models.items()
        if key in group.attrs.get("ome", {})
    ]
    assert checked
    return root


def multiscale(group):
    return group.attrs["ome"]["multiscales"][0]


def axes(group):
    return [(axis["name"], axis.get("unit")) for axis in multiscale(group)["axes"]]


def transforms(group):
    """For each level, its path, its scale and any translation."""
    return [
        (level["path"], *(step[step["type"]] for step in level["coordinateTransformations"]))
        for level in multiscale(group)["datasets"]
    ]
