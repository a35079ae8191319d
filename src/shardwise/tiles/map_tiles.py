"""Run a function over images that are larger than memory, tile by tile."""

from __future__ import annotations

import functools
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from numpy.typing import NDArray

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.axes import PerAxis
from shardwise.format.compressors import Compressors
from shardwise.jobs.cluster import permitting
from shardwise.jobs.journal import Journal
from shardwise.jobs.runner import Job
from shardwise.jobs.source import Source
from shardwise.layout.choose import Chunks, Shards
from shardwise.stores import StorageOptions
from shardwise.stores.base import Access
from shardwise.text import Size, parse_size
from shardwise.threads import map_all, run_all
from shardwise.tiles.blending import Blend, BlendName, Patch, check_blend
from shardwise.tiles.model import Call, Model, find_sources, open_models, probed
from shardwise.tiles.result_axes import Zoom
from shardwise.tiles.stitcher import Output, Stitcher, stitch
from shardwise.tiles.targets import (
    NewTarget,
    OpenedTarget,
    Storing,
    TiledResult,
    open_target,
    settings_of,
)


def map_tiles(
    fn: Callable[..., Any],
    source: Any,
    target: Any,
    *,
    tile: PerAxis,
    overlap: PerAxis = 0,
    blend: BlendName = "crop",
    batch_size: int = 1,
    zoom: Zoom = 1,
    skip_empty: bool = False,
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
) -> Any:
    """Call `fn` on batches `(n, *tile)` of `source`, stitch its results, and return the target.

    Args:
        fn: Takes a batch of each source, and returns an array or a tensor. It may change or drop
            the axes that pass whole, or add one leading axis, which is named "c".
        source: An array, an OME-Zarr image or a plate, or a tuple of these.
        target: A path or URL is created with the type that `fn` returns, and opens only once it
            is complete. An opened array is written into. A dict of them takes a dict from `fn`.
        tile: The shape of a tile, as a tuple or by axis. An axis that is left out passes whole.
        overlap: The pixels of the source that neighbouring tiles share.
        blend: What a shared pixel gets: "crop", "mean", "linear", "gaussian" or "max".
        batch_size: The most tiles in a batch.
        zoom: How many times longer the results are than the tiles, such as 2 or 0.25. One number
            serves every axis that is tiled longer than 1.
        skip_empty: Give the target's fill value, without calling `fn`, to each tile where the
            first source stores no chunk.
        chunks: The unit of compression and of reading; by default a sharded source's.
        shards: The shape of one file, or None for a file for each chunk.
        compressors: The codecs, such as "fast".
        memory: The budget for batches and for what waits to be written. `fn` comes on top.
        scheduler: A Dask client or its scheduler's address, to run on a cluster.
        resume: Go on with an interrupted run that had the same source and settings.
        overwrite: Replace an array, a group or an unfinished run.
        progress: Whether to show a bar; by default, on a terminal.
        storage_options: Options for the target's URL.
        fsync: Whether writes wait for the disk.
        locking: Whether the job claims its target, and writers take locks.

    Examples:
        >>> ramp = sw.create_array("ramp.zarr", data=np.arange(4))
        >>> sw.map_tiles(lambda x: x.repeat(2, axis=1), ramp, "long.zarr", tile=2, zoom=2)[...]
        array([0, 0, 1, 1, 2, 2, 3, 3])
    """
    if isinstance(target, tuple | list):
        raise ArgumentError("Several targets must be a dict, with the keys of what fn returns.")
    named = target if isinstance(target, dict) else {None: target}
    if not named:
        raise ArgumentError("target is an empty dict; expected at least one path or array.")
    call = Call(fn, tuple(named) if named is target else None, batch_size)
    check_blend(blend)
    job = Job(parse_size(memory, "memory"), scheduler, resume, overwrite, progress)
    found = find_sources(source)
    models = open_models(call, found, tile, overlap, zoom, skip_empty, job)
    storing, access = Storing(chunks, shards, compressors), Access(True, fsync, locking)
    targets = [open_target(t, found, storing, job, access, storage_options) for t in named.values()]
    for one, other in itertools.permutations(targets, 2):
        if one.store.holds(other.store):
            raise ArgumentError(f"The targets {one.store} and {other.store} overlap.")
    if any(isinstance(each, NewTarget) for each in targets):
        models = probed(models, job)
    results = _run(models, targets, blend, job)
    return dict(zip(named, results, strict=True)) if named is target else results[0]


def _run(
    models: list[Model], targets: list[NewTarget | OpenedTarget], blend: BlendName, job: Job
) -> list[Any]:
    def is_written(array: StoredArray) -> bool:
        return any(isinstance(each, OpenedTarget) and each.is_same(array) for each in targets)

    def know(model: Model) -> list[Source]:
        return [Source.unlisted(a) if is_written(a) else Source.of_array(a) for a in model.sources]

    places = [
        [
            each.place(model, model.forms[n] if model.forms else None)
            for n, each in enumerate(targets)
        ]
        for model in models
    ]
    for placed in itertools.chain(*places):
        Blend(blend, placed.grid, placed.stored.metadata.dtype)  # It may refuse the type.
    workers = models[0].sources[0].store.concurrency
    sources = map_all(know, models, workers)
    every_source = list(itertools.chain(*sources))
    settings = settings_of(models, itertools.chain(*places)) | {"blend": blend}
    if keys := models[0].call.keys:
        settings["targets"] = list(map(str, keys))
    with ExitStack() as claims:
        journals = [claims.enter_context(each.claim(settings, every_source)) for each in targets]
        with ExitStack() as permits:
            records = [("", None), *(_follow(each, job, permits) for each in journals[1:])]
            stitchers = []
            for model, own, known in zip(models, places, sources, strict=True):
                outputs = [
                    Output.of(prefix + model.image.path, placed, blend, model.live, check)
                    for placed, (prefix, check) in zip(own, records, strict=True)
                ]
                produce = functools.partial(_pieces, model, own, outputs)
                in_place = any(map(is_written, model.sources))
                stitchers.append(
                    Stitcher(produce, outputs, known, job.memory - model.nbytes, in_place)
                )
            stitch(stitchers, job, journals[0], "tiles")
        run_all(Source.check, every_source, workers)  # One that is gone looks empty.
        return [each.publish() for each in targets]


def _follow(journal: Journal, job: Job, permits: ExitStack) -> tuple[str, Callable[[], None]]:
    """The first target's journal has the shards of all. This gives another's name and check.

    The name is kept in the target itself, so one that was deleted meanwhile starts again.
    """
    name = journal.notes.setdefault("name", f"/{uuid.uuid4().hex}/")
    journal.save()
    is_here = job.scheduler is None
    return name, journal.check if is_here else permits.enter_context(permitting(journal)).check


def _pieces(
    model: Model, places: list[TiledResult], outputs: list[Output], numbers: Iterable[int]
) -> Iterator[list[Patch] | None]:
    ahead, behind = itertools.tee(numbers)
    for number, values in zip(behind, model.results(ahead), strict=True):
        yield (
            None
            if values is None
            else list(map(functools.partial(_piece, number), values, places, outputs))
        )


def _piece(number: int, values: NDArray[Any], placed: TiledResult, output: Output) -> Patch:
    values = values.swapaxes(0, 1) if placed.swaps and values.ndim > 1 else values
    try:
        return output.blend.piece(placed.grid.numbered(number), values)
    except ArgumentError as error:
        raise ArgumentError(f"fn's result does not fit {placed.stored.store}. {error}") from error
