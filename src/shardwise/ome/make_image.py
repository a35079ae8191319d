"""Turn a plain array or group into an OME-Zarr image, where it lies."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from shardwise.array import Array, stored_of
from shardwise.copying.dataset import Dataset
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, ExistsError, ReadOnlyError
from shardwise.format import ome
from shardwise.format.axes import PerAxis
from shardwise.format.documents import Document, group_document, is_array
from shardwise.format.geometry import Shape
from shardwise.hierarchy.as_dataset import open_hierarchy
from shardwise.hierarchy.version_above import in_version_above
from shardwise.nodes.changes import create_node, update_node
from shardwise.nodes.documents import find_node, is_unfinished, member_names, read_node
from shardwise.ome.plan_levels import image_axes, level_factors, new_image
from shardwise.stores.base import Store
from shardwise.stores.local.store import LocalStore
from shardwise.stores.local.trees import can_move, move_tree

_MOVING_SUFFIX = ".shardwise-moving"


class Owner(NamedTuple):
    """The image that a label belongs to."""

    image: ome.Image
    shape: Shape


def image_group(store: Store, given: Any, check: Callable[[Dataset], object]) -> Store:
    """The group to work on. A bare array that passes `check` is first moved into one."""
    if not find_node(store) and not is_unfinished(store) and find_node(store.child("0")):
        store = store.child("0")  # `create_array` makes no group around an array.
    document = read_node(store)
    if document.get("zarr_format") == 2:
        raise ReadOnlyError(
            f"{store} is Zarr v2, which shardwise only reads. `shardwise convert --levels` makes a "
            "v3 copy with a pyramid."
        )
    if not is_array(document):
        return store
    if is_unfinished(store):
        raise ExistsError(f"{store} holds an unfinished job. Let that end first.")
    if (parent := store.parent()) is not None and _is_level(parent, store.name):
        return parent
    check(open_hierarchy(store))
    _check_movable(store, document)
    moving = _moving_folder(store)
    move_tree(store, moving.child("0"))
    move_tree(moving, store)
    create_node(store, group_document())
    update_node(store.child("0"), dict)  # So that consolidated metadata above has it.
    if isinstance(given, Array):
        given._renew(StoredArray(store.child("0"), stored_of(given).metadata))
    warnings.warn(f"{store} is now an image; its array is at {store.child('0')}.", stacklevel=3)
    return store


def finish_move(store: Store) -> None:
    """End the move of a bare array that was cut short between its two steps."""
    is_gone = isinstance(store, LocalStore) and not os.path.exists(store.root)
    if is_gone and find_node(_moving_folder(store).child("0")):
        move_tree(_moving_folder(store), store)


def image_above(group: Store) -> Owner | None:
    """If `group` is `<image>/labels/<name>`."""
    folder = group.parent()
    if folder is None or folder.name != ome.LABELS or (place := folder.parent()) is None:
        return None
    if (image := ome.read_image(_attributes(place), str(place))) is None:
        return None
    return Owner(image, tuple(read_node(place.child(image.levels[0].path))["shape"]))


def as_images(dataset: Dataset, is_label: bool, owner: Owner | None) -> Dataset:
    """A plain group becomes an image of its one array, or of its array "0"."""
    where, attributes, arrays = dataset.places[0], dataset.groups[""], dataset.arrays
    if not ome.multiscales_of(attributes):
        members = ["0"] if "0" in arrays else [path for path in arrays if "/" not in path]
        if len(members) != 1:
            if is_label or not any(map(ome.multiscales_of, dataset.groups.values())):
                listed = ", ".join(members[:10]) or "none"
                raise ArgumentError(f"{where} is no image. Name one of its arrays: {listed}.")
            return dataset
        name, node = members[0], arrays[members[0]]
        if owner:
            image_axes(node, f"{where}/{name}")
            keys = _placed_on(owner, name, node.cells.shape)
        else:
            keys = new_image(node, name, f"{where}/{name}", is_label)
        names = tuple(axis["name"] for axis in ome.read_axes(ome.multiscales_of(keys)[0]))
        arrays = arrays | {name: replace(node, dimension_names=names)}
        attributes = ome.with_keys(attributes, keys)
    if is_label or owner:
        first = ome.first_level_path(attributes)
        if (dtype := arrays[first].cells.dtype).kind not in "iu":
            raise ArgumentError(f"{where} holds {dtype}, and OME-Zarr's labels are integers.")
        attributes = ome.as_label(attributes)
    groups = dataset.groups | {"": attributes}
    return in_version_above(replace(dataset, arrays=arrays, groups=groups), where)


def levels_like(image: ome.Image) -> tuple[int, PerAxis]:
    """The `levels` and `coarsen` that an image's own pyramid has."""
    return len(image.levels), next(iter(level_factors(image)), {})


def list_label(label: Store) -> None:
    """Name a label in the "labels" group that it lies in."""

    def listed(document: Document) -> Document:
        attributes = document.get("attributes") or {}
        attributes = ome.with_label(attributes, label.name)
        return document | {"attributes": ome.in_version_of(attributes, own)}

    if folder := label.parent():
        own = _attributes(label)
        create_node(folder, group_document())
        update_node(folder, listed)


def unlist_label(label: Store) -> None:
    def unlisted(document: Document) -> Document:
        attributes = document.get("attributes") or {}
        return document | {"attributes": ome.without_label(attributes, label.name)}

    if (folder := label.parent()) and label.name in ome.label_paths(_attributes(folder)):
        update_node(folder, unlisted)


def _placed_on(owner: Owner, path: str, shape: Shape) -> Document:
    """A label covers its image, with the image's axes or with all of them but the channel."""
    kept = [
        number
        for number, axis in enumerate(owner.image.axes)
        if len(shape) == len(owner.shape) or axis.get("type") != "channel"
    ][-len(shape) :]
    if len(kept) != len(shape):
        raise ArgumentError(
            f"A label of shape {shape} has more axes than its image, {owner.shape}."
        )
    first = owner.image.levels[0]
    level = ome.Level(path, *(tuple(v[n] for n in kept) for v in (first.scale, first.translation)))
    own_axes = tuple(owner.image.axes[number] for number in kept)
    factors = [
        ome.shrinkage(owner.shape[number], length) if axis.get("type") == "space" else 1
        for number, axis, length in zip(kept, own_axes, shape, strict=True)
    ]
    return ome.dump_image(ome.Image(own_axes, (level.coarsened(path, factors),)))


def _is_level(parent: Store, name: str) -> bool:
    """Whether an array's folder is its image, or is plainly meant to be."""
    if image := ome.read_image(_attributes(parent), str(parent)):
        return name in [level.path for level in image.levels]
    return name == "0" and (find_node(parent) is not None or member_names(parent) == [name])


def _check_movable(store: Store, document: Document) -> None:
    if not can_move(store):
        raise ArgumentError(
            f"{store} is a bare array that cannot be moved into a group here. Write it as "
            f"{store}/0, or make a copy with `shardwise convert --levels`."
        )
    parent, names = store.parent(), document.get("dimension_names") or []
    if parent and find_node(parent) and set(names) & set(member_names(parent)) - {store.name}:
        raise ArgumentError(
            f"{store} is a variable of the dataset {parent}, which would lose it. Make a copy with "
            "`shardwise convert --levels`."
        )


def _moving_folder(store: Store) -> Store:
    return LocalStore(f"{store}{_MOVING_SUFFIX}", store.access)


def _attributes(store: Store) -> Document:
    return (find_node(store) or {}).get("attributes") or {}
