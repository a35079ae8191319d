"""What the browser shows of a dataset: a layer for each channel, and for each label image.

Neuroglancer knows few types, codecs, units and names of axes, and no plates. So it is not given
the stored data, but each layer as a plain image of its own, whose tiles are cut on request.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.array import Array, stored_of
from shardwise.copying.dataset import ArrayNode, Cells, Dataset
from shardwise.errors import ArgumentError, MetadataError
from shardwise.format import ome
from shardwise.format.cf import Decoding, decoding_of
from shardwise.format.documents import Document
from shardwise.format.geometry import Box, Shape, ceil_div
from shardwise.group import Group, store_of
from shardwise.ome.calibration import usual_color
from shardwise.ome.open_levels import open_scene
from shardwise.ome.stored_image import Pyramid
from shardwise.ome.units import Quantity, unit_name
from shardwise.ome.windows import sample_windows
from shardwise.sources.joined import Arranged

_MOST_LAYERS = 64  # With more channels than this, they are an axis to scroll along.
_MOST_VISIBLE = 8
_TILE_SIDE, _MOST_TILE_SIDE, _TILE_CELLS = 256, 2048, 1 << 22
_DRAWABLE = ("uint8", "int8", "uint16", "int16", "uint32", "int32")


@dataclass(frozen=True)
class Layer:
    image: ome.Image  # In metres, seconds or no unit. The last two axes are drawn.
    levels: list[Cells]
    display: ome.ChannelDisplay
    is_label: bool = False
    colors: dict[int, list[float]] = field(default_factory=dict)  # Of labels.


@dataclass(frozen=True)
class _Tiles:
    """Cells in a type that can be drawn, and in tiles that suit both the source and the screen."""

    cells: Cells
    dtype: np.dtype[Any]
    decoding: Decoding | None

    @property
    def shape(self) -> Shape:
        return self.cells.shape

    @property
    def chunks(self) -> Shape:
        *leading, height, width = map(min, self.cells.chunks, self.shape)
        plane = [min(_MOST_TILE_SIDE, n * ceil_div(_TILE_SIDE, n)) for n in (height, width)]
        depth = [min(n, _TILE_SIDE, _TILE_CELLS // math.prod(plane)) for n in leading[-1:]]
        return (*[1] * len(leading[:-1]), *depth, *plane)

    def __getitem__(self, box: Box) -> NDArray[Any]:
        values = np.asarray(self.cells[box])
        with np.errstate(all="ignore"):
            values = np.abs(values) if values.dtype.kind == "c" else values
            return (self.decoding.floats(values) if self.decoding else values).astype(self.dtype)


@dataclass(frozen=True)
class _Sliced:
    """A plate's mosaic, which has no chunks of its own."""

    mosaic: Any
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def chunks(self) -> Shape:
        return (*[1] * (len(self.shape) - 2), 2 * _TILE_SIDE, 2 * _TILE_SIDE)

    def __getitem__(self, box: Box) -> Any:
        return self.mosaic[box]


def open_layers(node: Array | Group, name: str) -> list[Layer]:
    """The first layer has the axes of them all."""
    if isinstance(node, Array):
        return _array_layers({name: node}, str(store_of(node)))
    if not (
        ome.multiscales_of(node.attrs) or ome.is_plate(node.attrs) or ome.is_series(node.attrs)
    ):
        arrays = {key: member for key, member in node.items() if isinstance(member, Array)}
        return _array_layers(arrays, str(store_of(node)))
    scene = open_scene(node)
    image = scene.open_image()
    if not all(map(_can_show, image.arrays)):
        raise _nothing_to_show(str(store_of(node)))
    if ome.is_label(node.attrs):
        return [_label_layer(image, image, name)]
    labels = {name: scene.open_labels(name) for name in scene.label_names()}
    shown = (_label_layer(p, image, n) for n, p in labels.items() if all(map(_can_show, p.arrays)))
    return [*_channel_layers(image, name), *shown]


def layers_dataset(layers: list[Layer]) -> Dataset:
    """An image for each layer, under its number."""
    arrays = {
        f"{number}/{level.path}": ArrayNode(cells)
        for number, layer in enumerate(layers)
        for level, cells in zip(layer.image.levels, layer.levels, strict=True)
    }
    groups = {str(n): {"ome": ome.dump_image(layer.image)} for n, layer in enumerate(layers)}
    return Dataset(arrays, groups)


def _array_layers(arrays: dict[str, Array], where: str) -> list[Layer]:
    """The largest array, and hidden behind it those that have the same axes."""
    if not (arrays := {name: array for name, array in arrays.items() if _can_show(array)}):
        raise _nothing_to_show(where)
    first, *others = sorted(arrays, key=lambda name: -arrays[name].size)
    model = arrays[first]
    names = model.dimension_names or [None] * model.ndim
    # "c" would be a guess, and would turn the axis into layers.
    usual = [*(f"d{n}" for n in range(model.ndim)), *"zyx"][-model.ndim :]
    axes = tuple(ome.new_axis(name or default) for name, default in zip(names, usual, strict=True))
    image = ome.Image(axes, (ome.Level("0", (1.0,) * model.ndim, (0.0,) * model.ndim),))
    layers = list(_channel_layers(Pyramid([model], image, {}), first))
    for name in others:
        array = arrays[name]
        is_alike = (array.shape, array.dimension_names) == (model.shape, model.dimension_names)
        if is_alike and len(layers) < _MOST_LAYERS:
            more = _channel_layers(Pyramid([array], image, {}), name)
            layers += [replace(one, display=one.display._replace(visible=False)) for one in more]
    return layers


def _channel_layers(pyramid: Pyramid, name: str) -> Iterator[Layer]:
    shape, axes = pyramid.arrays[0].shape, pyramid.image.axes
    axis = next((n for n, a in enumerate(axes) if a.get("type") == "channel"), None)
    if axis is not None and (shape[axis] > _MOST_LAYERS or len(shape) < 3):
        axis = None
    count, stated = 1 if axis is None else shape[axis], ome.read_channels(pyramid.attributes)
    dtype, decoding = pyramid.arrays[0].dtype, _decoding(pyramid.arrays[0])
    dtype = np.dtype(dtype.name if dtype.name in _DRAWABLE and not decoding else "float32")
    kept, visible = [n for n in range(len(shape)) if n != axis], 0
    for number in range(count):
        levels: list[Cells] = [_Tiles(c, dtype, decoding) for c in _cells(pyramid, kept, number)]
        given = stated[number] if number < len(stated) else ome.ChannelDisplay()
        visible += (is_active := given.visible is not False)
        display = ome.ChannelDisplay(
            given.name or (f"{name} [{number}]" if count > 1 else name),
            given.color or f"#{usual_color(number, count)}",
            given.window or sample_windows([levels[-1]], None)[0],
            is_active and visible <= _MOST_VISIBLE,
        )
        yield Layer(_placed(pyramid, kept, pyramid.image), levels, display)


def _label_layer(labels: Pyramid, image: Pyramid, name: str) -> Layer:
    """Along an axis where labels have one plane, they are shown on all of the image's."""
    shape, dtype = labels.arrays[0].shape, labels.arrays[0].dtype
    kept = [n for n, length in enumerate(shape) if length > 1 or n >= len(shape) - 2]
    unsigned = np.dtype(f"u{dtype.itemsize}")
    levels: list[Cells] = [_Tiles(cells, unsigned, None) for cells in _cells(labels, kept, 0)]
    colors = ome.label_colors(labels.attributes)
    return Layer(_placed(labels, kept, image.image), levels, ome.ChannelDisplay(name), True, colors)


def _cells(pyramid: Pyramid, kept: list[int], held: int) -> list[Cells]:
    levels = (a if isinstance(a, Array) else _Sliced(a, a.shape, a.dtype) for a in pyramid.arrays)
    return [Arranged(level, tuple(kept), held) for level in levels]


def _placed(pyramid: Pyramid, kept: list[int], owner: ome.Image) -> ome.Image:
    """Axes and levels as Neuroglancer takes them. Labels share their `owner`'s axes by name."""
    own, axes, sizes = pyramid.image, list[Document](), []
    for n in kept:
        name, unit = own.names[n], unit_name(own.axes[n].get("unit"))
        place = owner.names.index(name) if name in owner.names else len(owner.names) + n
        shared = unit_name(owner.axes[place].get("unit")) if name in owner.names else unit
        base = next((b for b in ("meter", "second") if Quantity(1, shared).to(b)), None)
        sizes.append(base and (Quantity(1, unit).to(base) or Quantity(1, shared).to(base)))
        if not re.fullmatch("[a-zA-Z][a-zA-Z0-9_]*", str(name)) or own.names.count(name) > 1:
            name = f"axis_{n if own.names.count(name) > 1 else place}"
        axes.append({"name": name} | ({"unit": base} if base else {}))
    levels, first = [], own.levels[0]
    for number, (level, array) in enumerate(zip(own.levels, pyramid.arrays, strict=True)):
        if number and level.scale == first.scale:  # Old versions of OME-Zarr state no scales.
            factors = list(map(ome.shrinkage, pyramid.arrays[0].shape, array.shape))
            level = first.coarsened(level.path, factors)
        units = [(n, size or 1.0) for n, size in zip(kept, sizes, strict=True)]
        scale = tuple(abs(level.scale[n] or 1) * size for n, size in units)
        levels.append(
            ome.Level(str(number), scale, tuple(level.translation[n] * s for n, s in units))
        )
    return ome.Image(tuple(axes), tuple(levels))


def _decoding(array: Any) -> Decoding | None:
    """Of an array that is packed, or that marks missing values."""
    with suppress(MetadataError):
        if isinstance(array, Array) and array.dtype.kind in "iuf":
            decoding = decoding_of(stored_of(array))
            return decoding if decoding.is_packed or decoding.missing else None
    return None


def _can_show(array: Any) -> bool:
    return array.dtype.kind in "biufc" and len(array.shape) >= 2 and 0 not in array.shape


def _nothing_to_show(where: str) -> ArgumentError:
    return ArgumentError(
        f"There is nothing to draw in {where}. The viewer needs an OME-Zarr image, well or plate, "
        "or an array of numbers with two or more axes. Name one of those."
    )
