"""The images in an array, an OME-Zarr image or a plate."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from posixpath import basename, dirname, join
from typing import Any

from shardwise.array import Array, stored_of
from shardwise.copying.dataset import ArrayNode, Dataset
from shardwise.errors import ArgumentError, MemberNotFoundError
from shardwise.format import ome
from shardwise.format.axes import Names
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
    group: str | None = None  # The path of the OME image whose level it is.

    @property
    def location(self) -> str:
        return str(stored_of(self.array).store)


@dataclass(frozen=True)
class InputImages:
    images: list[InputImage]
    dataset: Dataset

    @property
    def is_collection(self) -> bool:
        """Whether the source could hold several images, as a plate does."""
        return bool(self.images[0].group)

    def labels(self, image: InputImage, name: str) -> Array:
        """The level of an image's label that has the image's size, or else its largest."""
        if image.group is None:
            raise ArgumentError(f"labels={name!r} needs OME-Zarr; {image.location} is an array.")
        folder, groups = join(image.group, ome.LABELS), self.dataset.groups
        if not (entries := ome.multiscales_of(groups.get(label := join(folder, name), {}))):
            raise MemberNotFoundError(
                f"{self.dataset.places[0].child(image.group)} has no labels {name!r}; it has "
                f"{ome.label_paths(groups.get(folder, {}))}."
            )
        first, *others = ome.level_paths(entries[0])
        paths = [first, *(path for path in others if join(label, path) in self.dataset.arrays)]
        levels = [_level(self.dataset, label, path).array for path in paths]
        return next((a for a in levels if a.shape[-2:] == image.array.shape[-2:]), levels[0])


def find_images(
    source: Any,
    storage_options: StorageOptions = None,
    *,
    any_group: bool = False,
    skips: Callable[[Store], bool] = lambda _: False,
) -> InputImages:
    """In OME-Zarr, the largest level of each image. With `any_group`, every array of another."""
    node = open_node(source, storage_options=storage_options)
    if isinstance(node, Array):  # It may lie where nothing can be listed.
        bare = Dataset({"": ArrayNode(node)}, places=(store_of(node),))
        return InputImages([InputImage("", node, node.dimension_names)], bare)
    dataset = open_hierarchy(store_of(node), skips)
    if groups := _image_groups(dataset):
        images = [_level(dataset, g, ome.first_level_path(dataset.groups[g])) for g in groups]
    elif any_group:
        images = [replace(_level(dataset, "", path), group=None) for path in dataset.arrays]
    else:
        raise ArgumentError(
            f"{store_of(node)} is a group, not an array or an OME-Zarr image. Name an array in it."
        )
    if not images:
        raise ArgumentError(f"{store_of(node)} holds no image.")
    return InputImages(images, dataset)


def side_by_side(sources: list[InputImages]) -> list[tuple[InputImage, ...]]:
    """Each image of the first source, with the image in the same place of each other source."""
    first = sources[0]
    for other in sources[1:]:
        if [i.group or "" for i in other.images] != [i.group or "" for i in first.images]:
            raise ArgumentError(
                f"{first.dataset.places[0]} and {other.dataset.places[0]} cannot be paired, since "
                "they do not hold images at the same paths."
            )
    return list(zip(*(source.images for source in sources), strict=True))


def _image_groups(dataset: Dataset) -> list[str]:
    """Labels count only where there is nothing else."""
    groups = {path: keys for path, keys in dataset.groups.items() if ome.multiscales_of(keys)}
    return [
        path
        for path, keys in groups.items()
        if not ome.is_label(keys) and basename(dirname(path)) != ome.LABELS
    ] or list(groups)


def _level(dataset: Dataset, group: str, name: str) -> InputImage:
    if (node := dataset.arrays.get(path := ome.member_path(group, name))) is None:
        raise MemberNotFoundError(f"{dataset.places[0].child(group)} lacks its level {name!r}.")
    assert isinstance(node.cells, Array)
    names = node.dimension_names
    if not (names and all(names)) and (image := ome.read_image(dataset.groups[group], group)):
        names = image.names if len(image.names) == node.cells.ndim else names
    return InputImage(path, node.cells, names, group)
