"""Where the results of a job in tiles go: into a new array or hierarchy, or an opened array."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardwise.array import Array, stored_of
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format import ome
from shardwise.format.axes import Names
from shardwise.format.compressors import Compressors
from shardwise.format.dtypes import storable_dtype
from shardwise.format.geometry import Shape
from shardwise.format.metadata import ArrayMetadata, new_array
from shardwise.group import Group, as_node
from shardwise.jobs.journal import Journal, Rivals, Settings
from shardwise.jobs.runner import Job
from shardwise.jobs.source import Source
from shardwise.jobs.target import Target
from shardwise.layout.choose import Chunks, Shards, choose_layout, is_auto
from shardwise.opening import open_array
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access, Store
from shardwise.tiles.images import InputImages
from shardwise.tiles.model import Form, Model
from shardwise.tiles.result_axes import ALLOWED
from shardwise.tiles.result_groups import ResultHierarchy
from shardwise.tiles.tiling import TileGrid


@dataclass(frozen=True)
class TiledResult:
    """One image's result, and where the tiles lie in it."""

    stored: StoredArray
    grid: TileGrid
    is_new: bool = True
    swaps: bool = False  # Whether an added axis goes second, as OME wants it after time.


@dataclass(frozen=True)
class Storing:
    """How the user wants new arrays stored."""

    chunks: Chunks
    shards: Shards
    compressors: Compressors
    _chosen: dict[object, ArrayMetadata] = field(default_factory=dict)  # Fields are mostly alike.

    def array(
        self,
        store: Store,
        shape: Shape,
        dtype: np.dtype[Any],
        names: Names,
        like: tuple[Shape, Shape] | None,
    ) -> StoredArray:
        """Nothing is stored yet. By default it has the chunks and shards `like` its source's."""
        key = (shape, dtype, names and tuple(names), like, store.storage)
        if key not in self._chosen:
            is_free = is_auto(self.chunks) and is_auto(self.shards)
            given = like if like and is_free else (self.chunks, self.shards)
            layout = choose_layout(shape, dtype, *given, names, store.storage)
            self._chosen[key] = new_array(shape, dtype, *layout, self.compressors, None, names)
        stored = StoredArray(store, self._chosen[key])
        stored.coder(writing=True)  # Unknown codecs fail here, before anything is replaced.
        return stored

    def place(self, store: Store, model: Model, form: Form | None) -> TiledResult:
        """A new array for a model's results. There is no `form` if no tile went through it."""
        image, axes, given = model.image, model.axes, model.image.names
        tile, dtype = form or (axes.grid.tile, image.array.dtype)
        shape = axes.whole_shape(tile)
        leaders, like, swaps = axes.leaders(len(shape)), None, False
        if None in leaders:
            given = given or (None,) * image.array.ndim
            if "c" in (str(name).lower() for name in given):
                raise ArgumentError(
                    f"fn returned shape {tile} for a tile of {image.location}, which adds an axis "
                    f"'c' to {given}. Let the channels pass whole, and change their number instead."
                )
            swaps = image.group is not None and ome.new_axis(str(given[0])).get("type") == "time"
            if swaps:
                shape, leaders = (shape[1], shape[0], *shape[2:]), (0, None, *leaders[2:])
        elif shards := image.array.shards:
            kept = [axis for axis in leaders if axis is not None]
            like = tuple(image.array.chunks[a] for a in kept), tuple(shards[a] for a in kept)
        names = given and ["c" if axis is None else given[axis] for axis in leaders]
        stored = self._without(set(given or ()) - set(names or ())).array(
            store, shape, storable_dtype(dtype), names, like
        )
        return TiledResult(
            stored, axes.grid_of(shape, stored.geometry.shards, leaders), swaps=swaps
        )

    def _without(self, dropped: set[str | None]) -> "Storing":
        """A layout by name may serve several targets, of which some lack an axis."""

        def kept(value: Any) -> Any:
            is_named = isinstance(value, Mapping)
            return {a: n for a, n in value.items() if a not in dropped} if is_named else value

        return Storing(kept(self.chunks), kept(self.shards), self.compressors, self._chosen)


class NewTarget:
    def __init__(
        self, store: Store, sources: list[InputImages], storing: Storing, job: Job, as_labels: bool
    ) -> None:
        self.store, self._storing = store, storing
        self._target = Target(store, job, [p for each in sources for p in each.dataset.places])
        self._hierarchy = ResultHierarchy(sources[0], as_labels=as_labels)

    def place(self, model: Model, form: Form | None) -> TiledResult:
        placed = self._storing.place(self._target.work.child(model.image.path), model, form)
        self._hierarchy.add(model.image, placed.stored, list(map(float, model.axes.zoom)))
        return placed

    def claim(
        self, settings: Settings, sources: Iterable[Source]
    ) -> AbstractContextManager[Journal]:
        return self._target.claim(settings, sources)

    def publish(self) -> Array | Group:
        self._target.publish(documents := self._hierarchy.documents())
        return as_node(self.store, documents[""])


class OpenedTarget:
    def __init__(self, array: Array, job: Job, rivals: Rivals) -> None:
        self.stored, self._job, self._rivals = stored_of(array), job, rivals
        self.store = self.stored.store
        self.stored.check_writable()

    def place(self, model: Model, _: Form | None) -> TiledResult:
        shape, axes, grid = self.stored.geometry.shape, model.axes, model.grid
        if not axes.fits(shape, axes.grid.shape):
            raise ArgumentError(
                f"The target {self.store} has shape {shape}, and {model.image.location} needs "
                f"{axes.grid.shape}. {ALLOWED}"
            )
        names = self.stored.metadata.dimension_names
        if any(not grid.whole_axes[axis] for axis in axes.misplaced(names, model.image.names)):
            raise ArgumentError(
                f"The target {self.store} has the axes {names}, and the tiles of "
                f"{model.image.location} have {model.image.names}. In an opened target the tiled "
                "axes must have the same places, after one added axis at most."
            )
        if any(map(self.is_same, model.sources)):
            if any(grid.overlap):
                raise ArgumentError(
                    f"The target {self.store} is the source, so tiles of {grid.tile} that overlap "
                    f"by {grid.overlap} would read each other's results. Choose another target."
                )
            if self._job.resume or self._job.scheduler is not None:
                raise ArgumentError(
                    f"The target {self.store} is the source, and with resume or a scheduler a "
                    "shard may go through fn twice. Choose another target."
                )
        return TiledResult(
            self.stored, axes.grid_of(shape, self.stored.geometry.shards), is_new=False
        )

    def is_same(self, source: StoredArray) -> bool:
        return self.store.holds(source.store) and source.store.holds(self.store)

    @contextmanager
    def claim(self, settings: Settings, sources: Iterable[Source]) -> Iterator[Journal]:
        with Journal(self.store, rivals=self._rivals) as journal:
            if not (self._job.resume and journal.resume(settings, sources)):
                journal.start(settings, sources)
            yield journal

    def publish(self) -> Array:
        return Array(self.stored)


def open_target(
    target: Any,
    sources: list[InputImages],
    storing: Storing,
    job: Job,
    access: Access,
    storage_options: StorageOptions,
    *,
    as_labels: bool = False,
) -> NewTarget | OpenedTarget:
    """Jobs may share an opened array, unless they number the objects in it."""
    zarr = sys.modules.get("zarr")  # It is slow to import, and is loaded if it made the target.
    if not isinstance(target, (Array, zarr.Array) if zarr else Array):
        store = open_store(target, access, storage_options)
        return NewTarget(store, sources, storing, job, as_labels)
    array = open_array(
        target, "r+", storage_options=storage_options, fsync=access.fsync, locking=access.locking
    )
    if not all(map(is_auto, (storing.chunks, storing.shards, storing.compressors))):
        raise ArgumentError("An opened target keeps its own chunks, shards and compressors.")
    if len(images := sources[0].images) > 1:
        raise ArgumentError(
            f"{sources[0].dataset.where} holds {len(images):,} images, and the target is one "
            "array. Give a path for a new hierarchy."
        )
    return OpenedTarget(array, job, "refuse" if as_labels else "share")


def settings_of(models: list[Model], results: Iterable[TiledResult]) -> dict[str, Any]:
    """What a resumed job must not change."""
    arrays = [placed.stored for placed in results]
    return {
        "tile": [model.grid.tile for model in models],
        "overlap": [model.grid.overlap for model in models],
        "zoom": [list(map(str, model.axes.zoom)) for model in models],
        "skip_empty": [model.live is not None for model in models],
        "result shape": [array.geometry.shape for array in arrays],
        "result dtype": [str(array.metadata.dtype) for array in arrays],
        "chunks": [array.geometry.chunks for array in arrays],
        "shards": [array.geometry.shards for array in arrays],
        "compressors": [array.metadata.document["codecs"] for array in arrays],
    }
