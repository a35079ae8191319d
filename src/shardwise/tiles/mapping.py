"""Run a function over an image that is larger than memory, tile by tile."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.array import Array, stored_of
from shardwise.engine.jobs import Job
from shardwise.engine.journal import Journal
from shardwise.engine.nodes import publish_node
from shardwise.engine.stored import StoredArray
from shardwise.engine.targets import check_apart
from shardwise.errors import ArgumentError
from shardwise.format.axes import PerAxis
from shardwise.format.compressors import Compressors
from shardwise.format.dtypes import storable_dtype
from shardwise.format.geometry import Shape
from shardwise.format.layout import Chunks, Shards, is_auto
from shardwise.format.sizes import Size, parse_size
from shardwise.opening import open_array
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access
from shardwise.tiles.blending import Blend, BlendName, check_blend
from shardwise.tiles.grid import Tile, TileGrid
from shardwise.tiles.outputs import output_array
from shardwise.tiles.pipeline import Model, Pipeline
from shardwise.tiles.tiling import check_count
from shardwise.tiles.work import run_here, run_on_cluster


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

    known: dict[Tile, NDArray[Any]] = {}
    if opened := _is_array(target):
        stored = stored_of(
            open_array(target, "r+", storage_options=storage_options, fsync=fsync, locking=locking)
        )
        if not all(map(is_auto, (chunks, shards, compressors))):
            raise ArgumentError("An opened target keeps its own chunks, shards and compressors.")
        _check_opened(stored, image, grid, job)
    else:
        store = open_store(target, Access(True, fsync, locking), storage_options)
        check_apart(store, [image.store])
        first = next(model.results([grid.nth(0)]), None) if len(grid) else None
        shape, dtype = _result_like(grid, *first) if first else (grid.shape, image.metadata.dtype)
        layout = image.geometry.chunks, image.geometry.shards if image.metadata.index else None
        stored = output_array(store, shape, dtype, names, layout, chunks, shards, compressors)

    sizes = [None if whole else n for whole, n in zip(grid.whole_axes, grid.tile, strict=True)]
    out = TileGrid(stored.geometry.shape, sizes, grid.overlap, stored.geometry.shards, names)
    pipeline = Pipeline(model, stored, Blend(blend, out, stored.metadata.dtype))
    if not opened and first:
        known[out.nth(0)] = first[1]

    journal = _begin(job, pipeline, opened)
    if scheduler is None:
        # A last tile shifts onto cells of those before it, so in place it must be read first.
        run_here(pipeline, job, journal, known, backward=_is_same(stored, image))
    else:
        run_on_cluster(pipeline, job, journal)
    if not opened:
        publish_node(stored.store, stored.metadata.document)
    journal.delete()
    return Array(stored)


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


def _begin(job: Job, pipeline: Pipeline, opened: bool) -> Journal:
    source, target = pipeline.model.source, pipeline.target
    settings = {
        "source": [str(source.store), source.geometry.shape, str(source.metadata.dtype)],
        "tile": pipeline.model.tile,
        "overlap": pipeline.blend.grid.overlap,
        "blend": pipeline.blend.name,
        "result shape": target.geometry.shape,
        "result dtype": str(target.metadata.dtype),
        "chunks": target.geometry.chunks,
        "shards": target.geometry.shards,
        "compressors": target.metadata.document["codecs"],
    }
    if not opened:
        return job.begin(target.store, settings)
    journal = Journal(target.store, settings)
    if not (job.resume and journal.load()):
        journal.save()
    return journal
