"""What a model returns, as the cells of an array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.write import cast
from shardwise.format.geometry import Box, relative_to


def as_numpy(values: Any) -> NDArray[Any]:
    """Also takes a PyTorch tensor on any device, with or without a gradient."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if str(values.dtype) == "torch.bfloat16":  # NumPy has no such type.
            values = values.float()
    return np.asarray(values)


def part_of(values: NDArray[Any], holding: Box, box: Box) -> NDArray[Any]:
    """A view of `box` in values that fill `holding`, and an array even if it has no axes."""
    return values[relative_to(box, holding)] if box else values


def rounded(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The nearest values of `dtype`, where a plain cast would truncate and wrap around."""
    if dtype.kind not in "iub" or values.dtype.kind not in "iuf" or values.dtype == dtype:
        return cast(values, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if values.dtype.kind != "f":
        own = np.iinfo(values.dtype)
        return np.asarray(values.clip(max(low, own.min), min(high, own.max)), dtype)
    whole = np.rint(values, dtype=np.float64)
    if float(high) == high:
        return np.asarray(whole.clip(low, high), dtype)
    # The largest 64-bit integers have no float of their own.
    below = np.asarray(whole.clip(low, np.nextafter(float(high), 0)), dtype)
    return np.where(whole >= float(high), dtype.type(high), below)
