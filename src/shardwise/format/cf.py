"""What stored numbers mean under the CF conventions, as xarray reads them, and the way back.

*Cells* are the numbers as they are stored, and *values* are what they stand for.
"""

import base64
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import ArgumentError, MetadataError
from shardwise.format.cf_time import check_times_kept, count_times, is_time, time_terms
from shardwise.format.documents import Document, to_json
from shardwise.format.metadata import ArrayMetadata

MARKS = ("_FillValue", "missing_value")
PACKING = ("scale_factor", "add_offset", "_Unsigned", *MARKS)


@dataclass(frozen=True)
class Decoding:
    """How cells become values. Stored statistics record these fields."""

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

    def pack(self, values: NDArray[Any], missing: NDArray[np.bool_], where: str) -> NDArray[Any]:
        """The nearest cells, of the type `dtype`. Raises for a value that they would lose."""
        dtype, numbers = np.dtype(self.dtype), values

        def refuse(lost: NDArray[np.bool_], reason: str) -> None:
            if (lost := lost & ~missing).any():
                packing = f", scale_factor {self.scale} and add_offset {self.offset}"
                raise ArgumentError(
                    f"{where}: the value {values[lost][0]} {reason}. The array has the type "
                    f"{dtype}{packing if self.is_packed else ''}."
                )

        with np.errstate(all="ignore"):
            if self.is_packed:
                numbers = np.subtract(values, self.offset, dtype=np.float64) / self.scale
            is_rounded = dtype.kind != "f" and numbers.dtype.kind == "f"
            numbers = np.rint(numbers) if is_rounded else numbers
            cells = np.array(numbers, dtype)
            lost = np.isinf(cells) & np.isfinite(values) if dtype.kind == "f" else cells != numbers
        refuse(lost, "does not fit")
        if is_rounded or self.is_packed:  # Otherwise a value that equals a mark is meant as one.
            refuse(self.missing_in(cells), "would be stored as the mark of a missing one")
        if missing.any():
            if not self.missing and dtype.kind != "f":
                raise ArgumentError(
                    f"{where}: some values are missing, and there is no _FillValue of the type "
                    f"{dtype} to mark them."
                )
            cells[missing] = self.missing[0] if self.missing else np.nan
        return cells


class _Stored(Protocol):
    @property
    def store(self) -> object: ...

    @property
    def metadata(self) -> ArrayMetadata: ...


def decoding_of(stored: _Stored) -> Decoding:
    return parse_decoding(stored.metadata.dtype, cf_attributes(stored.metadata), str(stored.store))


def cf_attributes(metadata: ArrayMetadata) -> Document:
    """An array's attributes, with the `_FillValue` that in Zarr v2 xarray keeps as fill value."""
    attributes = dict(metadata.document.get("attributes") or {})
    by_xarray = metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes
    masks = attributes.get("_FillValue", 0) is not None  # An export may say that it does not.
    if by_xarray and masks and metadata.document.get("fill_value") is not None:
        attributes["_FillValue"] = metadata.fill.item()
    return attributes


def parse_decoding(dtype: np.dtype[Any], attributes: Mapping[str, Any], where: str) -> Decoding:
    """The attributes may be in JSON's types or in NumPy's."""
    if dtype.kind not in "biuf":
        raise ArgumentError(f"{where} holds {dtype}; packing and statistics need real numbers.")

    def numbers(name: str) -> list[int | float]:
        try:
            return _numbers(attributes.get(name))
        except ValueError:
            given = attributes[name]
            raise MetadataError(f"{where}: its {name} {given!r} is not a number.") from None

    def single(name: str, default: float) -> float:
        found = numbers(name) or [default]
        if len(found) > 1 or not np.isfinite(found[0]):
            raise MetadataError(f"{where}: its {name} {found} is not one finite number.")
        return float(found[0])

    meant = _meant_type(dtype, attributes)
    cells = [_as_cell(number, dtype, meant) for name in MARKS for number in numbers(name)]
    marks = {cell.view(meant).item() for cell in cells if cell is not None and cell == cell}
    missing = tuple(sorted(marks))
    return Decoding(meant.name, missing, single("scale_factor", 1), single("add_offset", 0))


def encode(
    values: NDArray[Any],
    own: Mapping[str, Any],
    dtype: np.dtype[Any],
    attributes: Mapping[str, Any],
    where: str,
) -> NDArray[Any]:
    """Cells of `dtype` that mean under `attributes` what `values` mean under their `own`.

    Decoded numbers, dates and durations need no attributes of their own. Numbers are rounded to
    the packing. What would be lost otherwise is refused: a value out of range, a time between two
    steps of the unit, another calendar, or other units.
    """
    target, given = parse_decoding(dtype, attributes, where), f"What was given for {where}"
    is_dated = values.dtype.kind in "mMO"
    if is_dated:
        missing = values != values
    else:
        source = parse_decoding(values.dtype, own, given)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        missing, values = source.missing_in(values) | (values != values), source.values(values)
    differ = "units" in own and time_terms(own) != time_terms(attributes)
    if is_dated or (differ and is_time(own)):
        values = count_times(values, missing, own, attributes, where)
        cells = target.pack(values, missing, where)
        check_times_kept(values[~missing], target.values(cells)[~missing], attributes, where)
        return cells.view(dtype)
    if differ and "units" in attributes:
        raise ArgumentError(f"{given} is in {own['units']!r}, not in {attributes['units']!r}.")
    return target.pack(np.asarray(values), np.asarray(missing), where).view(dtype)


def mark_cell(name: str, dtype: np.dtype[Any], attributes: Mapping[str, Any]) -> Any:
    """The first of the marks `name` as a 0-d array. None if no cell of `dtype` can equal one."""
    with suppress(ValueError):
        if dtype.kind in "cST":
            return np.ravel(attributes[name]).astype(dtype)[0, ...]
        meant = _meant_type(dtype, attributes)
        cells = (_as_cell(number, dtype, meant) for number in _numbers(attributes[name]))
        return next((cell for cell in cells if cell is not None), None)
    return None


def with_mark(attributes: Document, mark: NDArray[Any]) -> Document:
    """With the `_FillValue` that makes xarray mask a value, a 0-d array of the array's type.

    Text gets none, since xarray would then refuse to open the whole dataset.
    """
    kind, value = mark.dtype.kind, mark.item()
    if kind not in "biufc":
        return {name: kept for name, kept in attributes.items() if name != "_FillValue"}
    if kind == "c":
        value = [_packed(value.real), _packed(value.imag)]
    return attributes | {"_FillValue": _packed(value) if kind == "f" else value}


def _packed(value: float) -> str:
    return base64.b64encode(struct.pack("<d", value)).decode()


def _numbers(given: Any) -> list[int | float]:
    def number(value: Any) -> int | float:
        if isinstance(value, str) and value.endswith("="):  # As `_packed` writes it.
            return float(struct.unpack("<d", base64.b64decode(value))[0])
        return value if isinstance(value, int | float) else float(value)

    items = [] if given is None else to_json(given)
    try:
        return list(map(number, items if isinstance(items, list) else [items]))
    except (TypeError, struct.error) as error:
        raise ValueError from error


def _meant_type(dtype: np.dtype[Any], attributes: Mapping[str, Any]) -> np.dtype[Any]:
    unsigned = str(to_json(attributes.get("_Unsigned")))
    sign = {("i", "true"): "u", ("u", "false"): "i"}.get((dtype.kind, unsigned))
    return np.dtype(f"{sign}{dtype.itemsize}" if sign else dtype.name)


def _as_cell(mark: int | float, stored: np.dtype[Any], meant: np.dtype[Any]) -> Any:
    """A 0-d array of the stored type, or None if that cannot hold the mark."""
    if stored.kind == "f":
        with suppress(FloatingPointError, OverflowError), np.errstate(over="raise"):
            return np.array(mark, stored.name)
    elif isinstance(mark, int) or mark.is_integer():
        for dtype in (stored.name, meant):
            with suppress(OverflowError):
                if (cell := np.array(int(mark), dtype)) == mark:
                    return cell.view(stored.name)
    return None
