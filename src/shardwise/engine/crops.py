"""A batch of crops of one shape, as one plan."""

from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwise.engine.read import check_out, read
from shardwise.engine.requests import boxes_request
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, SelectionError
from shardwise.format.geometry import Box, Shape, box_shape
from shardwise.format.limits import MAX_AXIS_LENGTH
from shardwise.format.selection import Indices

Pad = Literal["constant", "edge", "reflect"]


def read_crops(
    stored: StoredArray,
    origins: ArrayLike,
    shape: Shape,
    out: NDArray[Any] | None,
    pad: Pad | None,
    within: Box = (),
) -> NDArray[Any]:
    """A box `within` stands for the whole array: origins count from it, and its edges pad."""
    check_pad(pad)
    extent = box_shape(within) or stored.geometry.shape
    corners = coordinate_rows(origins, len(extent), "origins")
    starts, stops = corners.copy(), corners + np.array(shape, np.int64)
    places = np.zeros((len(corners), len(extent) + 1), np.int64)
    places[:, 0] = np.arange(len(corners))
    batch = (len(corners), *shape)
    if out is not None:
        check_out(out, batch, stored.metadata.dtype)

    sources = {}
    for n in np.flatnonzero(((starts < 0) | (stops > extent)).any(axis=1)):
        if pad is None or (pad != "constant" and 0 in extent):
            raise SelectionError(
                f"Crop {n}, of shape {shape} at {tuple(corners[n].tolist())}, reaches outside the "
                f"array of shape {extent}. To allow that, pass pad='constant', 'edge' or 'reflect'."
            )
        if 0 in shape:
            starts[n] = stops[n] = 0
            continue
        # Read the box that holds all of the crop's cells into the crop's corner, and spread it.
        cells = [
            _mirrored(np.arange(*ends), length, pad)
            for *ends, length in zip(starts[n], stops[n], extent, strict=True)
        ]
        starts[n] = [axis.min() for axis in cells]
        stops[n] = np.minimum([axis.max() + 1 for axis in cells], extent)
        sources[n] = np.ix_(*(axis - axis.min() for axis in cells))

    shift = [part.start for part in within] or 0
    out = read(stored, boxes_request(starts + shift, stops + shift, places, batch), out)
    for n, source in sources.items():
        out[n] = out[n][source]
        if pad == "constant":
            for axis, (corner, length) in enumerate(zip(corners[n], extent, strict=True)):
                planes = np.moveaxis(out[n], axis, 0)
                planes[: max(0, -corner)] = planes[max(0, length - corner) :] = stored.metadata.fill
    return out


def check_pad(pad: Pad | None) -> None:
    if pad is not None and pad not in get_args(Pad):
        raise ArgumentError(f"pad is {pad!r}; expected None, 'constant', 'edge' or 'reflect'.")


def coordinate_rows(rows: ArrayLike, rank: int, what: str) -> Indices:
    """A table of whole numbers with a column for each axis."""
    expected = f"{what} must be whole numbers, in rows of {rank} (one for each axis)"
    try:
        table = np.asarray(rows)
    except ValueError as error:
        raise ArgumentError(f"{expected}.") from error
    if table.ndim == 1 and (rank == 1 or not table.size):
        table = table.reshape(len(table), rank)
    if table.ndim != 2 or table.shape[1] != rank or (table.size and table.dtype.kind not in "iu"):
        raise ArgumentError(f"{expected}, not {table.dtype} of shape {table.shape}.")
    if table.size and max(-int(table.min()), int(table.max())) > MAX_AXIS_LENGTH:
        raise SelectionError(f"{what} holds a number far outside any array.")
    return table.astype(np.int64, copy=False)


def _mirrored(cells: Indices, length: int, pad: Pad) -> Indices:
    """The cell of the array that stands in for each of `cells`."""
    if pad != "reflect" or length == 1:
        return np.clip(cells, 0, max(0, length - 1))
    cells = cells % (2 * length - 2)
    return np.minimum(cells, 2 * length - 2 - cells)
