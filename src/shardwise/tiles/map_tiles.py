"""Run a function over an image that is larger than memory, tile by tile.

On one machine all tiles form one stream, so the function sees each of them once. On a cluster a
task is a *region* of whole shards, and the tiles on its border are computed on both sides.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Mapping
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
from shardwise.jobs.old import Job, Journal
from shardwise.jobs.runner import progress_bar
from shardwise.jobs.target import check_apart
from shardwise.layout.choose import Chunks, Shards, choose_layout, is_auto
from shardwise.nodes.documents import publish_node
from shardwise.opening import open_array
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access, Store
from shardwise.text import Size, parse_size
from shardwise.tiles.blending import Blend, BlendName, check_blend
from shardwise.tiles.model import Model, Pipeline, Results
from shardwise.tiles.tiling import Tile, TileGrid, check_count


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


# A region is at least this many tiles long, so that most of its tiles are its own.
_REGION_TILES = 3


class _ShardSet:
    """A byte for each shard, since there may be millions."""

    def __init__(self, members: NDArray[np.bool]) -> None:
        self.members = members

    def __contains__(self, shard: Any) -> bool:
        return bool(self.members[shard])


def run_here(
    pipeline: Pipeline,
    job: Job,
    journal: Journal,
    known: Mapping[Tile, NDArray[Any]],
    *,
    backward: bool,
) -> None:
    """`known` holds the function's result for the first tile, if that has been computed."""
    shards = _unfinished(pipeline, journal)
    tiles = functools.partial(pipeline.tiles_for, shards, backward=backward)
    total = len(pipeline.blend.grid)
    left = total if shards.members.all() else sum(1 for _ in tiles())

    with journal.saving(), progress_bar("tiles", total, job.progress) as advance:

        def results() -> Results:
            fresh = pipeline.model.results(itertools.dropwhile(known.__contains__, tiles()))
            for result in itertools.chain(known.items(), fresh):
                yield result
                advance(1)

        advance(total - left)
        pipeline.write(results(), shards, lambda n: journal.finish("shards", range(n, n + 1)))


def run_on_cluster(pipeline: Pipeline, job: Job, journal: Journal) -> None:
    task = functools.partial(_run_region, pipeline, _unfinished(pipeline, journal))
    job.run(journal, "regions", task, _regions(pipeline).shard_count, 1)


def _run_region(pipeline: Pipeline, unfinished: _ShardSet, region: int) -> None:
    box = _regions(pipeline).shard_box(region)
    shards = {n for n in pipeline.target.geometry.shards_touched(box) if n in unfinished}
    pipeline.write(pipeline.model.results(pipeline.tiles_for(shards, box)), shards)


def _regions(pipeline: Pipeline) -> Geometry:
    """The target as if regions were its shards."""
    geometry = pipeline.target.geometry
    lengths = tuple(
        axis.shard * ceil_div(1 if axis.size == 1 else _REGION_TILES * axis.size, axis.shard)
        for axis in pipeline.blend.grid.axes
    )
    return Geometry(geometry.shape, geometry.shards, lengths)


def _unfinished(pipeline: Pipeline, journal: Journal) -> _ShardSet:
    """A job may be begun on one machine and resumed on a cluster, or the other way around."""

    def flags(stage: str, geometry: Geometry) -> NDArray[np.bool]:
        unfinished = np.zeros(geometry.shard_count, bool)
        for span in journal.unfinished(stage, geometry.shard_count):
            unfinished[span.start : span.stop] = True
        return unfinished.reshape(geometry.shard_grid)

    geometry, regions = pipeline.target.geometry, _regions(pipeline)
    places = zip(geometry.shard_grid, regions.chunks_per_shard, strict=True)
    region_of_shard = np.ix_(*(np.arange(count) // size for count, size in places))
    both = flags("shards", geometry) & flags("regions", regions)[region_of_shard]
    return _ShardSet(both.ravel())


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
