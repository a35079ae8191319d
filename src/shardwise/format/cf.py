"""What xarray expects of a Zarr v3 array."""

import base64
import struct
from typing import Any

from numpy.typing import NDArray

from shardwise.format.documents import Document


def fill_value_attribute(mark: NDArray[Any]) -> Document:
    """The attribute that makes xarray mask a value, given as a 0-d array of the array's type."""
    kind, value = mark.dtype.kind, mark.item()
    if kind == "f":
        return {"_FillValue": _packed(value)}
    if kind == "c":
        return {"_FillValue": [_packed(value.real), _packed(value.imag)]}
    if kind == "S":
        return {"_FillValue": base64.b64encode(value).decode()}
    return {"_FillValue": value} if kind in "biuU" else {}


def _packed(value: float) -> str:
    return base64.b64encode(struct.pack("<d", value)).decode()
