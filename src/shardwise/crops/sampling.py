"""The arrays that crops are drawn from."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.array import Array, stored_of
from shardwise.errors import ArgumentError
from shardwise.format.axes import PerAxis, per_axis
from shardwise.format.geometry import Shape, ceil_div
from shardwise.format.selection import Indices
from shardwise.opening import open_array
from shardwise.threads import run_all


@dataclass(frozen=True)
class Member:
    """One array of an image and its labels. Origins and lengths are given on the image's axes."""

    array: Array
    follows: tuple[int | None, ...]  # The image's axis for each of its own, or None to pass whole.

    def origins(self, origins: Indices) -> Indices:
        own = np.zeros((len(origins), self.array.ndim), np.int64)
        for axis, leader in enumerate(self.follows):
            if leader is not None:
                own[:, axis] = origins[:, leader]
        return own

    def shape(self, lengths: Shape) -> Shape:
        axes = zip(self.follows, self.array.shape, strict=True)
        return tuple(whole if leader is None else lengths[leader] for leader, whole in axes)


class CropSource:
    """An image, with the arrays that are cropped alike."""

    def __init__(self, arrays: Sequence[Any], crop: PerAxis) -> None:
        image, *partners = map(open_array, arrays)
        given = per_axis(crop, image.ndim, image.dimension_names, "shape")
        self.crop = tuple(n or whole for n, whole in zip(given, image.shape, strict=True))
        if 0 in self.crop or any(map(int.__gt__, self.crop, image.shape)):
            raise ArgumentError(
                f"A crop of shape {self.crop} does not fit {stored_of(image).store}, which has "
                f"shape {image.shape}."
            )
        # How many origins there are along each axis.
        self.room = tuple(whole - n + 1 for whole, n in zip(image.shape, self.crop, strict=True))
        self.members = [Member(image, tuple(range(image.ndim)))]
        self.members += [Member(p, _match_axes(p, image, self.room)) for p in partners]

    @property
    def kinds(self) -> list[tuple[Shape, np.dtype[Any]]]:
        return [(member.shape(self.crop), member.array.dtype) for member in self.members]

    @property
    def cell(self) -> Shape:
        """How far apart the origins of crops from one region may lie.

        Whole chunks, so that a region needs few more chunks than one crop; at least half a crop,
        so that the crops differ; and at most two, so that the region stays small.
        """
        axes = zip(self.crop, self.members[0].array.chunks, self.room, strict=True)
        return tuple(min(c * ceil_div(n, 2 * c), 2 * n, room) for n, c, room in axes)

    @property
    def region(self) -> Shape:
        return tuple(n + cell - 1 for n, cell in zip(self.crop, self.cell, strict=True))


class Pool:
    def __init__(self, arrays: Any, crop: PerAxis) -> None:
        if isinstance(arrays, tuple) and arrays and all(isinstance(a, list) for a in arrays):
            if len(set(map(len, arrays))) > 1:
                raise ArgumentError(f"The lists to pair have lengths {list(map(len, arrays))}.")
            arrays = list(zip(*arrays, strict=True))
        self.is_list = isinstance(arrays, list)
        entries = arrays if self.is_list else [arrays]
        groups = [entry if isinstance(entry, tuple) else (entry,) for entry in entries]
        if not groups or not all(groups):
            raise ArgumentError("CropLoader needs at least one array.")
        self.is_paired = isinstance(entries[0], tuple)
        self.sources = [CropSource(group, crop) for group in groups]
        self.kinds = self.sources[0].kinds
        for number, source in enumerate(self.sources):
            if source.kinds != self.kinds:
                raise ArgumentError(
                    f"A batch has one shape and type, but crops of entry {number} are "
                    f"{_describe(source)} and those of entry 0 are {_describe(self.sources[0])}."
                )
        self._room = np.array([source.room for source in self.sources], np.int64)
        self._cumulative = np.cumsum([float(math.prod(source.room)) for source in self.sources])

    def draw(self, rng: np.random.Generator, count: int) -> tuple[Indices, Indices]:
        """Sources and origins within them, such that every possible crop is equally likely."""
        edges = self._cumulative
        picks = np.searchsorted(edges[:-1], rng.random(count) * edges[-1], side="right")
        return picks, rng.integers(0, self._room[picks])

    def read(self, picks: Indices, origins: Indices) -> list[NDArray[Any]]:
        """A stack of crops for each member."""
        stacks = self.empty_stacks(len(picks))
        numbers = np.unique(picks).tolist()

        def read_source(number: int) -> None:
            source, rows = self.sources[number], picks == number
            for member, stack in zip(source.members, stacks, strict=True):
                corners = member.origins(origins[rows])
                if len(numbers) == 1:
                    member.array.read_crops(corners, stack.shape[1:], out=stack)
                else:
                    stack[rows] = member.array.read_crops(corners, stack.shape[1:])

        run_all(read_source, numbers, self.concurrency)
        return stacks

    def empty_stacks(self, count: int) -> list[NDArray[Any]]:
        return [np.empty((count, *shape), dtype) for shape, dtype in self.kinds]

    @property
    def concurrency(self) -> int:
        """How many sources to read at once."""
        return stored_of(self.sources[0].members[0].array).store.concurrency


def _match_axes(partner: Array, image: Array, room: Shape) -> tuple[int | None, ...]:
    """The cropped axis of the image that each of the partner's follows, if any."""
    own, theirs = partner.dimension_names, image.dimension_names
    cropped = {axis: n for axis, n in enumerate(image.shape) if room[axis] > 1}
    if own and theirs and all(own) and all(theirs):
        places = {str(name).casefold(): axis for axis, name in enumerate(theirs)}
        leaders = [
            theirs.index(name) if name in theirs else places.get(str(name).casefold())
            for name in own
        ]
    else:
        leaders = _match_from_last(partner.shape, image.shape, cropped)
    # An axis that matches none, yet is as long as a cropped one, may be that one by another name.
    unfollowed = {n for axis, n in cropped.items() if axis not in leaders}
    if all(leader is None for leader in leaders) or any(
        n in unfollowed if leader is None else n != cropped.get(leader, n)
        for leader, n in zip(leaders, partner.shape, strict=True)
    ):
        raise ArgumentError(
            f"{stored_of(partner).store} of shape {partner.shape} and axes {own} cannot be "
            f"cropped like {stored_of(image).store} of shape {image.shape} and axes {theirs}. "
            "Axes that are cropped alike need the same length, and the same name if they have one."
        )
    return tuple(leader if leader in cropped else None for leader in leaders)


def _match_from_last(own: Shape, theirs: Shape, cropped: Container[int]) -> list[int | None]:
    """Where lengths differ, the array with more axes skips one: that is where its channels are."""
    leaders: list[int | None] = [None] * len(own)
    axis, leader = len(own) - 1, len(theirs) - 1
    while axis >= 0 and leader >= 0:
        differ = own[axis] != theirs[leader]
        if differ and axis > leader:
            axis -= 1
        elif differ and leader > axis and leader not in cropped:
            leader -= 1
        else:
            leaders[axis] = leader
            axis, leader = axis - 1, leader - 1
    return leaders


def _describe(source: CropSource) -> str:
    return " with ".join(f"{shape} {dtype}" for shape, dtype in source.kinds)
