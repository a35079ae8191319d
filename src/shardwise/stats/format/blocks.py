"""Where the blocks of a set lie, and the nodes above them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.format.cached import cached_property
from shardwise.format.geometry import Box, Shape, whole_box
from shardwise.format.selection import Indices

FAN_OUT = 4

AxisSet = tuple[int, ...]


@dataclass(frozen=True)
class Blocks:
    """The blocks along one axis: those that are `listed`, and then ever more of `size` cells."""

    size: int
    listed: tuple[tuple[int, int], ...] = ()  # A length, and how many blocks in a row have it.
    rule: str = ""  # Such as "MS" or "1deg", by which the coordinate gave the listed blocks.
    given: bool = False  # Whether the user asked for the rule.

    @classmethod
    def from_starts(cls, starts: Indices, length: int, rule: str, given: bool) -> "Blocks":
        lengths = np.diff(starts, append=length).tolist()
        runs = tuple((n, len(list(same))) for n, same in itertools.groupby(lengths))
        return cls(int(np.median(lengths[1:-1] or [max(lengths, default=1)])), runs, rule, given)

    @cached_property
    def _stretches(self) -> tuple[Indices, Indices, Indices]:
        """For each stretch of equal blocks: their length, its first cell and its first block."""
        sizes, counts = np.array([*self.listed, (self.size, 0)]).T
        return sizes, (sizes * counts).cumsum() - sizes * counts, counts.cumsum() - counts

    def holding(self, cells: Any) -> Any:
        """The number of the block that holds each cell."""
        if not self.listed:
            return cells // self.size
        sizes, starts, firsts = self._stretches
        at = starts[1:].searchsorted(cells, "right")
        return firsts[at] + (cells - starts[at]) // sizes[at]

    def begun_before(self, cells: Any) -> Any:
        """How many blocks begin before each cell."""
        return self.holding(cells - 1) + 1

    def start(self, numbers: Any) -> Any:
        if not self.listed:
            return numbers * self.size
        sizes, starts, firsts = self._stretches
        at = firsts[1:].searchsorted(numbers, "right")
        return starts[at] + (numbers - firsts[at]) * sizes[at]

    def edges(self, span: slice) -> Indices:
        """The ends of a span, and the edges of blocks between them."""
        inner = np.arange(self.holding(span.start) + 1, self.begun_before(span.stop))
        return np.concatenate([[span.start], self.start(inner), [span.stop]])

    def inner(self, starts: Indices, stops: Indices, length: int) -> tuple[Indices, Indices]:
        """The cells of the whole blocks in each range. The axis may end within its last block."""
        ends = np.where(stops == length, length, self.start(self.holding(stops)))
        return self.start(self.begun_before(starts)), ends

    def __str__(self) -> str:
        return self.rule or str(self.size)


@dataclass(frozen=True)
class BlockSet:
    """A set of axes that is summed, and its blocks along each of them."""

    axes: AxisSet
    blocks: tuple[Blocks, ...]
    rim: bool = False  # It was added to serve another set's rims, and has only the lowest level.
    whole: bool = False  # It has one more level, with a single node along its axes.

    @cached_property
    def along(self) -> dict[int, Blocks]:
        return dict(zip(self.axes, self.blocks, strict=True))

    @property
    def lowest(self) -> "TreeLevel":
        return TreeLevel(self, (0,) * len(self.axes))

    def levels(self, shape: Shape) -> Iterator["TreeLevel"]:
        """Each comes after those that it is made from."""
        counts = (max(1, blocks.begun_before(shape[axis])) for axis, blocks in self.along.items())
        heights = (range(1 if self.rim else len(np.base_repr(n, FAN_OUT))) for n in counts)
        yield from (TreeLevel(self, combination) for combination in itertools.product(*heights))
        if self.whole:
            yield TreeLevel(self, None)

    def cells_of(self, leaves: Box) -> Box:
        """The cells under nodes of the lowest level, which may reach past the array's end."""
        cells = list(leaves)
        for axis, blocks in self.along.items():
            cells[axis] = slice(
                *(int(blocks.start(n)) for n in (cells[axis].start, cells[axis].stop))
            )
        return tuple(cells)


@dataclass(frozen=True)
class TreeLevel:
    """One array of nodes. Along each axis of its set, a node merges FAN_OUT ** height blocks."""

    over: BlockSet
    heights: tuple[int, ...] | None  # None if a node merges all blocks.

    @property
    def name(self) -> str:
        level = "whole" if self.heights is None else f"level_{'_'.join(map(str, self.heights))}"
        return f"{'rim' if self.over.rim else 'over'}_{'_'.join(map(str, self.over.axes))}_{level}"

    def node_counts(self, shape: Shape) -> Shape:
        """Only complete groups of nodes have a parent."""
        counts = [part.stop for part in self.over.lowest.nodes_of(whole_box(shape))]
        for n, axis in enumerate(self.over.axes):
            counts[axis] = 1 if self.heights is None else counts[axis] // FAN_OUT ** self.heights[n]
        return tuple(counts)

    def nodes_of(self, cells: Box) -> Box:
        """The nodes over any cell of a box, including those that are not complete yet."""
        nodes = list(cells)
        for n, (axis, blocks) in enumerate(self.over.along.items()):
            first, last = (
                int(blocks.holding(c)) for c in (cells[axis].start, cells[axis].stop - 1)
            )
            if self.heights is None:
                nodes[axis] = slice(0, 1)
            else:
                merged = FAN_OUT ** self.heights[n]
                nodes[axis] = slice(first // merged, last // merged + 1)
        return tuple(nodes)
