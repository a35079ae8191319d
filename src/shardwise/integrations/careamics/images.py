"""The images in an array, an OME-Zarr image or a plate, and the groups that hold them."""

from dataclasses import dataclass
from posixpath import basename, dirname, join, normpath
from typing import Any

from shardwise.array import Array, stored_of
from shardwise.copying.dataset import Dataset
from shardwise.errors import ArgumentError
from shardwise.format import ome
from shardwise.format.axes import Names
from shardwise.format.documents import Document
from shardwise.group import store_of
from shardwise.hierarchy.as_dataset import open_hierarchy
from shardwise.opening import open as open_node
from shardwise.stores import StorageOptions
from shardwise.stores.base import Store


@dataclass(frozen=True, eq=False)
class InputImage:
    path: str  # Below the source, which is "".
    array: Array
    names: Names

    @property
    def location(self) -> str:
        return str(stored_of(self.array).store)


@dataclass(frozen=True)
class InputImages:
    images: list[InputImage]
    groups: dict[str, Document]  # The attributes that each needs if it holds only the images.
    places: tuple[Store, ...]


def find_images(source: Any, storage_options: StorageOptions = None) -> InputImages:
    """In OME-Zarr, the largest level of each image, without labels. Elsewhere, every array."""
    node = open_node(source, storage_options=storage_options)
    if isinstance(node, Array):  # It may lie where nothing can be listed.
        return InputImages([InputImage("", node, node.dimension_names)], {}, (store_of(node),))
    dataset = open_hierarchy(store_of(node))
    is_ome = any(map(ome.multiscales_of, dataset.groups.values()))
    paths = _largest_levels(dataset) if is_ome else list(dataset.arrays)
    if not paths:
        raise ArgumentError(f"{store_of(node)} holds no image.")
    images, groups = [], {}
    for path in paths:
        found = dataset.arrays[path]
        assert isinstance(found.cells, Array)
        images.append(InputImage(path, found.cells, found.dimension_names))
        while path:
            path = dirname(path)
            groups[path] = ome.for_result(dataset.groups[path])
    return InputImages(images, groups, dataset.places)


def _largest_levels(dataset: Dataset) -> list[str]:
    return [
        normpath(join(path, ome.first_level_path(attributes)))
        for path, attributes in dataset.groups.items()
        if ome.multiscales_of(attributes)
        and not ome.is_label(attributes)
        and basename(dirname(path)) != ome.LABELS
    ]
