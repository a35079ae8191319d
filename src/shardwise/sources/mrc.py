"""MRC files: maps, tomograms and movies of electron microscopy. mrcfile parses the header."""

import math
import os
import warnings
from typing import Any

import numpy as np
from mrcfile import utils
from mrcfile.mrcfile import MrcFile

from shardwise.errors import CorruptDataError, MetadataError
from shardwise.ome.calibration import Calibration
from shardwise.ome.units import Quantity
from shardwise.sources.guards import blaming
from shardwise.sources.image import UNNAMED, ImageFile, SourceImage
from shardwise.sources.raw_array import RawArray, check_size

_OTHER_MODES = {3: "complex integers", 16: "RGB pixels", 101: "4-bit pixels"}
_IMOD_STAMP = 1146047817


def read_mrc(path: str) -> ImageFile:
    # Many programs leave the format's name or the byte order out of the header.
    with blaming(path), MrcFile(path, permissive=True, header_only=True) as file:
        header = file.header
        dtype, shape = _dtype(header, path), utils.data_shape_from_header(header)
    if min(shape) < 1 or header.nsymbt < 0:
        raise CorruptDataError(f"{path} is damaged: its header gives the shape {shape}.")
    cells = RawArray(path, header.nbytes + int(header.nsymbt), shape, dtype)
    check_size(path, end := cells.offset + math.prod(shape) * dtype.itemsize)
    if (more := os.path.getsize(path) - end) >= math.prod(shape[-2:]) * dtype.itemsize:
        warnings.warn(
            f"{path} has {more:,} bytes more than its header tells of. They are not converted.",
            stacklevel=2,
        )
    angles = header.cellb.item()
    if any(angle and abs(angle - 90) > 0.01 for angle in angles):
        warnings.warn(
            f"{path}: its axes are not at right angles, which OME-Zarr cannot say. The angles "
            "are kept in the attribute 'mrc'.",
            stacklevel=2,
        )
    stored = _stored_axes(header, len(shape))
    image = SourceImage(
        path, [cells], [UNNAMED, *stored][-len(shape) :], _calibration(header, stored)
    )
    labels = [label.decode("latin-1").strip() for label in header.label[: max(0, header.nlabl)]]
    kept = {"cell_angles": list(angles), "space_group": int(header.ispg), "labels": labels}
    return ImageFile([image], {"mrc": kept})


def _dtype(header: Any, path: str) -> np.dtype[Any]:
    mode = int(header.mode)
    if mode in _OTHER_MODES:
        raise MetadataError(f"{path} holds {_OTHER_MODES[mode]} (mode {mode}), which are not read.")
    # IMOD's bytes have no sign, unless the first of its flags says so.
    stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype, 2, 152)
    if mode == 0 and stamp == _IMOD_STAMP and not flags & 1:
        return np.dtype("u1")
    dtype: np.dtype[Any] = utils.data_dtype_from_header(header)
    return dtype


def _stored_axes(header: Any, rank: int) -> list[str]:
    """What sections, rows and columns run along. mrcfile does not apply this."""
    numbers = [int(header.maps), int(header.mapr), int(header.mapc)]
    is_valid = sorted(numbers) == [1, 2, 3] and (rank > 2 or numbers[0] == 3)
    return ["xyz"[number - 1] for number in numbers] if is_valid else list("zyx")


def _calibration(header: Any, stored: list[str]) -> Calibration:
    """The cell and the origin are given along x, y and z, but the start along the stored axes."""
    starts = dict(zip(stored, (header.nzstart, header.nystart, header.nxstart), strict=True))
    steps, position = {}, {}
    # The images of a stack, such as particles or tilts, lie at no distance from each other.
    is_stack = header.ispg == 0 and header.mz == 1 < header.nz
    for axis in "yx" if is_stack else "zyx":
        if (count := int(header[f"m{axis}"])) > 0 and (length := float(header.cella[axis])) > 0:
            steps[axis] = Quantity(length / count, "angstrom")
            origin = header.origin[axis] if any(header.origin.item()) else None
            shift = int(starts[axis]) * length / count if origin is None else float(origin)
            position[axis] = Quantity(shift, "angstrom")
    return Calibration(steps, position)
