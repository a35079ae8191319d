"""What the readers of all microscopes' files have to work out, or to warn of."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shardwise.ome.units import Quantity
from shardwise.text import format_size

# Lossless codecs about halve a photograph, so past this ratio the result is several times larger.
_GROWTH = 5


def micrometers(factor: float = 1, /, **lengths: Any) -> dict[str, Quantity]:
    """The lengths by axis, times `factor`, without those that are None."""
    given = {axis: length for axis, length in lengths.items() if length is not None}
    return {axis: Quantity(factor * float(n), "micrometer") for axis, n in given.items()}


def hex_color(red_green_blue: Iterable[float]) -> str:
    """From parts between 0 and 255."""
    return "".join(f"{min(255, max(0, round(part))):02X}" for part in red_green_blue)


def time_step(seconds: ArrayLike, where: str) -> dict[str, Quantity]:
    """The step along t, if the times at which the steps were taken tell one."""
    gaps = np.diff(np.asarray(seconds, float))
    if not len(gaps := gaps[np.isfinite(gaps)]) or (step := float(np.median(gaps))) <= 0:
        return {}
    if np.abs(gaps - step).max() > step / 2:
        warnings.warn(
            f"{where}: its time points are from {gaps.min():.4g} to {gaps.max():.4g} s apart. "
            f"OME-Zarr has one time step, which is the median, {step:.4g} s.",
            stacklevel=2,
        )
    return {"t": Quantity(step, "second")}


def warn_of_stop(where: str, acquired: int, planned: int) -> None:
    if acquired < planned:
        warnings.warn(
            f"{where} holds {acquired:,} of the {planned:,} planes that were planned. The "
            "acquisition may have stopped early; what it holds is converted.",
            stacklevel=2,
        )


def warn_of_holes(where: str, acquired: int, needed: int) -> None:
    if acquired < needed:
        warnings.warn(
            f"{where}: {needed - acquired:,} of the image's {needed:,} planes are missing from "
            "the file. They are stored as zeros.",
            stacklevel=2,
        )


def warn_of_growth(where: str, stored_bytes: int, decoded_bytes: int) -> None:
    """For pixels that are stored with a lossy codec."""
    if decoded_bytes > _GROWTH * stored_bytes:
        warnings.warn(
            f"{where} holds {format_size(decoded_bytes)} of pixels in {format_size(stored_bytes)} "
            "of JPEG or a like codec. They are stored without further loss, so the result will "
            "be far larger than the source.",
            stacklevel=2,
        )
