"""Check the arguments of a build, and settle what they leave open."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.axes import per_axis
from shardwise.format.cf import decoding_of
from shardwise.stats.build.choose_blocks import Asked, choose_blocks
from shardwise.stats.build.task_size import choose_tile
from shardwise.stats.coordinates import Coordinate
from shardwise.stats.format.blocks import AxisSet, Blocks
from shardwise.stats.format.manifest import KEEPABLE, Manifest, describe
from shardwise.stats.format.stats_group import origin_of
from shardwise.stats.query.arguments import axis_numbers, by_axis
from shardwise.stats.reductions import Weights

_MAX_BLOCK = 1 << 48


class Design(NamedTuple):
    manifest: Manifest
    overhead: float  # The share of the data's size that the sets with open blocks take.


def design(
    data: StoredArray,
    over: Any,
    weights: Weights,
    *,
    keep: Any = "mean",
    block: Any = "auto",
    overhead: Any = 0.05,
    zep5: bool = False,
    memory: int = 10**9,
) -> Design:
    shape, decoding = data.geometry.shape, decoding_of(data)
    kept = {"mean", *([keep] if isinstance(keep, str) else keep or ())} - {"sum", "count"}
    if unknown := kept - set(KEEPABLE):
        raise ArgumentError(f"keep: {unknown.pop()!r} is none of {', '.join(KEEPABLE)}.")
    if not isinstance(overhead, numbers.Real) or not 0 < float(overhead) < math.inf:
        raise ArgumentError(f"overhead: {overhead!r} is not a share above 0, such as 0.05 for 5%.")
    coordinates = [Coordinate(data, axis) for axis in range(len(shape))]
    asked = _asked(data, over, block, coordinates)
    if zep5 and any(blocks and blocks.rule for along in asked.values() for blocks in along):
        raise ArgumentError(f"ZEP 5 needs blocks that are a number of cells, unlike {block!r}.")
    draft = Manifest(
        describe(data),
        origin_of(data.store),
        shape,
        decoding,
        sets=(),
        keep=tuple(name for name in KEEPABLE if name in kept),
        weights=tuple(weights.factors),
        tile=(),
        zep5=bool(zep5),
    )
    sets, nbytes = choose_blocks(draft, asked, coordinates, float(overhead))
    draft = replace(draft, sets=sets)
    manifest = replace(draft, tile=choose_tile(draft, memory))
    return Design(manifest, nbytes / max(1, draft.data_nbytes(shape)))


def listed_sets(over: Any) -> list[Any]:
    """A list holds sets, and a lone tuple of axes is one."""
    is_nested = isinstance(over, tuple) and any(isinstance(axes, tuple | list) for axes in over)
    return list(over) if isinstance(over, list) or is_nested else [over]


def _asked(data: StoredArray, over: Any, block: Any, coordinates: Sequence[Coordinate]) -> Asked:
    rank, names = len(data.geometry.shape), data.metadata.dimension_names
    sets = [tuple(sorted(axis_numbers(axes, rank, names, "over"))) for axes in listed_sets(over)]
    if not sets or not all(sets):
        raise ArgumentError(
            f'over: {over!r} lacks axes. Give sets such as [("time",), ("y", "x")].'
        )
    is_per_set = isinstance(block, list | tuple) and any(isinstance(b, Mapping) for b in block)
    if is_per_set and len(block) != len(sets):
        raise ArgumentError(
            f"block: the list has {len(block)} entries for {len(sets)} sets in over."
        )
    asked: Asked = {}
    for axes, given in zip(sets, block if is_per_set else [block] * len(sets), strict=True):
        blocks = _blocks(data, axes, given, coordinates)
        if (
            is_per_set
            and isinstance(given, Mapping)
            and {*by_axis(given, rank, names, "block")} - {*axes}
        ):
            raise ArgumentError(f"block: {given!r} names an axis that its set in over lacks.")
        if asked.setdefault(axes, blocks) != blocks:
            raise ArgumentError(f"over: {over!r} names one set twice, with different blocks.")
    return asked


def _blocks(
    data: StoredArray, axes: AxisSet, block: Any, coordinates: Sequence[Coordinate]
) -> tuple[Blocks | None, ...]:
    shape, names = data.geometry.shape, data.metadata.dimension_names
    if isinstance(block, str):
        block = dict.fromkeys(axes, block)
    elif isinstance(block, list | tuple) and len(block) == len(shape):
        block = dict(enumerate(block))
    rules = {}
    if isinstance(block, Mapping):
        given = by_axis(block, len(shape), names, "block")
        rules = {axis: rule.strip() for axis, rule in given.items() if isinstance(rule, str)}
        block = {axis: n for axis, n in block.items() if not isinstance(n, str)}
    sizes = per_axis(block, len(shape), names, "block")
    if max(n or 0 for n in sizes) > _MAX_BLOCK:
        raise ArgumentError(f"block: {block!r} is past the limit of {_MAX_BLOCK:,} cells a side.")

    def along(axis: int) -> Blocks | None:
        if (rule := rules.get(axis, "auto")) != "auto":
            return Blocks.from_starts(coordinates[axis].starts(rule), shape[axis], rule, given=True)
        return Blocks(size) if (size := sizes[axis]) else None

    return tuple(map(along, axes))
