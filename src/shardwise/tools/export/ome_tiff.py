"""Write one image as a tiled OME-TIFF, with its coarser levels below each plane."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, Self

import numpy as np
import tifffile
from numpy.typing import NDArray

from shardwise.copying.any_array import stored_behind
from shardwise.copying.block_size import largest_block
from shardwise.copying.dataset import Cells, Dataset
from shardwise.errors import ArgumentError, ExistsError, MetadataError, StoreError
from shardwise.format import ome
from shardwise.format.geometry import (
    Box,
    Shape,
    c_strides,
    ceil_div,
    grid_shape,
    split_box,
    whole_box,
)
from shardwise.jobs.file_target import FileTarget, folder_and_name
from shardwise.jobs.runner import Job, progress_bar
from shardwise.jobs.source import Source
from shardwise.kernel import thread_count
from shardwise.nodes.documents import find_node
from shardwise.ome.downsample import Coarsened, Method
from shardwise.ome.units import Quantity, unit_name
from shardwise.ome.windows import marks_of
from shardwise.sources.joined import Arranged
from shardwise.stores import StorageOptions
from shardwise.stores.base import Access, Store
from shardwise.text import first_of
from shardwise.tools.convert import with_pyramid
from shardwise.tools.export.budget import chunk_memory
from shardwise.tools.export.ome_xml import PIXEL_TYPES, describe_image

_TILE_SIDE = 512
_READ_BYTES = 8 << 20  # Unless the source's chunks ask for more.
_TIFF_STARTS = (b"II*\0", b"II+\0", b"MM\0*", b"MM\0+")
_BY_TYPE = {"time": "t", "channel": "c", "space": "xyz"}


class TiffTarget(FileTarget):
    @classmethod
    def at(cls, location: str, options: StorageOptions, job: Job, reads: Iterable[Store]) -> Self:
        return cls(*folder_and_name(location, Access(True), options), job.overwrite, reads)

    def check_replaceable(self) -> None:
        found = self.folder.read(self.name, 0, 4)
        if found and found.size and bytes(found.data) not in _TIFF_STARTS:
            raise ExistsError(f"{self} is no TIFF file, so shardwise does not replace it.")


def write_tiff(dataset: Dataset, target: TiffTarget, job: Job) -> None:
    if "" in dataset.arrays:
        _warn_of_level(dataset)
        dataset = with_pyramid(dataset, 1, 2)
    path, where = _only_image(dataset), dataset.where
    attributes = dataset.groups[path]
    image = ome.read_image(attributes, where)
    assert image
    paths = [ome.member_path(path, level.path) for level in image.levels]
    if paths[0] not in dataset.arrays:
        raise MetadataError(f"{where} lacks the array {paths[0]!r} that its multiscales name.")
    nodes = [dataset.arrays[path] for path in paths if path in dataset.arrays]
    if any(len(node.cells.shape) != len(image.axes) for node in nodes):
        raise MetadataError(f"{where}: its levels do not all have its axes, {image.names}.")
    order, dtype = _axis_order(image, where), _pixel_type(nodes[0].cells, where)
    least = max(chunk_memory(node.cells, job.memory, where) for node in nodes)
    levels: list[Cells] = [Arranged(node.cells, order) for node in nodes]
    method: Method = "mode" if ome.is_label(attributes) else "mean"
    levels = _pyramid(levels, lambda c: Coarsened(c, (1, 1, 1, 2, 2), method, marks_of(nodes[0])))

    first = image.levels[0]
    axes = {name: n for name, n in zip(ome.AXIS_ORDER, order, strict=True) if n is not None}
    axes.pop("c", None)
    xml = describe_image(
        str(ome.multiscales_of(attributes)[0].get("name") or ""),
        levels[0].shape,
        dtype.name,
        {
            a: Quantity(first.scale[n], unit_name(image.axes[n].get("unit")))
            for a, n in axes.items()
        },
        {axis: first.translation[n] for axis, n in axes.items()},
        ome.read_channels(attributes),
    )
    sources = [Source.unlisted(stored) for node in nodes if (stored := stored_behind(node.cells))]
    with target.claim(), target.seekable() as file:
        _write_levels(file, levels, dtype, xml, max(0, job.memory - least) // 2, job.progress)
        for source in sources:
            source.check()


def _warn_of_level(dataset: Dataset) -> None:
    """`image.zarr/0` looks like a plate's `B/03/0`, but only its group knows what it measures."""
    stored = stored_behind(dataset.arrays[""].cells)
    with suppress(MetadataError, StoreError):  # What lies above may be none of the user's.
        above = stored and stored.store.parent()
        if above and ome.multiscales_of((find_node(above) or {}).get("attributes") or {}):
            warnings.warn(
                f"{dataset.where} is one level of an image, and has no pixel sizes or channel "
                f"names. To keep those, export {above}.",
                stacklevel=4,
            )


def _only_image(dataset: Dataset) -> str:
    images = [path for path, attributes in dataset.groups.items() if ome.multiscales_of(attributes)]
    labels = [path for path in images if path.split("/")[-2:-1] == [ome.LABELS]]
    images = sorted(set(images) - set(labels))
    if len(images) != 1:
        choices = first_of(images or sorted(dataset.arrays), 3) or "it has none"
        raise ArgumentError(
            f"An OME-TIFF holds one image, and {dataset.where} has {len(images):,}. Name an image "
            f"or an array in it ({choices}), or export all of it with the format zarr-v2."
        )
    if labels:
        warnings.warn(
            f"The OME-TIFF leaves out {first_of(labels, 3)}. Export labels by their own path.",
            stacklevel=4,
        )
    return images[0]


def _axis_order(image: ome.Image, where: str) -> tuple[int | None, ...]:
    """Which of the image's axes becomes each of t, c, z, y and x: by name, by type, or by place."""
    found = {name.lower(): n for n, name in enumerate(image.names) if name.lower() in set("tczyx")}
    for n in reversed(range(len(image.axes))):
        if n not in found.values():
            usual = _BY_TYPE.get(image.axes[n].get("type", ""), "")
            if not (free := [name for name in f"{usual}xyczt" if name not in found]):
                raise ArgumentError(f"{where} has the axes {image.names}, and OME-TIFF has five.")
            found[free[0]] = n
    return tuple(map(found.get, ome.AXIS_ORDER))


def _pixel_type(cells: Cells, where: str) -> np.dtype[Any]:
    if 0 in cells.shape:
        raise ArgumentError(f"{where} has the shape {cells.shape}, and a TIFF cannot be empty.")
    if (name := ome.WIDENED.get(cells.dtype.name, cells.dtype.name)) not in PIXEL_TYPES:
        raise ArgumentError(
            f"{where} holds {cells.dtype}, and OME-TIFF has only {', '.join(PIXEL_TYPES)}. "
            "Export it with the format zarr-v2."
        )
    return np.dtype(name)


def _pyramid(stored: list[Cells], halved: Callable[[Cells], Cells]) -> list[Cells]:
    """TIFF's levels all have the same planes. An image without such levels gets new ones."""
    levels = stored[:1]
    for level in stored[1:]:
        is_alike = level.shape[:3] == levels[0].shape[:3] and level.dtype == levels[0].dtype
        if is_alike and 0 < math.prod(level.shape) < math.prod(levels[-1].shape):
            levels.append(level)
    if len(levels) == 1 or len(levels) < len(stored):
        while max(levels[-1].shape[3:]) > _TILE_SIDE:
            levels.append(halved(levels[-1]))
    return levels


def _write_levels(
    file: IO[bytes],
    levels: list[Cells],
    dtype: np.dtype[Any],
    xml: bytes,
    block_bytes: int,
    progress: bool | None,
) -> None:
    total = sum(math.prod(grid_shape(level.shape, _tile_shape(level))) for level in levels)
    with (
        progress_bar("Exporting", total, progress) as advance,
        tifffile.TiffWriter(file, bigtiff=True, ome=False) as tiff,
    ):
        for level in levels:
            role: dict[str, Any] = {"subfiletype": 1}
            if level is levels[0]:
                role = {"description": xml, "subifds": len(levels) - 1 or None}
            tiff.write(
                _tiles(level, dtype, block_bytes, advance),
                shape=(math.prod(level.shape[:3]), *level.shape[3:]),
                dtype=dtype,
                tile=_tile_shape(level)[3:],
                photometric="minisblack",
                compression="zlib",
                compressionargs={"level": 1},
                metadata=None,
                software="shardwise",
                maxworkers=thread_count(),
                buffersize=_READ_BYTES,
                **role,
            )


def _tile_shape(level: Cells) -> Shape:
    return (1, 1, 1, *(min(_TILE_SIDE, 16 * ceil_div(length, 16)) for length in level.shape[3:]))


def _tiles(
    level: Cells, dtype: np.dtype[Any], block_bytes: int, advance: Callable[[int], None]
) -> Iterator[NDArray[Any]]:
    """In the file's order. Each is a copy, so that none keeps its block in memory."""
    tile = _tile_shape(level)
    for box in _blocks(level, tile, block_bytes):
        values = np.asarray(level[box])
        for part in split_box(whole_box(values.shape), tile):
            yield values[part][0, 0, 0].astype(dtype)
            advance(1)
        del values


def _blocks(level: Cells, tile: Shape, most_bytes: int) -> Iterator[Box]:
    """Runs of tiles that hold whole chunks if memory allows, so that each is decoded once."""
    grid = grid_shape(level.shape, tile)
    spans = tuple(map(min, grid_shape(level.chunks, tile), grid))
    tile_bytes = math.prod(tile) * level.dtype.itemsize
    steps = zip(spans, c_strides(grid), strict=True)
    run = max((span * stride for span, stride in steps if span > 1), default=1)
    count = min(run * max(1, _READ_BYTES // (run * tile_bytes)), most_bytes // tile_bytes)
    block = [n * length for n, length in zip(largest_block(grid, count), tile, strict=True)]
    return split_box(whole_box(level.shape), block)
