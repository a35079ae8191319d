"""Read the tiles of an image ahead, and pass them through the user's function.

A tile's *number* is its place in C order, which is the same in all sources and targets.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.array import stored_of
from shardwise.copying.sparse import Occupancy, numbers_within
from shardwise.engine.crops import read_crops
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.axes import PerAxis
from shardwise.format.geometry import Shape, whole_box
from shardwise.format.selection import Indices
from shardwise.jobs.runner import Job
from shardwise.text import format_size
from shardwise.threads import batched, prefetched
from shardwise.tiles.blending import as_numpy
from shardwise.tiles.counts import check_count
from shardwise.tiles.images import InputImage, InputImages, find_images, side_by_side
from shardwise.tiles.result_axes import ALLOWED, ResultAxes, Zoom
from shardwise.tiles.tiling import MAX_TILES, TileGrid

# Small batches are read several at a time, so that the chunks which they share are decoded once.
_READ_BYTES = 8 << 20
_READS_AHEAD = 2
_ONE_ARRAY = (
    "Expected one array, or a list of one for each tile. Where a function gives more, as "
    "ndimage.label does, take the array from its result."
)

# What the function gives for one tile: an array for each target.
Values = list[NDArray[Any]]
# The shape and the type of one of those arrays.
Form = tuple[Shape, np.dtype[Any]]


@dataclass(frozen=True)
class Call:
    """The user's function, and how it is called."""

    fn: Callable[..., Any]
    keys: tuple[Hashable, ...] | None  # Of the dict that it returns, if it does.
    batch_size: int

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ArgumentError(f"fn must be a function, not a {type(self.fn).__name__}.")
        check_count(self.batch_size, "batch_size")

    def on(self, stacks: Values, first_tile: Callable[[], str]) -> Values:
        def refusal(found: str, expected: str) -> ArgumentError:
            return ArgumentError(
                f"fn returned {found} for the batch of shape {stacks[0].shape} that starts with "
                f"{first_tile()}. {expected}"
            )

        try:
            result = self.fn(*stacks)
        except Exception as error:
            error.add_note(f"fn failed on the batch that starts with {first_tile()}.")
            raise
        keys = set(result) if isinstance(result, Mapping) else None
        if keys != (None if self.keys is None else set(self.keys)):
            raise refusal(
                "no dict" if keys is None else f"the keys {list(result)}",
                f"The targets are {list(self.keys)}." if self.keys else "Expected one array.",
            )
        try:
            parts = [as_numpy(result[k]) for k in self.keys] if self.keys else [as_numpy(result)]
        except (TypeError, ValueError) as error:
            raise refusal(f"a {type(result).__name__}", _ONE_ARRAY) from error
        for part in parts:
            if part.shape[:1] != stacks[0].shape[:1]:
                raise refusal(f"shape {part.shape}", "It must keep the batch's axis.")
        return parts


@dataclass(frozen=True, eq=False)
class Model:
    """The function, and the tiles of one image that it is given."""

    call: Call
    image: InputImage
    sources: list[StoredArray]  # The first is the image.
    grids: list[TileGrid]  # Of each.
    axes: ResultAxes
    memory: int
    live: Indices | None  # The sorted numbers of the tiles that are not skipped. None for all.
    forms: list[Form] | None = None  # What a probe has shown.
    known: tuple[int, Values] | None = None  # The tile of that probe.

    def __post_init__(self) -> None:
        if self.nbytes > self.memory:
            raise ArgumentError(
                f"Batches of {self.call.batch_size} tiles of {self.grid.tile} need "
                f"{format_size(self.nbytes)}, but memory is {format_size(self.memory)}. Allow "
                "more, or use smaller ones."
            )

    @property
    def grid(self) -> TileGrid:
        return self.grids[0]

    @property
    def numbers(self) -> range | Indices:
        """Of the tiles that the function is called on."""
        return range(len(self.grid)) if self.live is None else self.live

    @property
    def nbytes(self) -> int:
        """What is being read, what the function has, and as much again for its result."""
        return (_READS_AHEAD + 2) * self._batches_per_read * self._batch_nbytes

    def name(self, number: int) -> str:
        return f"{self.grid.numbered(number)} of {self.image.location}"

    def results(self, numbers: Iterable[int]) -> Iterator[Values | None]:
        """None for a skipped tile. The function may reuse its memory once the next is asked for.

        It runs in the caller's thread, where `torch.no_grad` and its like hold.
        """
        known, values = self.known or (None, None)
        kinds = ((n, n != known and self._is_live(n)) for n in numbers)
        ahead, behind = itertools.tee(kinds)
        fresh = self._computed(number for number, is_due in ahead if is_due)
        for number, is_due in behind:
            yield next(fresh) if is_due else values if number == known else None

    def _is_live(self, number: int) -> bool:
        return self.live is None or place_of(number, self.live) is not None

    def _computed(self, numbers: Iterable[int]) -> Iterator[Values]:
        size = self.call.batch_size
        groups = batched(numbers, self._batches_per_read * size)
        with closing(prefetched(self._read, groups, _READS_AHEAD)) as reads:
            for group, stacks in reads:
                for at in range(0, len(group), size):
                    batch = group[at : at + size]
                    parts = self.call.on(
                        [stack[at : at + size] for stack in stacks],
                        lambda: self.name(batch[0]),  # noqa: B023
                    )
                    yield from ([part[row, ...] for part in parts] for row in range(len(batch)))

    @property
    def _batch_nbytes(self) -> int:
        pairs = zip(self.grids, self.sources, strict=True)
        tile = sum(math.prod(grid.tile) * source.metadata.dtype.itemsize for grid, source in pairs)
        return self.call.batch_size * tile

    @property
    def _batches_per_read(self) -> int:
        return max(1, min(_READ_BYTES, self.memory // 16) // self._batch_nbytes)

    def _read(self, numbers: list[int]) -> tuple[list[int], Values]:
        return numbers, [
            read_crops(source, grid.origins(numbers), grid.tile, None, "reflect")
            for grid, source in zip(self.grids, self.sources, strict=True)
        ]


def find_sources(source: Any) -> list[InputImages]:
    if isinstance(source, list):
        raise ArgumentError("source is a list. To give fn a batch of each array, pass a tuple.")
    if not (sources := source if isinstance(source, tuple) else (source,)):
        raise ArgumentError("source is an empty tuple; expected at least one array.")
    return list(map(find_images, sources))


def open_models(
    call: Call,
    sources: list[InputImages],
    tile: PerAxis,
    overlap: PerAxis,
    zoom: Zoom,
    skip_empty: bool,
    job: Job,
) -> list[Model]:
    """One for each image. The function is not called yet."""
    models = []
    for image, *others in side_by_side(sources):
        grid = TileGrid(image.array.shape, tile, overlap, None, image.names)
        grid.check_size(MAX_TILES)
        arrays = [stored_of(each.array) for each in (image, *others)]
        grids = [grid, *(_grid_beside(other, image, grid) for other in others)]
        axes = ResultAxes.of(grid, zoom, image.names, image.location)
        live = _stored_tiles(arrays[0], grid) if skip_empty and grid.shape else None
        models.append(Model(call, image, arrays, grids, axes, job.memory, live))
    return models


def probed(models: list[Model], job: Job) -> list[Model]:
    """Learn the `forms` of the results, from one tile of each kind that the function will get."""

    def kind(model: Model) -> Hashable:
        pairs = zip(model.grids, model.sources, strict=True)
        return tuple((grid.tile, source.metadata.dtype) for grid, source in pairs)

    forms: dict[Hashable, list[Form]] = {}
    known: dict[Model, tuple[int, Values]] = {}
    room = job.memory // 4 if job.scheduler is None else 0
    # An image whose tiles are all skipped gets a call only if its result must match others.
    for model in sorted(models, key=lambda model: not len(model.numbers)):
        if kind(model) in forms or not (len(model.numbers) or (forms and len(model.grid))):
            continue
        [values] = model._computed([number := int(next(iter(model.numbers), 0))])
        for part in values:
            if not model.axes.fits(part.shape, model.axes.grid.tile):
                raise ArgumentError(
                    f"fn returned shape {part.shape} for {model.name(number)}, where "
                    f"{model.axes.grid.tile} was expected. {ALLOWED} For another size, give zoom."
                )
        forms[kind(model)] = [(part.shape, part.dtype) for part in values]
        if room > 0 and len(model.numbers):
            known[model] = number, [part.copy() for part in values]
            room -= sum(part.nbytes for part in values)
    return [replace(m, forms=forms.get(kind(m)), known=known.get(m)) for m in models]


def place_of(number: int, ordered: Indices) -> int | None:
    place = int(ordered.searchsorted(number))
    return place if place < len(ordered) and ordered[place] == number else None


def _grid_beside(other: InputImage, image: InputImage, grid: TileGrid) -> TileGrid:
    axes, shape = ResultAxes.of(grid, 1, None, image.location), other.array.shape
    if axes.misplaced(other.names, image.names) or not axes.fits(shape, grid.shape):
        raise ArgumentError(
            f"{other.location} of shape {shape} and axes {other.names} cannot be tiled like "
            f"{image.location} of shape {grid.shape} and axes {image.names}. {ALLOWED}"
        )
    return axes.grid_of(shape, None)


def _stored_tiles(source: StoredArray, grid: TileGrid) -> Indices:
    """The numbers of the tiles that hold a cell of a stored chunk. Only indexes are read."""
    found, size = [np.zeros(0, np.int64)], source.geometry.chunks
    for _, _, chunks in Occupancy.of(source).chunks_in(whole_box(grid.shape)):
        low, high = grid.touching(chunks * size, (chunks + 1) * size)
        found.append(np.unique(numbers_within(low, high, grid.counts)))
    return np.unique(np.concatenate(found))
