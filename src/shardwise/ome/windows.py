"""Display windows from a sample of an image, so that it does not open black in a viewer."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.dataset import ArrayNode, Cells
from shardwise.errors import MetadataError
from shardwise.format.cf import MARKS, Decoding, parse_decoding
from shardwise.format.geometry import Box
from shardwise.ome.calibration import Window

_PERCENTILES = (0.1, 99.9)
_PLACES = (0.5, 0.2, 0.8)  # Of the patches, as a share of each axis.
_PATCH_SIDE = 256
_PATCH_CELLS = 1 << 19  # Of all channels together.
_MAX_CHUNK_BYTES = 128 << 20  # To decode more for a sample could break a job's budget.


def sample_windows(
    images: Sequence[Cells], channel_axis: int | None, missing: float | None = None
) -> list[Window | None]:
    """A window for each channel that the images share, or None where the sample tells nothing."""
    first = images[0]
    count = 1 if channel_axis is None else first.shape[channel_axis]
    is_affordable = math.prod(first.chunks) * first.dtype.itemsize <= _MAX_CHUNK_BYTES
    if first.dtype.kind not in "iuf" or not is_affordable or not math.prod(first.shape):
        return [None] * count
    patches = []
    for number in range(max(len(images), len(_PLACES))):
        cells = images[number % len(images)]
        values = np.asarray(cells[_patch(cells, channel_axis, _PLACES[number % len(_PLACES)])])
        patches.append(np.moveaxis(values, channel_axis or 0, 0).reshape(count, -1))
    return [window_of(values, missing) for values in np.concatenate(patches, axis=1)]


def window_of(values: NDArray[Any], missing: float | None = None) -> Window | None:
    values = values[np.isfinite(values) & (values != missing if missing is not None else True)]
    if not values.size:
        return None
    low, high = np.percentile(values, _PERCENTILES, method="nearest").tolist()
    if low == high:  # A few bright spots, or one value throughout.
        low, high = min(0, values.min().item()), values.max().item()
    return (low, high) if low < high else None


def marks_of(node: ArrayNode) -> Decoding | None:
    """How an array's cells are read, if its attributes name a mark for missing ones."""
    with suppress(MetadataError):
        if node.cells.dtype.kind in "iuf" and node.attributes.keys() & set(MARKS):
            return parse_decoding(node.cells.dtype, node.attributes, "")
    return None


def missing_of(node: ArrayNode) -> float | None:
    """The first value that marks an array's missing cells, if there is one."""
    marks = marks_of(node)
    return marks.missing[0] if marks and marks.missing else None


def _patch(cells: Cells, channel_axis: int | None, place: float) -> Box:
    """Part of one plane of each channel."""
    count = 1 if channel_axis is None else cells.shape[channel_axis]
    side = max(1, min(_PATCH_SIDE, math.isqrt(_PATCH_CELLS // count)))
    box = []
    for axis, length in enumerate(cells.shape):
        size = length if axis == channel_axis else side if axis >= len(cells.shape) - 2 else 1
        start = round(max(0, length - size) * place)
        box.append(slice(start, min(length, start + size)))
    return tuple(box)
