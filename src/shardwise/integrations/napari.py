"""The napari reader. It describes layers as plain data, and so never imports napari."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from shardwise.array import Array
from shardwise.errors import NotFoundError
from shardwise.format.documents import Document
from shardwise.group import store_of
from shardwise.ome.lazy_views import Rearranged
from shardwise.ome.metadata import is_label
from shardwise.ome.open_levels import open_scene
from shardwise.ome.stored_image import Pyramid
from shardwise.opening import open

Layer = tuple[Any, dict[str, Any], str]

_GREY = np.array([0.5, 0.5, 0.5, 1])


def get_reader(path: str | list[str]) -> Callable[[str], list[Layer]] | None:
    """None leaves what is not Zarr to other readers. A failure to read is reported."""
    if not isinstance(path, str):
        return None
    try:
        open(path)
    except NotFoundError:
        return None
    return read_layers


def read_layers(path: str) -> list[Layer]:
    """A layer for each channel, then one for each label image."""
    node = open(path)
    name = str(store_of(node)).rstrip("/").rpartition("/")[2]
    if isinstance(node, Array):
        return [(node, {"name": name}, "image")]
    scene = open_scene(node)
    image = scene.open_image()
    if is_label(node.attrs):
        return [_label_layer(image, image, name)]
    labels = [_label_layer(scene.open_labels(n), image, n) for n in scene.label_names()]
    return [*_channel_layers(image, name), *labels]


def _label_layer(labels: Pyramid, image: Pyramid, name: str) -> Layer:
    settings: dict[str, Any] = {"name": name}
    if colors := _label_colors(labels):
        # napari would hide the labels that are not listed.
        settings["colormap"] = {None: _GREY, 0: np.zeros(4)} | colors
    return _layer(labels, image, 0, settings, "labels")


def _label_colors(labels: Pyramid) -> dict[int | None, Any]:
    """What `image-label` says. It is only advice, so whatever is unusable is left out."""
    about = labels.ome.get("image-label")
    listed = about.get("colors") if isinstance(about, dict) else None
    colors: dict[int | None, Any] = {}
    for entry in listed if isinstance(listed, list) else []:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            value, rgba = int(entry["label-value"]), np.array(entry["rgba"], float) / 255
            labels.arrays[0].dtype.type(value)  # napari fails on a value that cannot occur.
            if rgba.shape == (4,) and all(0 <= part <= 1 for part in rgba):
                colors[value] = rgba
    return colors


def _channel_layers(image: Pyramid, name: str) -> Iterator[Layer]:
    axes = zip(image.image.axes, image.arrays[0].shape, strict=True)
    count = next((n for axis, n in axes if _is_channel(axis)), 1)
    omero = image.ome.get("omero")
    channels = dict(enumerate(omero.get("channels") or [])) if isinstance(omero, dict) else {}
    for n in range(count):
        settings = (
            {"name": f"{name} [{n}]", "blending": "additive"} if count > 1 else {"name": name}
        )
        yield _layer(image, image, n, settings | _display(channels.get(n)), "image")


def _display(channel: Any) -> dict[str, Any]:
    """What `omero` says of a channel. It is only advice, so whatever is unusable is left out."""
    if not isinstance(channel, dict):
        return {}
    settings: dict[str, Any] = {"visible": bool(channel.get("active", True))}
    if channel.get("label"):
        settings["name"] = str(channel["label"])
    if color := re.fullmatch("#?([0-9a-f]{6})", str(channel.get("color")).lower()):
        settings["colormap"] = f"#{color[1]}"
    try:
        start, end = (float(channel["window"][key]) for key in ("start", "end"))
    except (KeyError, TypeError, ValueError):
        return settings
    return settings | ({"contrast_limits": (start, end)} if 0 < end - start < np.inf else {})


def _layer(
    pyramid: Pyramid, image: Pyramid, channel: int, settings: dict[str, Any], kind: str
) -> Layer:
    """napari lines layers up by their last axes, so each gets the image's, less the channel."""
    shown = [n for n, axis in enumerate(image.image.axes) if not _is_channel(axis)]
    own = {name: n for n, name in enumerate(pyramid.image.names)}
    axes = [own.get(image.image.names[n]) for n in shown]
    repeats = tuple(image.arrays[0].shape[n] for n in shown)
    views = _shrinking([Rearranged(array, axes, repeats, channel) for array in pyramid.arrays])

    def placed(field: str) -> list[float]:
        ours, theirs = (getattr(p.image.levels[0], field) for p in (pyramid, image))
        return [theirs[n] if a is None else ours[a] for a, n in zip(axes, shown, strict=True)]

    settings = settings | {
        "multiscale": len(views) > 1,
        "scale": placed("scale"),
        "translate": placed("translation"),
        "axis_labels": [image.image.names[n] for n in shown],
    }
    if kind == "image":
        settings["rgb"] = False
    return views if len(views) > 1 else views[0], settings, kind


def _shrinking(views: list[Rearranged]) -> list[Rearranged]:
    """napari refuses a level that is no smaller than the one before."""
    return [view for n, view in enumerate(views) if not n or view.size < views[n - 1].size]


def _is_channel(axis: Document) -> bool:
    return axis.get("type") == "channel"
