"""One level of a pyramid, computed from the level before it as it is read."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardwise.copying.block_size import run_of_cells
from shardwise.copying.dataset import Cells
from shardwise.format.cf import Decoding
from shardwise.format.geometry import (
    Box,
    Shape,
    box_shape,
    grid_shape,
    relative_to,
    split_box,
    whole_box,
)
from shardwise.kernel._reduce import MOST_AVERAGED, block_means

Method = Literal["mean", "mode"]

_READ_BYTES = 8 << 20
# Of the parent's cells at a time, so that the temporary arrays stay in the processor's cache.
_PIECE_BYTES = 512 << 10


@dataclass(frozen=True)
class Coarsened:
    """Each cell sums up a block of `factors`. At an odd edge, the block has fewer cells."""

    parent: Cells
    factors: Shape
    method: Method
    marked: Decoding | None = None  # With this, means leave out its missing cells, and NaN.

    @property
    def shape(self) -> Shape:
        return grid_shape(self.parent.shape, self.factors)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.parent.dtype

    @property
    def chunks(self) -> Shape:
        return grid_shape(self.parent.chunks, self.factors)

    def parent_box(self, box: Box) -> Box:
        return _behind(box, self.factors, self.parent.shape)

    def __getitem__(self, box: Box) -> NDArray[Any]:
        out = np.empty(box_shape(box), self.dtype)
        for part in split_box(box, self._read_shape()):
            out[relative_to(part, box)] = self.of(self.parent[self.parent_box(part)])
        return out

    def of(self, fine: NDArray[Any]) -> NDArray[Any]:
        """The coarse cells of a box of the parent's that starts with a block."""
        is_plain = self.method == "mean" and not self.marked
        if is_plain and _suits_kernel(fine, self.factors):
            return _kernel_mean(fine, self.factors)
        out = np.empty(grid_shape(fine.shape, self.factors), self.dtype)
        mean = functools.partial(_mean_of_known, self.marked) if self.marked else _mean
        reduce = _mode if self.method == "mode" else mean
        step = run_of_cells(out.shape, self.dtype, _PIECE_BYTES // math.prod(self.factors))
        for region, factors in _even_regions(fine.shape, self.factors):
            for piece in split_box(region, step):
                out[piece] = reduce(fine[_behind(piece, self.factors, fine.shape)], factors)
        return out

    def _read_shape(self) -> Shape:
        """Coarse cells to make from one read, which if possible takes whole chunks."""
        most = _READ_BYTES // self.dtype.itemsize // math.prod(self.factors)
        spans = zip(self.parent.chunks, self.factors, self.shape, strict=True)
        aligned = tuple(min(n, chunk // math.gcd(chunk, factor)) or 1 for chunk, factor, n in spans)
        unit = aligned if math.prod(aligned) <= 2 * most else self.chunks
        counts = run_of_cells(grid_shape(self.shape, unit), np.dtype("u1"), most // math.prod(unit))
        return tuple(count * length for count, length in zip(counts, unit, strict=True))


def _behind(box: Box, factors: Shape, shape: Shape) -> Box:
    spans = zip(box, factors, shape, strict=True)
    return tuple(slice(part.start * f, min(part.stop * f, length)) for part, f, length in spans)


def _even_regions(shape: Shape, factors: Shape) -> Iterator[tuple[Box, Shape]]:
    """Boxes of coarse cells whose blocks all have one shape, each with that shape."""
    axes = [
        [(slice(0, whole), factor), (slice(whole, whole + bool(rest)), rest)]
        for factor, (whole, rest) in zip(factors, map(divmod, shape, factors), strict=True)
    ]
    for parts in itertools.product(*axes):
        yield tuple(part for part, _ in parts), tuple(length for _, length in parts)


def _fold(values: NDArray[Any], factors: Shape, combine: np.ufunc, dtype: DTypeLike) -> Any:
    """Combine each block's cells. Strided slices are many times faster than `ufunc.reduce`."""
    for axis, factor in enumerate(factors):
        if factor > 1:
            first, *others = (
                values[(*whole_box(values.shape[:axis]), slice(n, None, factor))]
                for n in range(factor)
            )
            values = combine(first, others.pop(), dtype=dtype)
            for other in others:
                combine(values, other, out=values)
    return values


def _mean_of_known(marked: Decoding, cells: NDArray[Any], factors: Shape) -> Any:
    """A block is missing only if all its cells are. A mean that hits a mark is moved past it."""
    cells = cells.astype(cells.dtype.newbyteorder("="), copy=False)
    values, is_known = cells.view(marked.dtype), ~marked.missing_in(cells) & (cells == cells)
    counts = _fold(is_known, factors, np.add, np.int32)
    known = np.where(is_known, values, 0)
    means = _mean(known, factors, np.maximum(counts, 1, dtype=np.int32)).astype(values.dtype)
    for mark in marked.missing:
        hits = means == mark
        is_float = values.dtype.kind == "f"
        means[hits] = np.nextafter(means[hits], np.inf) if is_float else means[hits] + 1
    firsts = cells[tuple(slice(None, None, factor) for factor in factors)]
    return np.where(counts > 0, means.view(cells.dtype), firsts)


def _mean(values: NDArray[Any], factors: Shape, counts: NDArray[np.int32] | None = None) -> Any:
    """Integers are rounded to the nearest, and halves to the even one, which adds no bias.

    Each block's sum is divided by its `counts`, or else by the number of its cells.
    """
    count = math.prod(factors) if counts is None else counts
    if values.dtype.kind in "fc":
        with np.errstate(invalid="ignore", over="ignore"):
            return _fold(values, factors, np.add, np.result_type(values.dtype, "f8")) / count
    if counts is None and _suits_kernel(values, factors):
        return _kernel_mean(values, factors)
    # The narrowest type in which both the sum and the rounding are exact.
    bits = 8 * values.itemsize + math.prod(factors).bit_length() + 1
    if bits > 53:
        wide = f"{values.dtype.kind}8"
        return _wide_mean(values.astype(wide, copy=False), factors, np.asarray(count, wide))
    exact = np.float32 if bits <= 24 else np.float64
    means = np.divide(_fold(values, factors, np.add, exact), count, dtype=exact)
    return np.rint(means, out=means)


def _suits_kernel(values: NDArray[Any], factors: Shape) -> bool:
    """Whether these are a camera's usual pixels, in whole blocks that the kernel can take."""
    is_usual = values.dtype in (np.uint8, np.uint16) and values.ndim > 1 and values.size > 0
    is_whole = not any(map(operator.mod, values.shape, factors))
    return is_usual and is_whole and math.prod(factors) == math.prod(factors[-3:]) <= MOST_AVERAGED


def _kernel_mean(values: NDArray[Any], factors: Shape) -> NDArray[Any]:
    means = block_means(values.reshape(-1, *values.shape[-2:]), *(1, *factors)[-3:])
    return means.reshape(grid_shape(values.shape, factors))


def _wide_mean(values: NDArray[Any], factors: Shape, count: NDArray[Any]) -> Any:
    """No type holds the sum of 64-bit integers, so their halves are summed and divided in turn."""
    high, carry = np.divmod(_fold(values >> 32, factors, np.add, values.dtype), count)
    low_sums = _fold(values & 0xFFFFFFFF, factors, np.add, values.dtype)
    low, rest = np.divmod((carry << 32) + low_sums, count)
    return (high << 32) + low + (2 * rest + low % 2 > count)


def _mode(values: NDArray[Any], factors: Shape) -> Any:
    """The most frequent value, and of several the smallest. Most blocks hold only one."""
    modes = _fold(values, factors, np.minimum, values.dtype)
    mixed = np.nonzero(modes != _fold(values, factors, np.maximum, values.dtype))
    if len(mixed[0]):
        blocks = values.reshape(
            [n for pair in zip(modes.shape, factors, strict=True) for n in pair]
        )
        rank = len(factors)
        rows = blocks.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))[mixed]
        modes = modes.copy()
        modes[mixed] = _most_frequent(np.sort(rows.reshape(len(rows), -1)))
    return modes


def _most_frequent(rows: NDArray[Any]) -> Any:
    """Of each sorted row."""
    places = np.arange(rows.shape[1], dtype=np.int32)
    run_starts = np.zeros(rows.shape, np.int32)
    run_starts[:, 1:] = (rows[:, 1:] != rows[:, :-1]) * places[1:]
    np.maximum.accumulate(run_starts, axis=1, out=run_starts)
    return rows[np.arange(len(rows)), (places - run_starts).argmax(axis=1)]
