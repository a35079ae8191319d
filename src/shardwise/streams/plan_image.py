"""The documents of a streamed image, from what its user says of it. Nothing is written here."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.copying.any_array import SlicedCells
from shardwise.copying.dataset import ArrayNode, Cells, Dataset
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format import ome
from shardwise.format.axes import PerAxis, whole_number
from shardwise.format.compressors import Compressors
from shardwise.format.documents import Document, group_document, is_array
from shardwise.format.geometry import Shape, ceil_div
from shardwise.format.metadata import new_array
from shardwise.hierarchy.version_above import in_version_above
from shardwise.layout.choose import Chunks, Shards, is_auto
from shardwise.layout.growth import streamed_layout
from shardwise.nodes.documents import read_node
from shardwise.ome.calibration import Calibration, Channel, image_keys
from shardwise.ome.plan_levels import Levels, with_levels
from shardwise.sources.corrections import Corrections
from shardwise.stores.base import Store

# Levels are planned for this length of an open axis, which alone gives "auto" no reason for one.
_PLANNED_STEPS = 512


@dataclass(frozen=True)
class ImagePlan:
    limit: int | None  # The most steps, unless the first axis is open.
    root: Document
    levels: dict[str, Document]  # Finest first, and all without a step.
    derives: list[Callable[[Cells], Cells]]  # Each makes the next level's cells of its own level's.
    given: tuple[str, ...]  # Those of chunks, shards and compressors that are not "auto".

    def stored_levels(self, store: Store) -> list[StoredArray]:
        """The levels of an image that is there, which must be as planned."""

        def check(wanted: Mapping[str, Any], found: Mapping[str, Any]) -> None:
            if odd := [name for name in wanted if wanted[name] != found[name]]:
                raise ArgumentError(
                    f"Cannot resume {store}: it was started with different {', '.join(odd)}. "
                    "Use the same settings, or start again with overwrite."
                )

        root = read_node(store)
        if is_array(root) or not ome.multiscales_of(root.get("attributes") or {}):
            raise ArgumentError(f"Cannot resume {store}: it is no OME-Zarr image.")
        check(_image_facts(self.root, store), _image_facts(root, store))
        arrays = []
        for path, document in self.levels.items():
            place = store.child(path)
            arrays.append(found := StoredArray.of(place, read_node(place)))
            found.check_writable()
            wanted = _level_facts(StoredArray.of(place, document))
            check({n: wanted[n] for n in ("shape", "dtype", *self.given)}, _level_facts(found))
        return arrays


def plan_image(
    store: Store,
    shape: Mapping[str, int | None],
    dtype: Any,
    corrections: Corrections,
    levels: Levels,
    coarsen: PerAxis,
    chunks: Chunks,
    shards: Shards,
    compressors: Compressors,
) -> ImagePlan:
    names, limit, step = _parse_shape(shape)
    dtype, planned = _parse_dtype(dtype), (limit or _PLANNED_STEPS, *step)
    if absent := [axis for axis in corrections.steps if axis not in names]:
        raise ArgumentError(f"scale: the shape has no axis {absent[0]}.")
    count = planned[names.index("c")] if "c" in names else 1
    if corrections.labels and len(corrections.labels) != count:
        raise ArgumentError(
            f"channels: the shape has {count}, and the names given are {list(corrections.labels)}."
        )
    stated = Calibration(channels=[Channel()] * count if dtype.kind in "iuf" else ())
    keys = image_keys(names, [planned], dtype, corrections.calibrated(stated, count, str(store)))
    node = ArrayNode(SlicedCells(None, planned, dtype, planned), dimension_names=names)
    image = Dataset({"0": node}, {"": ome.with_keys({}, keys)}, places=(store,))
    image = in_version_above(image, store)
    image = with_levels(image, levels, coarsen)

    layout = {"chunks": chunks, "shards": shards, "compressors": compressors}
    chunk, shard = streamed_layout(step, dtype, chunks, shards, names, store.storage)
    documents = {}
    for path, lengths in ({"0": planned} | {p: n.shape for p, n in image.derived.items()}).items():
        if path != "0":
            chunk, shard = _cut_to(lengths[1:], chunk, shard)
        empty = (0, *lengths[1:])
        documents[path] = new_array(empty, dtype, chunk, shard, compressors, None, names).document
    derives = [node.derive for node in image.derived.values()]
    given = tuple(name for name, value in layout.items() if not is_auto(value))
    return ImagePlan(limit, group_document(image.groups[""]), documents, derives, given)


def _cut_to(step: Shape, chunks: Shape, shards: Shape | None) -> tuple[Shape, Shape | None]:
    """The layout of the level before, for smaller steps."""
    chunks = (chunks[0], *map(min, chunks[1:], step))
    if shards is None:
        return chunks, None
    spans = zip(map(min, shards[1:], step), chunks[1:], strict=True)
    return chunks, (shards[0], *(ceil_div(length, chunk) * chunk for length, chunk in spans))


def _parse_shape(shape: Any) -> tuple[tuple[str, ...], int | None, Shape]:
    """The names of the axes, the length of the first, and the shape of a step."""
    names = tuple(str(n).strip().lower() for n in shape) if isinstance(shape, Mapping) else ()
    is_in_order = names == tuple(letter for letter in ome.AXIS_ORDER if letter in names)
    if not is_in_order or len(names) < 3 or names[-2:] != ("y", "x"):
        raise ArgumentError(
            f"shape is {shape!r}; expected one or more of t, c and z, in that order, and then y "
            "and x, such as {'t': None, 'c': 2, 'y': 2048, 'x': 2048}."
        )
    for name, length in zip(names, shape.values(), strict=True):
        may_be_open = name == names[0] != "c"
        is_length = (whole_number(length) or 0) > 0
        if not is_length and not (length is None and may_be_open):
            raise ArgumentError(
                f"shape: {name} is {length!r}; expected a whole number above 0. Only a first axis "
                "t or z may be None."
            )
    first, *step = (length and operator.index(length) for length in shape.values())
    return names, first, tuple(step)


def _parse_dtype(given: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(given)
    except TypeError:
        dtype = np.dtype(object)
    if given is None or dtype.kind not in "biufc":
        raise ArgumentError(f"dtype is {given!r}; expected a type of numbers, such as 'uint16'.")
    return dtype.newbyteorder("=")


def _image_facts(group: Document, store: Store) -> dict[str, Any]:
    attributes = group.get("attributes") or {}
    image = ome.read_image(attributes, str(store))
    assert image
    return {
        "axes": image.names,
        "scale": (image.levels[0].scale, [axis.get("unit") for axis in image.axes]),
        "channels": [channel.name for channel in ome.read_channels(attributes)],
        "levels or coarsen": [
            (level.path, [round(a / b) for a, b in zip(level.scale, first.scale, strict=True) if b])
            for first in image.levels[:1]
            for level in image.levels
        ],
    }


def _level_facts(level: StoredArray) -> dict[str, Any]:
    metadata, geometry = level.metadata, level.geometry
    return {
        "shape": geometry.shape[1:],
        "dtype": metadata.dtype,
        "chunks": geometry.chunks,
        "shards": metadata.index and geometry.shards,
        "compressors": str(metadata.codecs),
    }
