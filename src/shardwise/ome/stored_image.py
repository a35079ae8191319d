"""OME-Zarr images as a viewer needs them: arrays by level, with their place in the world."""

from dataclasses import dataclass
from typing import Any

from shardwise.errors import MetadataError
from shardwise.format.documents import Document
from shardwise.format.ome import LABELS, Image, label_paths, read_image
from shardwise.group import Group, store_of
from shardwise.opening import open_array


@dataclass(frozen=True)
class Pyramid:
    arrays: list[Any]  # The largest first.
    image: Image
    attributes: Document


def image_of(group: Group) -> Image:
    if (image := read_image(group.attrs, str(store_of(group)))) is None:
        raise MetadataError(
            f"{store_of(group)} is not an OME-Zarr image, well or plate: "
            "its attributes have no multiscales."
        )
    return image


def open_pyramid(group: Group) -> Pyramid:
    image = image_of(group)
    arrays = [open_array(group[level.path]) for level in image.levels]
    for array in arrays:
        if array.ndim != len(image.axes):
            raise MetadataError(
                f"{store_of(array)} has {array.ndim} axes, but its image has {image.names}."
            )
    return Pyramid(arrays, image, dict(group.attrs))


def label_names(image: Group) -> list[str]:
    labels = image.get(LABELS)
    names = label_paths(labels.attrs) if labels is not None else []
    return [name for name in names if f"{LABELS}/{name}" in image]
