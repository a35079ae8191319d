"""What stored numbers mean under the CF conventions, as xarray reads them."""

import base64
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, MetadataError


@dataclass(frozen=True)
class Decoding:
    dtype: str  # The stored type, with the sign that `_Unsigned` gives it.
    missing: tuple[int | float, ...] = ()
    scale: float = 1.0
    offset: float = 0.0

    @property
    def is_packed(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    @property
    def gives_integers(self) -> bool:
        return np.dtype(self.dtype).kind != "f" and not self.is_packed

    @property
    def result_dtype(self) -> np.dtype[Any]:
        """The type of the decoded values, leaving aside that some may be missing."""
        return np.dtype(np.float64 if self.is_packed else self.dtype)

    def missing_in(self, cells: NDArray[Any]) -> NDArray[np.bool_]:
        found = np.zeros(cells.shape, bool)
        for marker in self.missing:
            found |= cells.view(self.dtype) == marker
        return found

    def values(self, cells: NDArray[Any]) -> NDArray[Any]:
        """Decoded, but with missing cells left as numbers."""
        values = cells.view(self.dtype)
        if self.is_packed:
            values = np.multiply(values, self.scale, dtype=np.float64)
            values += self.offset
        return values

    def floats(self, cells: NDArray[Any]) -> NDArray[Any]:
        """Decoded as float32 or float64, whichever loses nothing, with NaN for missing cells."""
        values = self.values(cells)
        values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
        return np.where(self.missing_in(cells), np.nan, values) if self.missing else values

    def integers(self, cells: NDArray[Any]) -> NDArray[np.int64]:
        """Modulo 2**64, with 0 for missing cells."""
        values = self.values(cells).astype(np.int64)
        if self.missing:
            values[self.missing_in(cells)] = 0
        return values


def decoding_of(stored: StoredArray) -> Decoding:
    metadata, dtype = stored.metadata, stored.metadata.dtype
    if dtype.kind not in "biuf":
        raise ArgumentError(f"{stored.store} holds {dtype}, and statistics need real numbers.")
    document = metadata.document
    attributes = dict(document.get("attributes") or {})
    # In Zarr v2, and only there, xarray keeps `_FillValue` as the array's fill value.
    by_xarray = metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes
    if by_xarray and document.get("fill_value") is not None:
        attributes["_FillValue"] = metadata.fill.item()

    def numbers(name: str) -> list[int | float]:
        given = attributes.get(name)
        items = [] if given is None else given if isinstance(given, list) else [given]
        try:
            return list(map(_number, items))
        except (TypeError, ValueError, struct.error):
            raise MetadataError(f"{stored.store}: its {name} {given!r} is not a number.") from None

    def single(name: str, default: float) -> float:
        found = numbers(name) or [default]
        if len(found) > 1 or not np.isfinite(found[0]):
            raise MetadataError(f"{stored.store}: its {name} {found} is not one finite number.")
        return float(found[0])

    sign = {("i", "true"): "u", ("u", "false"): "i"}.get(
        (dtype.kind, str(attributes.get("_Unsigned")))
    )
    meant = np.dtype(f"{sign}{dtype.itemsize}") if sign else dtype
    markers = {_as_cell(n, dtype, meant) for n in numbers("_FillValue") + numbers("missing_value")}
    missing = tuple(sorted(marker for marker in markers if marker is not None))
    return Decoding(meant.name, missing, single("scale_factor", 1), single("add_offset", 0))


def _number(value: Any) -> int | float:
    if isinstance(value, int | float):
        return value
    if isinstance(value, str) and value.endswith("="):
        # This is how xarray writes a float `_FillValue` in Zarr v3.
        return float(struct.unpack("<d", base64.b64decode(value))[0])
    return float(value)


def _as_cell(marker: int | float, stored: np.dtype[Any], meant: np.dtype[Any]) -> Any:
    """None for a marker that no cell can equal."""
    if stored.kind == "f":
        with suppress(FloatingPointError, OverflowError), np.errstate(over="raise"):
            return None if marker != marker else stored.type(marker).item()
    elif isinstance(marker, int) or marker.is_integer():
        for dtype in (stored, meant):
            with suppress(OverflowError):
                if (cell := np.array(int(marker), dtype)) == marker:
                    return cell.view(meant).item()
    return None
