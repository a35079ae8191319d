"""The images that crops are drawn from."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.array import stored_of
from shardwise.crops.image import CropSource
from shardwise.engine.crops import Pad, check_pad
from shardwise.errors import ArgumentError
from shardwise.format.axes import Axis, PerAxis
from shardwise.format.cached import cached_property
from shardwise.format.geometry import Shape
from shardwise.format.selection import Indices
from shardwise.threads import run_all
from shardwise.tiles.images import find_images, side_by_side

# For each crop, the number of its source in the pool, and its offset there.
Draw = tuple[Indices, Indices]


@dataclass(frozen=True)
class Pool:
    sources: list[CropSource]
    numbers: list[int]  # The place of each among all that the user gave, which a split keeps.
    is_list: bool
    is_paired: bool

    def split(self, share: float, axis: Axis | None) -> tuple["Pool", "Pool"]:
        """The second pool has the last `share` of the images, or of each along `axis`."""
        if not isinstance(share, Real) or not 0 < share < 1:
            raise ArgumentError(f"The share to split off is {share!r}; expected between 0 and 1.")
        if axis is not None:
            before, after = zip(*(source.cut(axis, share) for source in self.sources), strict=True)
            return replace(self, sources=list(before)), replace(self, sources=list(after))
        # An image that is listed twice must not end up on both sides.
        images = list(dict.fromkeys(source.location for source in self.sources))
        if not 0 < (count := round(share * len(images))) < len(images):
            raise ArgumentError(
                f"A share of {share} of {len(images)} images, starting with {images[0]}, leaves a "
                "side without a crop. Choose another share, or give an axis to cut them along."
            )
        first, second = self._only(set(images[:-count])), self._only(set(images[-count:]))
        if shared := first._locations & second._locations:
            raise ArgumentError(
                f"{min(shared)} is paired with images on both sides of the split, which would "
                "share it. Give an axis to cut them along."
            )
        return first, second

    def draw(self, rng: np.random.Generator, count: int) -> Draw:
        """Every possible crop is equally likely."""
        edges = self._cumulative
        picks = np.searchsorted(edges[:-1], rng.random(count) * edges[-1], side="right")
        return picks, rng.integers(0, self._room[picks])

    def origins(self, picks: Indices, offsets: Indices) -> Indices:
        """As users see them."""
        origins = offsets + np.array([self.sources[n].first_origin for n in picks])
        return np.column_stack([np.take(self.numbers, picks), origins]) if self.is_list else origins

    def read(self, picks: Indices, offsets: Indices) -> list[NDArray[Any]]:
        """A stack of crops for each member."""
        stacks = self.empty_stacks(len(picks))
        numbers = np.unique(picks).tolist()

        def read_source(number: int) -> None:
            source, rows = self.sources[number], picks == number
            for member, stack in zip(source.members, stacks, strict=True):
                if len(numbers) == 1:
                    source.read(member, offsets, source.crop, stack)
                else:
                    stack[rows] = source.read(member, offsets[rows], source.crop)

        run_all(read_source, numbers, self.concurrency)
        return stacks

    def empty_stacks(self, count: int) -> list[NDArray[Any]]:
        return [np.empty((count, *shape), dtype) for shape, dtype in self._kinds]

    @property
    def concurrency(self) -> int:
        """How many sources to read at once."""
        return stored_of(self.sources[0].members[0].array).store.concurrency

    @cached_property
    def _kinds(self) -> list[tuple[Shape, np.dtype[Any]]]:
        return self.sources[0].kinds

    @cached_property
    def _room(self) -> Indices:
        return np.array([source.room for source in self.sources], np.int64)

    @cached_property
    def _cumulative(self) -> NDArray[np.float64]:
        return np.cumsum([float(math.prod(source.room)) for source in self.sources])

    @property
    def _locations(self) -> set[str]:
        return {str(stored_of(m.array).store) for source in self.sources for m in source.members}

    def _only(self, locations: set[str]) -> "Pool":
        kept = [n for n, source in enumerate(self.sources) if source.location in locations]
        sources, numbers = [self.sources[n] for n in kept], [self.numbers[n] for n in kept]
        return replace(self, sources=sources, numbers=numbers)


def open_pool(arrays: Any, crop: PerAxis, labels: str | None, pad: Pad | None) -> Pool:
    """A plate counts as the list of its images."""
    check_pad(pad)
    if labels is not None and not isinstance(labels, str):
        raise ArgumentError(
            f"labels is the name of an OME-Zarr label, not a {type(labels).__name__}. To pair two "
            "arrays, pass (image, labels) as the first argument."
        )
    if isinstance(arrays, tuple) and arrays and all(isinstance(a, list) for a in arrays):
        if len(set(map(len, arrays))) > 1:
            raise ArgumentError(f"The lists to pair have lengths {list(map(len, arrays))}.")
        arrays = list(zip(*arrays, strict=True))
    entries = arrays if (is_list := isinstance(arrays, list)) else [arrays]
    groups = [entry if isinstance(entry, tuple) else (entry,) for entry in entries]
    if not groups or not all(groups):
        raise ArgumentError("CropLoader needs at least one array.")
    sources = []
    for group in groups:
        found = list(map(find_images, group))
        is_list |= found[0].is_collection
        for images in side_by_side(found):
            members = [image.array for image in images]
            members += [] if labels is None else [found[0].labels(images[0], labels)]
            sources.append(CropSource(members, images[0].names, crop, pad))
    for number, source in enumerate(sources):
        if source.kinds != sources[0].kinds:
            raise ArgumentError(
                f"A batch has one shape and type, but crops of entry {number} are "
                f"{_describe(source)} and those of entry 0 are {_describe(sources[0])}. They "
                f"come from {source.location} and {sources[0].location}."
            )
    is_paired = isinstance(entries[0], tuple) or labels is not None
    return Pool(sources, list(range(len(sources))), is_list, is_paired)


def _describe(source: CropSource) -> str:
    return " with ".join(f"{shape} {dtype}" for shape, dtype in source.kinds)
