"""Which levels an image gets, and what its metadata says of them. Nothing is written here."""

import functools
import itertools
import math
import re
import warnings
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from posixpath import basename, dirname, join
from typing import Literal

from shardwise.copying.dataset import ArrayNode, Dataset, DerivedNode
from shardwise.errors import ArgumentError, ExistsError, MetadataError
from shardwise.format import ome
from shardwise.format.axes import PerAxis, per_axis, spelled, whole_number
from shardwise.format.cf import PACKING
from shardwise.format.documents import Document
from shardwise.format.geometry import Shape, grid_shape
from shardwise.ome.calibration import Channel, channel_keys
from shardwise.ome.downsample import Coarsened, Method
from shardwise.ome.windows import marks_of, missing_of, sample_windows
from shardwise.text import first_of

Levels = int | Literal["auto"]

_TOP_LENGTH = 512  # With "auto", the last level is no longer than this.
_MAX_LEVELS = 64
_MAX_BLOCK_CELLS = 1 << 22
# Attributes without which a level's numbers would mean something else than the full resolution's.
_MEANING = ("units", *PACKING)


def with_levels(dataset: Dataset, levels: Levels | None, coarsen: PerAxis = 2) -> Dataset:
    """Replace the coarser levels of every image and label. A bare array becomes an image."""
    if levels is None:
        return dataset
    check_levels(levels)
    if "" in dataset.arrays:
        dataset = _array_as_image(dataset)
    images = {
        path: image
        for path, attributes in sorted(dataset.groups.items())
        if ome.has_keys(attributes) and (image := ome.read_image(attributes, path))
    }
    if not images:
        raise ArgumentError(
            "levels need an array or OME-Zarr images, and the source is a group with neither. "
            "Name one array in it."
        )
    _check_axis_names(coarsen, images)
    result = replace(dataset, arrays=dict(dataset.arrays), groups=dict(dataset.groups), derived={})
    for path, image in images.items():
        # A label follows its image, though it often lacks the image's channel axis.
        owner = owner_of(path, images)
        by_name = _factors_by_name(coarsen, images[owner].names)
        largest = _lengths(dataset, owner, images[owner], images[owner].levels[0])
        count = _count(levels, largest, by_name)
        is_label = owner != path or ome.is_label(dataset.groups[path])
        _replace_levels(result, path, image, [by_name] * (count - 1), is_label)
    return result


def with_label_levels(dataset: Dataset) -> Dataset:
    """A label needs as many levels as its image. Those that it lacks follow from its last one."""
    result = replace(dataset, groups=dict(dataset.groups), derived={})
    for path, attributes in dataset.groups.items():
        owner = owner_of(path, dataset.groups)
        # Metadata that is past mending stays as it is.
        with suppress(MetadataError, ArgumentError, ExistsError):
            if owner != path and ome.version_of(attributes) == ome.VERSION:
                continue_label(result, path, ome.read_image(dataset.groups[owner], owner))
    if labels := sorted(p for p in result.groups if result.groups[p] is not dataset.groups[p]):
        warnings.warn(
            f"{join(dataset.where, first_of(labels))}: the label has fewer levels than "
            "its image, so a conversion adds the others.",
            stacklevel=2,
        )
    return result


def check_levels(levels: Levels) -> None:
    is_auto = isinstance(levels, str) and levels == "auto"
    if not is_auto and not 1 <= (whole_number(levels) or 0) <= _MAX_LEVELS:
        raise ArgumentError(
            f"levels is {levels!r}; expected 'auto' or a number from 1 to {_MAX_LEVELS}, "
            "which counts the full resolution too."
        )


def level_factors(image: ome.Image) -> list[dict[str, int]]:
    """For each level after the first, the axes along which it is coarser than the one before."""
    return [
        {
            name: round(coarse / fine)
            for name, fine, coarse in zip(image.names, before.scale, level.scale, strict=True)
            if coarse > fine > 0
        }
        for before, level in itertools.pairwise(image.levels)
    ]


def image_axes(node: ArrayNode, where: str) -> tuple[Document, ...]:
    """OME's axes for an array that has none, by its dimension names or else by its rank."""
    rank = len(node.cells.shape)
    if not 2 <= rank <= len(ome.AXIS_ORDER):
        raise ArgumentError(f"{where} has {rank} axes, and an OME-Zarr image has 2 to 5.")
    given = node.dimension_names or (None,) * rank
    usual = ome.AXIS_ORDER[-rank:]
    axes = [ome.new_axis(name or default) for name, default in zip(given, usual, strict=True)]
    for number, axis in enumerate(axes):
        # A name that tells nothing, such as "class" or "lat", is taken by its place.
        later = [other.get("type") for other in axes[number + 1 :]]
        is_space = number >= rank - 2 or (number == rank - 3 and "channel" in _types(axes[:number]))
        axis.setdefault(
            "type", "space" if is_space else "time" if "channel" in later else "channel"
        )
    names = [axis["name"] for axis in axes]
    if len(set(names)) < rank or not re.fullmatch(
        "(time)?(channel)?(space){2,3}", "".join(_types(axes))
    ):
        raise ArgumentError(
            f"{where} has the axes {tuple(names)}, and OME-Zarr needs them in the order time, "
            "channel, z, y, x. Write the array in that order."
        )
    return tuple(axes)


def new_image(node: ArrayNode, name: str, where: str, is_label: bool = False) -> Document:
    """The OME keys of an image whose one level is the array `node`, which lies at `name`."""
    axes, cells = image_axes(node, where), node.cells
    _warn_of_names(axes, where)
    keys = ome.dump_image(ome.Image(axes, (ome.Level(name, (1.0,) * len(axes), ()),)))
    if is_label or cells.dtype.kind not in "iuf":
        return keys
    channel_axis = _types(axes).index("channel") if "channel" in _types(axes) else None
    windows = sample_windows([cells], channel_axis, missing_of(node))
    return keys | channel_keys([Channel(window=window) for window in windows], cells.dtype)


def _warn_of_names(axes: Sequence[Document], where: str) -> None:
    """ngio knows only OME's letters, and takes any other name for an axis of space."""
    names = tuple(axis["name"] for axis in axes)
    if any(
        name not in set(ome.AXIS_ORDER) and (axis["type"] != "space" or name.lower() in set("zyx"))
        for name, axis in zip(names, axes, strict=True)
    ):
        warnings.warn(
            f"{where} keeps the axis names {names}, which ngio rejects or misreads. To get t, c, "
            "z, y and x, convert it with axes.",
            stacklevel=2,
        )


def _types(axes: Sequence[Document]) -> list[str]:
    return [axis["type"] for axis in axes]


def _array_as_image(dataset: Dataset) -> Dataset:
    node = dataset.arrays[""]
    axes = image_axes(node, dataset.where)
    return replace(
        dataset,
        arrays={"0": replace(node, dimension_names=tuple(axis["name"] for axis in axes))},
        groups={"": ome.with_keys({}, new_image(node, "0", dataset.where))},
        files={join("0", path): file for path, file in dataset.files.items()},
    )


def owner_of(path: str, images: Container[str]) -> str:
    """The image that a label belongs to. Any other image is its own owner."""
    folder = dirname(path)
    is_label = basename(folder) == ome.LABELS and dirname(folder) in images
    return dirname(folder) if is_label else path


def _lengths(dataset: Dataset, path: str, image: ome.Image, level: ome.Level) -> dict[str, int]:
    node = dataset.arrays.get(ome.member_path(path, level.path))
    if node is None or len(node.cells.shape) != len(image.axes):
        raise MetadataError(
            f"{join(dataset.where, path)}: the level {level.path!r} is no array "
            f"with the axes {image.names}."
        )
    return dict(zip(image.names, node.cells.shape, strict=True))


def _check_axis_names(coarsen: PerAxis, images: Mapping[str, ome.Image]) -> None:
    known = dict.fromkeys(name for image in images.values() for name in image.names)
    for axis in coarsen if isinstance(coarsen, Mapping) else ():
        if isinstance(axis, str) and spelled(axis, list(known)) not in known:
            raise ArgumentError(f"coarsen: there is no axis {axis!r}; the axes are {tuple(known)}.")


def _factors_by_name(coarsen: PerAxis, names: tuple[str, ...]) -> dict[str, int]:
    if (factor := whole_number(coarsen)) is not None:
        coarsen = dict.fromkeys(names[-2:], factor)
    elif isinstance(coarsen, Mapping):
        coarsen = {
            axis: n
            for axis, n in coarsen.items()
            if spelled(axis, names) in names or not isinstance(axis, str)
        }
    factors = per_axis(coarsen, len(names), names, "coarsen")
    return {name: n for name, n in zip(names, factors, strict=True) if n and n > 1}


def _count(levels: Levels, lengths: dict[str, int], factors: dict[str, int]) -> int:
    if not factors and levels != 1:
        raise ArgumentError("coarsen needs a factor of at least 2 along some axis of each image.")
    if levels != "auto":
        return int(levels)
    count = 1
    while any(lengths[name] > _TOP_LENGTH * f ** (count - 1) for name, f in factors.items()):
        count += 1
    return count


def _replace_levels(
    dataset: Dataset, path: str, image: ome.Image, steps: list[dict[str, int]], is_label: bool
) -> None:
    multiscale, *others = ome.multiscales_of(dataset.groups[path])
    shared = {name for other in others for name in ome.level_paths(other)}
    for old in set(ome.level_paths(multiscale)[1:]) - shared:
        dataset.arrays.pop(ome.member_path(path, old), None)
    attributes = ome.without_coarser_levels(dataset.groups[path])
    added, method = _add_levels(dataset, path, image, attributes, steps, is_label)
    dataset.groups[path] = ome.with_more_levels(attributes, added, method)


def continue_label(dataset: Dataset, path: str, image: ome.Image | None) -> None:
    """Give the label at `path`, within `dataset` itself, the levels of its image that it lacks."""
    label = ome.read_image(dataset.groups[path], path)
    if image and label and len(label.levels) < len(image.levels):
        attributes = dataset.groups[path]
        steps = level_factors(image)[len(label.levels) - 1 :]
        added, _ = _add_levels(dataset, path, label, attributes, steps, True)
        dataset.groups[path] = ome.with_more_levels(attributes, added)


def _add_levels(
    dataset: Dataset,
    path: str,
    image: ome.Image,
    attributes: Document,
    steps: list[dict[str, int]],
    is_label: bool,
) -> tuple[list[ome.Level], Method]:
    """After the last level that `attributes` list, one for each of the `steps`' factors."""
    where, added = join(dataset.where, path), []
    *_, level = listed = ome.own_levels(attributes, len(image.axes))
    parent = ome.member_path(path, level.path)
    shape = tuple(_lengths(dataset, path, image, level).values())
    method, derived = _method(dataset.arrays[parent], is_label, where), {}
    meaning = {key: v for key, v in dataset.arrays[parent].attributes.items() if key in _MEANING}
    marked = marks_of(dataset.arrays[parent])
    for number, by_name in enumerate(steps, len(listed)):
        factors = _factors(image, shape, by_name, where)
        level = level.coarsened(_level_name(image.levels[0].path, number), factors)
        shape, new = grid_shape(shape, factors), ome.member_path(path, level.path)
        if new in dataset.arrays or new in dataset.groups or new in dataset.files:
            raise ExistsError(
                f"{where}: {level.path!r} is in the way of level {number}. Rename it."
            )
        derive = functools.partial(Coarsened, factors=factors, method=method, marked=marked)
        derived[new], parent = DerivedNode(parent, shape, derive, meaning), new
        added.append(level)
    dataset.derived.update(derived)
    return added, method


def _method(node: ArrayNode, is_label: bool, where: str) -> Method:
    dtype = node.cells.dtype
    if dtype.kind not in "biufc":
        raise ArgumentError(f"{where}: levels need numbers, and the image holds {dtype}.")
    return "mode" if is_label or dtype.kind == "b" else "mean"


def _factors(image: ome.Image, shape: Shape, by_name: dict[str, int], where: str) -> Shape:
    """An axis that is down to one cell keeps its scale."""
    factors = tuple(
        by_name.get(name, 1) if n > 1 else 1 for name, n in zip(image.names, shape, strict=True)
    )
    for axis, factor in zip(image.axes, factors, strict=True):
        if factor > 1 and axis.get("type") == "channel":
            raise ArgumentError(f"coarsen: {axis['name']!r} counts channels, so its factor is 1.")
    if (cells := math.prod(map(min, factors, shape))) > _MAX_BLOCK_CELLS:
        raise ArgumentError(
            f"coarsen: one pixel of {where} would stand for {cells:,} of the level before; the "
            f"limit is {_MAX_BLOCK_CELLS:,}. Use smaller factors and more levels."
        )
    return factors


def _level_name(first: str, number: int) -> str:
    """After "0" comes "1", and after "s0" "s1"."""
    counted = re.fullmatch(r"([^\d/]*)(\d+)", first)
    return f"{counted[1]}{int(counted[2]) + number}" if counted else str(number)
