"""Label the objects of images that are larger than memory, in two passes over their tiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardwise.array import Array
from shardwise.errors import ArgumentError, ExistsError, needs_extra
from shardwise.format.axes import PerAxis
from shardwise.format.compressors import Compressors
from shardwise.format.dtypes import storable_dtype
from shardwise.format.geometry import ceil_div
from shardwise.group import Group
from shardwise.jobs.file_target import FileTarget
from shardwise.jobs.journal import Journal
from shardwise.jobs.runner import Job, progress_bar
from shardwise.jobs.shard_log import ShardLog
from shardwise.jobs.source import Source
from shardwise.jobs.target import check_apart
from shardwise.kernel import thread_count
from shardwise.layout.choose import Chunks, Shards
from shardwise.opening import open as open_node
from shardwise.stores import StorageOptions
from shardwise.stores.base import Access
from shardwise.stores.local.trees import remove_tree
from shardwise.text import Size, parse_size
from shardwise.threads import map_all, run_all
from shardwise.tiles.images import find_images
from shardwise.tiles.model import Call, Model, find_sources, open_models, probed
from shardwise.tiles.segment.label_target import LabelTarget
from shardwise.tiles.segment.numbering import Numbering
from shardwise.tiles.segment.runs import MAX_CELLS
from shardwise.tiles.segment.scratch import FOLDER, Scratch, check_labels, joined_axes
from shardwise.tiles.segment.table import header, open_table, table_parts
from shardwise.tiles.stitcher import Output, Stitcher, stitch
from shardwise.tiles.targets import (
    NewTarget,
    OpenedTarget,
    Storing,
    TiledResult,
    open_target,
    settings_of,
)

_AnyTarget = NewTarget | OpenedTarget | LabelTarget


def segment(
    fn: Callable[..., Any],
    source: Any,
    target: Any = None,
    *,
    labels: str | None = None,
    tile: PerAxis,
    overlap: PerAxis,
    match: float = 0.5,
    dtype: DTypeLike = "uint32",
    batch_size: int = 1,
    skip_empty: bool = False,
    table: Any = None,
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
) -> Array | Group:
    """Label objects tile by tile, and give each one id across the tiles' borders.

    In each image the ids run from 1, without gaps. This returns the target or, with `labels`, the
    source's group.

    Args:
        fn: Takes a batch `(n, *tile)` of each source, and gives each object of a tile its own
            integer, and the background 0. It may drop the axes that pass whole.
        source: An array, an OME-Zarr image or a plate, or a tuple of these.
        target: A path or URL, which opens only once it is complete, or an opened array.
        labels: In place of a target, the name of an OME-Zarr label to add to each image.
        tile: The shape of a tile, as a tuple or by axis. An axis that is left out passes whole,
            and objects are never joined along one where the tile's length is 1.
        overlap: The pixels that neighbouring tiles share, best about the width of an object.
        match: Objects of two tiles are one if their intersection over union, within the shared
            pixels, is above this. Use 0 for connected components.
        dtype: The integer type of the ids. An opened target has its own.
        batch_size: The most tiles in a batch.
        skip_empty: Do not call `fn` for a tile where the first source stores no chunk.
        table: A CSV file to list each object in, with its image, id, size, box and centre.
        chunks: The unit of compression and of reading; by default a sharded source's.
        shards: The shape of one file, or None for a file for each chunk.
        compressors: The codecs, such as "fast".
        memory: The budget for batches and for what waits to be written. `fn` comes on top.
        scheduler: A Dask client or its scheduler's address, to run on a cluster.
        resume: Go on with an interrupted run that had the same source and settings.
        overwrite: Replace the target or the label, the table, or an unfinished run.
        progress: Whether to show a bar; by default, on a terminal.
        storage_options: Options for the URL that is written to.
        fsync: Whether writes wait for the disk.
        locking: Whether the job claims its target, and writers take locks.

    Examples:
        >>> from scipy import ndimage
        >>> mask = sw.create_array("mask.zarr", data=np.array([1, 0, 1, 1, 1, 1, 0, 1]))
        >>> def components(batch):
        ...     return [ndimage.label(tile)[0] for tile in batch]
        >>> sw.segment(components, mask, "ids.zarr", tile=4, overlap=1, match=0)[...]
        array([1, 0, 2, 2, 2, 2, 0, 3], dtype=uint32)
    """
    with needs_extra("segment"):
        import scipy.sparse.csgraph  # noqa: F401

    call, ids = Call(fn, None, batch_size), storable_dtype(dtype)
    if (target is None) == (labels is None):
        raise ArgumentError("segment needs either a target or labels=, the name of a new label.")
    if not isinstance(match, Real) or not 0 <= match <= 1:
        raise ArgumentError(f"match is {match!r}; expected an intersection over union from 0 to 1.")
    job = Job(parse_size(memory, "memory"), scheduler, resume, overwrite, progress)
    storing, access = Storing(chunks, shards, compressors), Access(True, fsync, locking)
    into: _AnyTarget
    if labels is None:
        found = find_sources(source)
        into = open_target(target, found, storing, job, access, storage_options, as_labels=True)
        check_apart(into.store, [place for each in found for place in each.dataset.places])
    else:
        first, *others = source if isinstance(source, tuple) and source else (source,)
        node = open_node(first, "r+", storage_options=storage_options, fsync=fsync, locking=locking)
        into = LabelTarget(node, labels, storing, job)
        found = [into.source, *map(find_images, others)]
    if isinstance(into, OpenedTarget):
        ids = into.stored.metadata.dtype
    if ids.kind not in "iu":
        raise ArgumentError(f"The ids for {into.store} would be {ids}; expected an integer type.")
    apart = [into.store, *(place for each in found for place in each.dataset.places)]
    file = None
    if table is not None:
        file = open_table(table, access, storage_options, overwrite or resume, apart)
    models = open_models(call, found, tile, overlap, 1, skip_empty, job)
    for model in models:
        _check_tiles(model)
    models = probed(models, job)
    places = {model: _place(model, into, ids) for model in models}
    images = map_all(
        lambda model: _Segmentation.of(model, places[model]), models, into.store.concurrency
    )
    with file.claim() if file else nullcontext():
        return _run(images, into, float(match), file, job)


@dataclass(frozen=True)
class _Segmentation:
    model: Model
    sources: list[Source]
    placed: TiledResult
    scratch: Scratch

    @classmethod
    def of(cls, model: Model, placed: TiledResult) -> _Segmentation:
        scratch = Scratch(placed.stored.store.child(FOLDER), placed.grid, model.numbers)
        return cls(model, list(map(Source.of_array, model.sources)), placed, scratch)


def _check_tiles(model: Model) -> None:
    grid, where = model.grid, model.image.location
    if bare := [axis for axis in joined_axes(grid) if not grid.overlap[axis]]:
        raise ArgumentError(
            f"The tiles {grid.tile} of {where} have no overlap along axis {bare[0]}, so objects "
            "could not be joined there. Give an overlap of at least 1."
        )
    if math.prod(grid.tile) > MAX_CELLS:
        raise ArgumentError(f"The tiles {grid.tile} of {where} have over {MAX_CELLS:,} pixels.")


def _place(model: Model, into: _AnyTarget, ids: np.dtype[Any]) -> TiledResult:
    [(shape, dtype)] = model.forms or [(model.grid.tile, ids)]
    axes = zip(shape, model.axes.leaders(len(shape)), strict=True)
    if not shape or any(a is None or n not in (1, model.grid.tile[a]) for n, a in axes):
        raise ArgumentError(
            f"fn returned shape {shape} for a tile of {model.image.location}. Labels have the "
            f"tile's shape, {model.grid.tile}, with or without the axes that pass whole."
        )
    placed = into.place(model, (shape, ids))
    if model.forms:
        check_labels(shape, dtype, placed.grid, lambda: model.name(next(iter(model.numbers), 0)))
    return placed


def _run(
    images: list[_Segmentation],
    into: _AnyTarget,
    match: float,
    table: FileTarget | None,
    job: Job,
) -> Array | Group:
    places, workers = [image.placed for image in images], into.store.concurrency
    columns = header(places) if table else []
    settings = settings_of([image.model for image in images], places)
    settings |= {"match": match, "table": table and str(table)}
    sources = [source for image in images for source in image.sources]
    with into.claim(settings, sources) as journal:
        notes = journal.notes
        if table and not (job.overwrite or notes.get("table")) and table.folder.stat(table.name):
            raise ExistsError(f"{table} already exists. To replace it, use overwrite.")
        if not notes.get("built"):
            _first_pass(images, job, journal)
            run_all(Source.check, sources, workers)  # One that is gone looks empty.
            numberings = [Numbering.of(image.scratch.load(), match) for image in images]
            stitch(
                [_stitcher(*pair, job) for pair in zip(images, numberings, strict=True)],
                job,
                journal,
                "ids",
            )
            if isinstance(into, LabelTarget):
                into.add_levels(journal)
            if table:
                notes["table"] = True  # From here on, a resumed job may find its own.
                journal.save()
                listed = zip((image.model.image for image in images), numberings, strict=True)
                table.write(table_parts(columns, listed))
            notes["built"] = True  # A resumed job must not look for the scratch once it is gone.
            journal.save()
        run_all(remove_tree, [image.scratch.store for image in images], workers)
        return into.publish()


def _first_pass(images: list[_Segmentation], job: Job, journal: Journal) -> None:
    """On one machine a task is an image, and on a cluster enough packs to fill a batch."""
    is_here, tasks = job.scheduler is None, []
    for image in images:
        packs, batch = image.scratch.packs, image.model.call.batch_size
        step = max(1, len(packs)) if is_here else ceil_div(batch, image.scratch.pack_rows)
        tasks += [(image, packs[at : at + step]) for at in packs[::step]]
    total = sum(len(image.model.numbers) for image in images)
    with progress_bar("tiles", total, is_here and job.progress) as advance:
        task = functools.partial(_fill_packs, tasks, advance)
        job.run(journal, task, len(tasks), 1, "" if is_here else "groups of tiles")


def _fill_packs(
    tasks: list[tuple[_Segmentation, range]],
    advance: Callable[[int], None],
    number: int,
    log: ShardLog,
) -> None:
    image, packs = tasks[number]
    image.scratch.fill(image.model, image.sources, packs, log, advance)


def _stitcher(image: _Segmentation, numbering: Numbering, job: Job) -> Stitcher:
    stored = image.placed.stored
    if numbering.count > np.iinfo(dtype := stored.metadata.dtype).max:
        raise ArgumentError(
            f"{image.model.image.location} has {numbering.count:,} objects, which is more than "
            f"{dtype} holds. Choose a larger dtype, and start again with overwrite."
        )
    nbytes = math.prod(image.placed.grid.tile) * dtype.itemsize
    ahead = max(1, min(max(thread_count(), stored.store.concurrency), job.memory // 4 // nbytes))
    live = None if stored.metadata.fill else numbering.live
    output = Output.of(image.model.image.path, image.placed, "crop", live)
    produce = functools.partial(numbering.pieces, dtype, ahead)
    return Stitcher(produce, [output], [], job.memory // 2)
