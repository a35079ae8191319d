"""Run a function over an image that is larger than memory, tile by tile.

On one machine all tiles form one stream, so the function sees each of them once. On a cluster a
task is a *region* of whole shards, and the tiles on its border are computed on both sides.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.array import Array, stored_of
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.axes import Names, PerAxis
from shardwise.format.compressors import Compressors
from shardwise.format.dtypes import storable_dtype
from shardwise.format.geometry import Geometry, Shape, ceil_div
from shardwise.format.metadata import new_array
from shardwise.jobs.journal import Journal
from shardwise.jobs.runner import Job, progress_bar
from shardwise.jobs.shard_log import ShardLog
from shardwise.jobs.source import Source
from shardwise.jobs.target import Target
from shardwise.layout.choose import Chunks, Shards, choose_layout, is_auto
from shardwise.opening import open_array
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access, Store
from shardwise.text import Size, parse_size
from shardwise.tiles.blending import Blend, BlendName, check_blend
from shardwise.tiles.model import Model, Results, Stitcher
from shardwise.tiles.tiling import MAX_TILES, Tile, TileGrid, check_count

# A region is at least this many tiles long, so that most of its tiles are its own.
_REGION_TILES = 3


def map_tiles(
    fn: Callable[[NDArray[Any]], Any],
    source: Any,
    target: Any,
    *,
    tile: PerAxis,
    overlap: PerAxis = 0,
    blend: BlendName = "crop",
    batch_size: int = 1,
    chunks: Chunks = "auto",
    shards: Shards = "auto",
    compressors: Compressors = "auto",
    memory: Size = "1GB",
    scheduler: Any = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
    fsync: bool = True,
    locking: bool = True,
) -> Array:
    """Call `fn` on batches `(n, *tile)` of `source`, and stitch its results into `target`.

    An axis that `tile` leaves out passes whole, and only such an axis may change its length.
    An opened `target` is written into. Any other is created with the type that `fn` returns, and
    opens only once it is complete.
    """
    if not callable(fn):
        raise ArgumentError(f"fn must be a function, not a {type(fn).__name__}.")
    check_blend(blend)
    image = stored_of(open_array(source))
    names = image.metadata.dimension_names
    grid = TileGrid(image.geometry.shape, tile, overlap, None, names)
    job = Job(parse_size(memory, "memory"), scheduler, resume, overwrite, progress)
    model = Model(fn, image, grid.tile, check_count(batch_size, "batch_size"), job.memory)

    grid.check_size(MAX_TILES)

    if _is_array(target):
        stored = stored_of(
            open_array(target, "r+", storage_options=storage_options, fsync=fsync, locking=locking)
        )
        if not all(map(is_auto, (chunks, shards, compressors))):
            raise ArgumentError("An opened target keeps its own chunks, shards and compressors.")
        _check_opened(stored, image, grid, job)
        stitcher = _stitcher(model, grid, blend, stored)
        with Journal(stored.store, rivals="share") as journal:
            if not (resume and journal.resume(_settings(stitcher), [stitcher.source])):
                journal.start(_settings(stitcher), [stitcher.source])
            _run(stitcher, job, journal, None)
        return Array(stored)

    new = Target(
        open_store(target, Access(True, fsync, locking), storage_options), job, [image.store]
    )
    first = next(model.results([grid.nth(0)]), None) if len(grid) else None
    shape, dtype = _result_like(grid, *first) if first else (grid.shape, image.metadata.dtype)
    layout = image.geometry.chunks, image.geometry.shards if image.metadata.index else None
    stored = output_array(new.work, shape, dtype, names, layout, chunks, shards, compressors)
    stitcher = _stitcher(model, grid, blend, stored)
    with new.claim(_settings(stitcher), [stitcher.source]) as journal:
        _run(stitcher, job, journal, first[1] if first else None)
        new.publish({"": stored.metadata.document})
    return Array(StoredArray(new.store, stored.metadata))


def _stitcher(model: Model, grid: TileGrid, blend: BlendName, target: StoredArray) -> Stitcher:
    sizes = [None if whole else n for whole, n in zip(grid.whole_axes, grid.tile, strict=True)]
    out = TileGrid(target.geometry.shape, sizes, grid.overlap, target.geometry.shards, None)
    know = Source.unlisted if _is_same(target, model.source) else Source.of_array
    return Stitcher(model, target, Blend(blend, out, target.metadata.dtype), know(model.source))


def _is_array(target: Any) -> bool:
    zarr = sys.modules.get("zarr")  # It is slow to import, and is loaded if it made the target.
    return isinstance(target, (Array, zarr.Array) if zarr else Array)


def _is_same(one: StoredArray, other: StoredArray) -> bool:
    return one.store.holds(other.store) and other.store.holds(one.store)


def _keeps_tiled_axes(grid: TileGrid, found: Shape, expected: Shape) -> bool:
    return len(found) == len(expected) and all(
        n == wanted or (whole and n > 0)
        for n, wanted, whole in zip(found, expected, grid.whole_axes, strict=True)
    )


def _result_like(grid: TileGrid, tile: Tile, values: NDArray[Any]) -> tuple[Shape, np.dtype[Any]]:
    """The shape and type of the whole result, given one tile of it."""
    if not _keeps_tiled_axes(grid, values.shape, grid.tile):
        raise ArgumentError(
            f"fn returned shape {values.shape} for {tile}, which has shape {grid.tile}. Only an "
            "axis that tile leaves out, or gives as None, may change its length."
        )
    lengths = zip(grid.whole_axes, values.shape, grid.shape, strict=True)
    return tuple(new if whole else old for whole, new, old in lengths), storable_dtype(values.dtype)


def _check_opened(target: StoredArray, source: StoredArray, grid: TileGrid, job: Job) -> None:
    target.check_writable()
    if not _keeps_tiled_axes(grid, target.geometry.shape, grid.shape):
        raise ArgumentError(
            f"The target has shape {target.geometry.shape} and the source {grid.shape}. They may "
            "differ only on an axis that tile leaves out, or gives as None."
        )
    if not _is_same(target, source):
        return
    if any(grid.overlap):
        raise ArgumentError(
            f"The target {target.store} is the source, so tiles of {grid.tile} that overlap by "
            f"{grid.overlap} would read each other's results. Choose another target."
        )
    if job.resume or job.scheduler is not None:
        raise ArgumentError(
            f"The target {target.store} is the source, and with resume or a scheduler a shard "
            "may go through fn twice. Choose another target."
        )


def _settings(stitcher: Stitcher) -> dict[str, Any]:
    target = stitcher.target
    return {
        "tile": stitcher.model.tile,
        "overlap": stitcher.blend.grid.overlap,
        "blend": stitcher.blend.name,
        "result shape": target.geometry.shape,
        "result dtype": str(target.metadata.dtype),
        "chunks": target.geometry.chunks,
        "shards": target.geometry.shards,
        "compressors": target.metadata.document["codecs"],
    }


def _run(stitcher: Stitcher, job: Job, journal: Journal, first: NDArray[Any] | None) -> None:
    """`first` is the function's result for the first tile, if that has been computed."""
    if job.scheduler is None:
        job.run(journal, functools.partial(_run_stream, stitcher, first, job.progress), 1, 1)
    else:
        count = _regions(stitcher).shard_count
        job.run(journal, functools.partial(_run_region, stitcher), count, 1, "regions")


@dataclass(frozen=True)
class _Unfinished:
    """The shards that are left, of which there may be millions."""

    log: ShardLog

    def __contains__(self, shard: Any) -> bool:
        return bool(self.log.left("", [shard]))


def _run_stream(
    stitcher: Stitcher, first: NDArray[Any] | None, progress: bool | None, _: int, log: ShardLog
) -> None:
    """The only task on one machine."""
    grid, shards = stitcher.blend.grid, _Unfinished(log)
    known = {} if first is None else {grid.nth(0): first}
    # A last tile shifts onto cells of those before it, so in place it must be read first.
    backward = _is_same(stitcher.target, stitcher.model.source)
    tiles = functools.partial(stitcher.tiles_for, shards, backward=backward)

    with progress_bar("tiles", len(grid), progress) as advance:

        def results() -> Results:
            fresh = stitcher.model.results(itertools.dropwhile(known.__contains__, tiles()))
            for result in itertools.chain(known.items(), fresh):
                yield result
                advance(1)

        if log.done(""):
            advance(len(grid) - sum(1 for _ in tiles()))
        stitcher.write(results(), shards, log)


def _run_region(stitcher: Stitcher, region: int, log: ShardLog) -> None:
    box = _regions(stitcher).shard_box(region)
    if shards := set(log.left("", stitcher.target.geometry.shards_touched(box))):
        stitcher.write(stitcher.model.results(stitcher.tiles_for(shards, box)), shards, log)


def _regions(stitcher: Stitcher) -> Geometry:
    """The target as if regions were its shards."""
    geometry = stitcher.target.geometry
    lengths = tuple(
        axis.shard * ceil_div(1 if axis.size == 1 else _REGION_TILES * axis.size, axis.shard)
        for axis in stitcher.blend.grid.axes
    )
    return Geometry(geometry.shape, geometry.shards, lengths)


def output_array(
    store: Store,
    shape: Shape,
    dtype: np.dtype[Any],
    names: Names,
    source_layout: tuple[Shape, Shape | None],
    chunks: Chunks,
    shards: Shards,
    compressors: Compressors,
) -> StoredArray:
    """Nothing is stored yet. A sharded source's layout is kept unless the user gives another."""
    if is_auto(chunks) and is_auto(shards) and source_layout[1]:
        chunks, shards = source_layout
    layout = choose_layout(shape, dtype, chunks, shards, names, store.storage)
    stored = StoredArray(store, new_array(shape, dtype, *layout, compressors, None, names))
    stored.coder(writing=True)  # Unknown codecs fail here, before anything is replaced.
    return stored
