"""The groups and the OME metadata of what is computed from an image or a plate."""

import re
from collections.abc import Sequence
from posixpath import relpath

from shardwise.array import Array
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, MetadataError
from shardwise.format import ome
from shardwise.format.documents import Document, group_document
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.consolidated import steps_to
from shardwise.ome.calibration import Channel, channel_keys
from shardwise.ome.windows import sample_windows
from shardwise.tiles.images import InputImage, InputImages


class ResultHierarchy:
    """The source's hierarchy, with one array in the place of each image's largest level."""

    def __init__(self, source: InputImages, *, as_labels: bool = False) -> None:
        self._source, self._as_labels = source, as_labels
        self.arrays: dict[InputImage, StoredArray] = {}
        self._attributes: dict[InputImage, Document] = {}

    def add(self, image: InputImage, result: StoredArray, zoom: Sequence[float] = ()) -> None:
        """Call this before the work, since it refuses a result that OME-Zarr cannot describe."""
        if image.group is not None:
            own = self._source.dataset.groups[image.group]
            self._attributes[image] = describe(own, image, result.metadata, zoom)
        self.arrays[image] = result

    def documents(self) -> dict[str, Document]:
        """Call this after the work, since it may sample the results."""
        paths = {step for image in self.arrays for step in ("", *steps_to(image.path))}
        groups = {p: keys for p, keys in self._source.dataset.groups.items() if p in paths}
        for image, keys in self._attributes.items():
            assert image.group is not None
            groups[image.group] = (
                ome.as_label(keys)
                if self._as_labels
                else _with_display(keys, groups[image.group], image, self.arrays[image])
            )
        arrays = {image.path: array.metadata.document for image, array in self.arrays.items()}
        return {path: group_document(keys) for path, keys in groups.items()} | arrays


def describe(
    attributes: Document,
    image: InputImage,
    result: ArrayMetadata,
    zoom: Sequence[float] = (),
    path: str | None = None,
) -> Document:
    """An image's attributes for a result, whose axes follow the image's by name.

    The result's array lies at `path` in its group, by default where the image's does.
    """
    old, given = ome.read_image(attributes, image.location), image.names or ()
    if old is None or len(old.axes) != len(given):
        raise MetadataError(f"{image.location} does not have the axes that its OME metadata name.")
    names, attributes = result.dimension_names or (), ome.for_result(attributes)
    if names == given and not path and all(factor == 1 for factor in zoom):
        return attributes
    path = path or relpath(image.path, image.group or ".")
    level = old.levels[0].coarsened(path, [1 / float(n) for n in zoom or [1] * len(given)])
    facts = dict(
        zip(given, zip(old.axes, level.scale, level.translation, strict=True), strict=True)
    )
    kept = [facts.get(name) or (ome.new_axis(str(name)), 1.0, 0.0) for name in names]
    kinds = " ".join(str(axis.get("type")) for axis, _, _ in kept)
    if names != given and not re.fullmatch(r"(time )?((?!time|space)\S+ )?(space ?){2,3}", kinds):
        raise ArgumentError(
            f"The OME metadata of {image.location} cannot describe a result with axes {names}. "
            "Give the array itself as the source, rather than its group."
        )
    axes, scale, translation = zip(*kept, strict=True)
    return ome.with_level(attributes, axes, ome.Level(path, scale, translation))


def _with_display(keys: Document, old: Document, image: InputImage, new: StoredArray) -> Document:
    """As many channels as before keep their names and colours. Another type needs new windows."""
    dtype, shape = new.metadata.dtype, new.geometry.shape
    if (shape[:-2], dtype) == (image.array.shape[:-2], image.array.dtype):
        return ome.with_display_of(keys, old, None)
    types = [axis.get("type") for axis in ome.read_axes(ome.multiscales_of(keys)[0])]
    axis = types.index("channel") if "channel" in types else None
    if dtype.kind not in "iuf" or len(ome.read_channels(old)) != (
        1 if axis is None else shape[axis]
    ):
        return keys
    channels = [Channel(window=window) for window in sample_windows([Array(new)], axis)]
    return ome.with_display_of(keys, old, channel_keys(channels, dtype))
