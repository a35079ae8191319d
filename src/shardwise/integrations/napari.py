"""The napari reader. It describes layers as plain data, and so never imports napari."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from shardwise.array import Array
from shardwise.errors import NotFoundError
from shardwise.format.documents import Document
from shardwise.format.ome import ChannelDisplay, is_label, label_colors, read_channels
from shardwise.group import store_of
from shardwise.ome.lazy_views import Broadcast
from shardwise.ome.open_levels import open_scene
from shardwise.ome.stored_image import Pyramid
from shardwise.opening import open
from shardwise.sources.joined import Arranged

LayerData = tuple[Any, dict[str, Any], str]

_GREY = np.array([0.5, 0.5, 0.5, 1])


def get_reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    """None leaves what is not Zarr to other readers. A failure to read is reported."""
    if not isinstance(path, str):
        return None
    try:
        open(path)
    except NotFoundError:
        return None
    return read_layers


def read_layers(path: str) -> list[LayerData]:
    """A layer for each channel, then one for each label image."""
    node = open(path)
    name = store_of(node).name
    if isinstance(node, Array):
        return [(node, {"name": name}, "image")]
    scene = open_scene(node)
    image = scene.open_image()
    if is_label(node.attrs):
        return [_label_layer(image, image, name)]
    labels = [_label_layer(scene.open_labels(n), image, n) for n in scene.label_names()]
    return [*_channel_layers(image, name), *labels]


def _label_layer(labels: Pyramid, image: Pyramid, name: str) -> LayerData:
    settings: dict[str, Any] = {"name": name}
    if colors := _label_colors(labels):
        # napari would hide the labels that are not listed.
        settings["colormap"] = {None: _GREY, 0: np.zeros(4)} | colors
    return _layer(labels, image, 0, settings, "labels")


def _label_colors(labels: Pyramid) -> dict[int | None, Any]:
    colors: dict[int | None, Any] = {}
    for value, rgba in label_colors(labels.attributes).items():
        with suppress(OverflowError):
            labels.arrays[0].dtype.type(value)  # napari fails on a value that cannot occur.
            colors[value] = np.array(rgba)
    return colors


def _channel_layers(image: Pyramid, name: str) -> Iterator[LayerData]:
    axes = zip(image.image.axes, image.arrays[0].shape, strict=True)
    count = next((n for axis, n in axes if _is_channel(axis)), 1)
    channels = dict(enumerate(read_channels(image.attributes)))
    for n in range(count):
        settings = (
            {"name": f"{name} [{n}]", "blending": "additive"} if count > 1 else {"name": name}
        )
        yield _layer(
            image, image, n, settings | _display(channels.get(n, ChannelDisplay())), "image"
        )


def _display(channel: ChannelDisplay) -> dict[str, Any]:
    settings = zip(("name", "colormap", "contrast_limits", "visible"), channel, strict=True)
    return {key: value for key, value in settings if value is not None}


def _layer(
    pyramid: Pyramid, image: Pyramid, channel: int, settings: dict[str, Any], kind: str
) -> LayerData:
    """napari lines layers up by their last axes, so each gets the image's, less the channel."""
    shown = [n for n, axis in enumerate(image.image.axes) if not _is_channel(axis)]
    own = {name: n for n, name in enumerate(pyramid.image.names)}
    axes = [own.get(image.image.names[n]) for n in shown]
    full = [image.arrays[0].shape[n] for n in shown]

    def view(array: Any) -> Broadcast:
        shape = (n if a is None else array.shape[a] for a, n in zip(axes, full, strict=True))
        return Broadcast(Arranged(array, tuple(axes), channel), tuple(shape))

    views = _shrinking(list(map(view, pyramid.arrays)))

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


def _shrinking(views: list[Broadcast]) -> list[Broadcast]:
    """napari refuses a level that is no smaller than the one before."""
    return [view for n, view in enumerate(views) if not n or view.size < views[n - 1].size]


def _is_channel(axis: Document) -> bool:
    return axis.get("type") == "channel"
