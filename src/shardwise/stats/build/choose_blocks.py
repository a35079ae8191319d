"""Settle the blocks that were left to "auto", so that typical queries read little."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import ShardwiseError
from shardwise.format.geometry import ceil_div
from shardwise.stats.coordinates import PERIODS, Coordinate
from shardwise.stats.format.blocks import FAN_OUT, AxisSet, Blocks, BlockSet
from shardwise.stats.format.manifest import Manifest
from shardwise.stats.reductions import Floats

# By set of axes, the blocks along each of them, with None for those that are left open.
Asked = dict[AxisSet, tuple[Blocks | None, ...]]

# The sides of a typical box, as shares of its axes. On a global grid it is a continent.
CONTINENT = (80 / 180, 130 / 360)
_OCEAN = (0.85, 0.85)
# A set for rims slows the build, so it must make up for this factor.
_RIM_PENALTY = 1.2
# Months are what people ask for most, and may take this much of the overhead from other sets.
_MONTHS_SHARE = 0.9
# Coarser blocks that would spare less than this share of the statistics save nothing.
_NEGLIGIBLE = 0.05
# With so many blocks on one axis, a node for all of them costs next to nothing.
_BLOCKS_FOR_WHOLE = 64
_PLACES = 2048


class _Menu(NamedTuple):
    """The ways to lay out one set and those for its rims, in arrays of one shape."""

    nbytes: Floats
    costs: Floats
    sets: Callable[..., list[BlockSet]]  # Takes an index of the arrays.
    claim: float = 0  # Bytes that it gets before the rest is shared, if there are as many.

    def best(self, nbytes: float) -> tuple[Any, ...]:
        costs = np.where(self.nbytes <= max(nbytes, self.nbytes.min()), self.costs, np.inf)
        return np.unravel_index(costs.argmin(), costs.shape)


def choose_blocks(
    draft: Manifest, asked: Asked, coordinates: Sequence[Coordinate], overhead: float
) -> tuple[tuple[BlockSet, ...], float]:
    """The sets, and the bytes of those that were not given in full.

    Each open set gets an equal share of the overhead, and then in turn what the others left.
    """
    menus = _Menus(draft, asked, coordinates, overhead).all()
    least = [float(menu.nbytes.min()) for menu in menus]
    allowed = overhead * draft.data_nbytes(draft.shape)
    if sum(least) > allowed:
        allowed = sum(least) * (1 + _NEGLIGIBLE)
    for n, menu in enumerate(menus):
        if sum(least) - least[n] + menu.claim <= allowed:
            least[n] = max(least[n], menu.claim)
    share = (allowed - sum(least)) / len(menus)
    picks = [menu.best(own + share) for menu, own in zip(menus, least, strict=True)]
    spent = [float(menu.nbytes[pick]) for menu, pick in zip(menus, picks, strict=True)]
    for n, menu in enumerate(menus):
        picks[n] = menu.best(spent[n] + max(0, allowed - sum(spent)))
        spent[n] = float(menu.nbytes[picks[n]])
    sets = [over for menu, pick in zip(menus, picks, strict=True) for over in menu.sets(*pick)]
    sets.sort(key=lambda over: len(asked) if over.rim else list(asked).index(over.axes))
    return tuple(sets), sum(spent)


class _Menus:
    def __init__(
        self, draft: Manifest, asked: Asked, coordinates: Sequence[Coordinate], overhead: float
    ) -> None:
        self._draft, self._asked, self._overhead = draft, asked, overhead
        self._itemsize = np.dtype(draft.decoding.dtype).itemsize
        self._placed: set[int] = set()  # The axes whose own set is in a menu already.
        self._periods: dict[int, dict[str, tuple[Blocks, float]]] = {}
        for axis in {a for axes in asked for a, b in zip(axes, asked[axes], strict=True) if not b}:
            if not draft.zep5:
                with suppress(ShardwiseError):  # The axis has no dates that blocks could follow.
                    self._periods[axis] = _periods(coordinates[axis], draft.shape[axis])

    def all(self) -> list[_Menu]:
        boxes = [self._of_boxes(axes) for axes in self._asked if len(axes) > 1]
        alone = [axes[0] for axes in self._asked if len(axes) == 1 and axes[0] not in self._placed]
        return boxes + list(map(self._of_spans, alone))

    def _of_spans(self, axis: int) -> _Menu:
        """The finest calendar blocks that fit, or else the shortest of even length."""
        [given] = self._asked[axis,]
        # So long a block keeps within the overhead however far the axis grows.
        node_cells = self._draft.node_nbytes((axis,)) / self._itemsize
        lasting = node_cells * FAN_OUT / (FAN_OUT - 1) / self._overhead
        periods = [blocks for blocks, n in self._periods.get(axis, {}).values() if n >= lasting]
        even = self._even(axis, 256, reach=min(math.ceil(lasting * len(self._asked)), 1 << 40))
        sets = [self._set((axis,), (b,)) for b in ([given] if given else periods + even)]
        nbytes = np.array([0 if given else self._draft.nbytes(over) for over in sets], float)
        most = _MONTHS_SHARE * self._overhead * self._draft.data_nbytes(self._draft.shape)
        months = (n for n, s in zip(nbytes, sets, strict=True) if s.blocks[0].rule == "MS")
        claim = next((n for n in months if n <= most), 0)
        return _Menu(nbytes, np.arange(len(sets), dtype=float), lambda n: [sets[n]], claim)

    def _of_boxes(self, axes: AxisSet) -> _Menu:
        draft, asked, rank = self._draft, self._asked[axes], len(axes)
        count = min(24, max(2, int(1e5 ** (1 / rank))))
        choices = [
            [given] if given else self._dated(axis) or self._even(axis, count)
            for axis, given in zip(axes, asked, strict=True)
        ]
        rims = [self._rims(axis, adding=not any(asked)) if rank == 2 else [None] for axis in axes]

        def spread(values: Sequence[float], dim: int) -> Floats:
            """Each axis has one dimension for its blocks, and in a plane one for its own set."""
            dims = rank + 2 * (rank == 2)
            return np.reshape(values, [-1 if n == dim else 1 for n in range(dims)]).astype(float)

        nodes = [
            spread([_count_nodes(blocks, draft.shape[axis]) for blocks in choices[n]], n)
            for n, axis in enumerate(axes)
        ]
        rows = math.prod(n for axis, n in enumerate(draft.shape) if axis not in axes)
        in_set: Any = math.prod(nodes)
        nbytes = (in_set + (in_set > 1)) * rows * draft.node_nbytes(axes) * (not all(asked))
        penalty: Any = 1
        for n, axis in enumerate(axes if rank == 2 else ()):
            is_free = all(self._asked.get((axis,), [None]))
            nbytes = nbytes + spread(
                [draft.nbytes(s) if s and not is_free else 0 for s in rims[n]], 2 + n
            )
            penalty = penalty * spread([_RIM_PENALTY if s and s.rim else 1 for s in rims[n]], 2 + n)

        def cells_read(shares: tuple[float, float], summary: Callable[..., Any]) -> Any:
            """By a box, with each node counted as the cells that have as many bytes."""
            node_cells, inner, outer, used, served = 16 / self._itemsize, [], [], [], []
            for n, axis in enumerate(axes):
                is_last = n == rank - 1
                side = _Side(
                    draft.shape[axis], draft.source["chunks"][axis], shares[is_last], is_last
                )
                touched = summary(side.touched)
                measures = [side.measure(blocks, summary) for blocks in choices[n]]
                outer.append(spread([rim for rim, _ in measures], n))
                inner.append(touched - outer[n])
                used.append(
                    spread([min(k, 1 + 3 * math.log(k + 1, FAN_OUT)) for _, k in measures], n)
                )
                if rank == 2:
                    own = [
                        side.measure(s.blocks[0], summary) if s else (touched, 0) for s in rims[n]
                    ]
                    served.append(spread([rim + node_cells * k for rim, k in own], 2 + n))
            total = node_cells * math.prod(used)
            for n in range(rank):
                across = math.prod(inner[m] + outer[m] * (m > n) for m in range(rank) if m != n)
                total = total + outer[n] * (np.minimum(across, served[1 - n]) if served else across)
            return total

        def sets(*pick: int) -> list[BlockSet]:
            main = self._set(
                axes, tuple(options[n] for options, n in zip(choices, pick, strict=False))
            )
            return [
                main,
                *filter(None, (own[n] for own, n in zip(rims, pick[rank:], strict=False))),
            ]

        # A continent where it is dearest, and a little of a far larger box where it is typical.
        costs = (cells_read(CONTINENT, np.max) + cells_read(_OCEAN, np.mean) / 8) * penalty
        return _Menu(np.broadcast_to(nbytes, costs.shape), costs, sets)

    def _rims(self, axis: int, adding: bool) -> Sequence[BlockSet | None]:
        """The sets over one axis of a plane that could serve its rims. None is to do without."""
        if axis in self._placed or axis in self._periods:
            return [None]
        if (axis,) in self._asked:
            self._placed.add(axis)
            [given] = self._asked[axis,]
            return [self._set((axis,), (b,)) for b in ([given] if given else self._even(axis, 48))]
        if not adding or self._draft.zep5:
            return [None]
        self._placed.add(axis)
        return [None, *(BlockSet((axis,), (b,), rim=True) for b in self._even(axis, 48))]

    def _set(self, axes: AxisSet, blocks: tuple[Blocks, ...]) -> BlockSet:
        spans = zip(axes, blocks, strict=True)
        count = math.prod(int(along.begun_before(self._draft.shape[axis])) for axis, along in spans)
        return BlockSet(axes, blocks, whole=count >= (2 if len(axes) > 1 else _BLOCKS_FOR_WHOLE))

    def _dated(self, axis: int) -> list[Blocks]:
        periods = [blocks for blocks, _ in self._periods.get(axis, {}).values()]
        return periods and periods + self._even(axis, 1)

    def _even(self, axis: int, count: int, reach: int = 0) -> list[Blocks]:
        """Up to `count` lengths of whole chunks. The last holds the axis, and `reach` cells."""
        chunk, shard = (self._draft.source[name][axis] for name in ("chunks", "shards"))
        length = max(1, self._draft.shape[axis])
        ladder = np.geomspace(ceil_div(length, chunk), 1, count).round().astype(int) * chunk
        sizes = {int(n) for n in ladder if n < length} | {
            ceil_div(max(length, reach), chunk) * chunk
        }
        if self._draft.zep5:  # It counts in shards, so its steps must be whole blocks and shards.
            sizes = {n if shard % n == 0 else ceil_div(n, shard) * shard for n in sizes}
        return [Blocks(size) for size in sorted(sizes)]


def _periods(coordinate: Coordinate, length: int) -> dict[str, tuple[Blocks, float]]:
    """Calendar blocks from fine to coarse, each with the steps that a full period has."""
    steps = np.diff(np.unique(coordinate.seconds))
    return {
        rule: (
            Blocks.from_starts(coordinate.starts(rule), length, rule, given=False),
            PERIODS[rule] / np.median(steps),
        )
        for rule in (("D", "MS", "YS") if len(steps) else ())
    }


def _count_nodes(blocks: Blocks, length: int) -> int:
    count = int(blocks.begun_before(length))
    return sum(itertools.takewhile(bool, (count // FAN_OUT**n for n in itertools.count())))


class _Side:
    """One side of a box, at many places along its axis. One that `wraps` may cross the ends."""

    def __init__(self, length: int, chunk: int, share: float, wraps: bool) -> None:
        side = round(length * share)
        last = length if wraps else length - side
        starts = np.linspace(0, last, min(last + 1, _PLACES)).astype(np.int64)
        self._length, self._chunk = length, chunk
        self._starts = np.stack([starts, 0 * starts])
        self._stops = np.clip([starts + side, starts + side - length], 0, length)
        self.touched = self._touched(self._starts, self._stops).sum(axis=0)

    def measure(self, blocks: Blocks, summary: Callable[..., Any]) -> tuple[float, float]:
        """The cells of the chunks under its rims, and the number of its whole blocks."""
        starts, stops = blocks.inner(self._starts, self._stops, self._length)
        rims = self._touched(self._starts, starts) + self._touched(stops, self._stops)
        rims = np.where(starts < stops, rims, self._touched(self._starts, self._stops))
        counts = np.where(starts < stops, blocks.begun_before(stops) - blocks.holding(starts), 0)
        return summary(np.minimum(rims.sum(axis=0), self.touched)), counts.sum(axis=0).mean()

    def _touched(self, starts: NDArray[Any], stops: NDArray[Any]) -> NDArray[Any]:
        chunks = -(-stops // self._chunk) - starts // self._chunk
        return np.where(starts < stops, chunks * self._chunk, 0)
