"""The resolution levels of an image or a plate."""

from __future__ import annotations

from typing import Any

from shardwise.array import Array
from shardwise.errors import MemberNotFoundError
from shardwise.format.ome import LABELS, is_plate, is_series
from shardwise.group import Group, store_of
from shardwise.ome.plate_mosaic import Plate
from shardwise.ome.stored_image import Pyramid, label_names, open_pyramid
from shardwise.opening import open, open_group
from shardwise.stores import StorageOptions


def open_levels(
    image: Any, *, labels: str | None = None, storage_options: StorageOptions = None
) -> list[Any]:
    """Open the resolution levels of an OME-Zarr image or plate, the largest first.

    For an image these are arrays. For a plate or a well each is a lazy mosaic of all fields, which
    takes integers and slices. A plain array is its own only level.

    Args:
        image: The image, well or plate, or its path.
        labels: The name of a label image, to get its levels instead.
        storage_options: Options for a URL.

    Examples:
        >>> _ = sw.create_array("image.zarr/0", data=np.ones((8, 8), "uint8"))
        >>> _ = sw.build_pyramid("image.zarr", levels=2)
        >>> [level.shape for level in sw.open_levels("image.zarr")]
        [(8, 8), (4, 4)]
    """
    node = open(image, storage_options=storage_options)
    if isinstance(node, Array) and labels is None:
        return [node]
    scene = open_scene(open_group(node))
    return (scene.open_image() if labels is None else scene.open_labels(labels)).arrays


class LoneImage:
    def __init__(self, group: Group) -> None:
        self._group = group

    def label_names(self) -> list[str]:
        return label_names(self._group)

    def open_image(self) -> Pyramid:
        return open_pyramid(self._group)

    def open_labels(self, name: str) -> Pyramid:
        if (labels := self._group.get(f"{LABELS}/{name}")) is None:
            raise MemberNotFoundError(
                f"{store_of(self._group)} has no labels {name!r}; it has {self.label_names()}."
            )
        return open_pyramid(open_group(labels))


def open_scene(group: Group) -> LoneImage | Plate:
    if is_plate(group.attrs):
        return Plate(group)
    # bioformats2raw numbers its images, even if there is only one.
    is_numbered = is_series(group.attrs) and "0" in group
    return LoneImage(open_group(group["0"]) if is_numbered else group)
