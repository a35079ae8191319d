"""From what a user asks for to the kernel's plans."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwise.engine.coders import Coder
from shardwise.format.geometry import Box, Shape, box_shape
from shardwise.format.pieces import piece_tables
from shardwise.format.selection import Selection
from shardwise.kernel import Plan, thread_count


class Request(NamedTuple):
    """Cells of a stored array, laid out as an array of `shape` in memory.

    Given that array, `plans` yields plans that share no shard.
    """

    shape: Shape
    plans: Callable[[Coder, NDArray[Any]], Iterable[Plan]]


def selection_request(selection: Selection, *, writing: bool = False) -> Request:
    def plans(coder: Coder, array: NDArray[Any]) -> Iterator[Plan]:
        thread_count()
        strides = coder.chunk_strides, array.strides
        tables = piece_tables(
            selection, coder.geometry, *strides, coder.grid.sort_points, last_wins=writing
        )
        return (coder.grid.plan_table(rows, loops, array) for rows, loops in tables)

    return Request(selection.shape, plans)


def boxes_request(starts: ArrayLike, stops: ArrayLike, places: ArrayLike, shape: Shape) -> Request:
    """Boxes, one for each row, whose corners lie at `places`. `shape` may have leading axes."""
    low, high, at = (np.ascontiguousarray(table, np.int64) for table in (starts, stops, places))
    return Request(shape, lambda coder, array: [coder.grid.plan_boxes(low, high, at, array)])


def box_request(box: Box) -> Request:
    starts, stops = [part.start for part in box], [part.stop for part in box]
    return boxes_request([starts], [stops], [[0] * len(box)], box_shape(box))
