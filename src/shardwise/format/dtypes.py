"""Data types and fill values. Numbers are ours; zarr-python knows the rest."""

import base64
import re
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardwise.errors import ArgumentError, muted

_NUMBERS = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)


def has_fixed_size(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "OT"


def parse_type(name: Any, fill: Any, zarr_format: int, object_codec: str | None = None) -> Any:
    """The fill value as a 0-d array of the type that `name` means, in its stored byte order."""
    if isinstance(name, str) and (name if zarr_format == 3 else np.dtype(name).name) in _NUMBERS:
        return _parse_number(fill, np.dtype(name))

    from zarr.dtype import data_type_registry

    if zarr_format == 3:
        spec, fill = for_zarr_python(name, fill)
    else:
        spec = {"name": respelled_v2_type(name), "object_codec_id": object_codec}
    zarr_type = data_type_registry.match_json(spec, zarr_format=3 if zarr_format == 3 else 2)
    value = np.zeros((), zarr_type.to_native_dtype())
    # Text arrays often have a fill value of 0, which their writers meant as "nothing".
    if fill is None or (fill == 0 and value.dtype.kind in "OTSU"):
        value[()] = zarr_type.default_scalar()
    else:
        value[()] = zarr_type.from_json_scalar(fill, zarr_format=3 if zarr_format == 3 else 2)
    return value


def respelled_v2_type(name: Any) -> Any:
    """netCDF-C gives bytes and text a byte order, with which zarr-python does not know them."""
    has_no_order = isinstance(name, str) and re.fullmatch(r"[<>]([biu]1|S\d+)", name)
    return f"|{name[1:]}" if has_no_order else name


def respelled_v2_fill(document: dict[str, Any]) -> dict[str, str]:
    """The field in base 64, where netCDF-C has written text plainly, as its attribute shows."""
    fill, attributes = document.get("fill_value"), document.get("attributes")
    is_plain = isinstance(attributes, dict) and attributes.get("_FillValue") == fill
    if is_plain and isinstance(fill, str) and str(document.get("dtype"))[1:2] == "S":
        return {"fill_value": base64.b64encode(fill.encode()).decode()}
    return {}


def for_zarr_python(name: Any, fill: Any) -> tuple[Any, Any]:
    """A v3 type and its fill value, with registered forms respelled as zarr-python 3.1 has them."""
    if isinstance(name, dict) and name.get("name") == "struct":
        types = {field["name"]: field["data_type"] for field in name["configuration"]["fields"]}
        fields = [[key, for_zarr_python(kind, None)[0]] for key, kind in types.items()]
        if isinstance(fill, dict):
            fill = list(b"".join(parse_type(t, fill[key], 3).tobytes() for key, t in types.items()))
        name = {"name": "structured", "configuration": {"fields": fields}}
    elif name == "bytes":
        name = "variable_length_bytes"
    elif isinstance(name, str) and re.fullmatch(r"r\d+", name) and int(name[1:]) % 8 == 0:
        name = {"name": "raw_bytes", "configuration": {"length_bytes": int(name[1:]) // 8}}
    else:
        return name, fill
    return name, base64.b64encode(bytes(fill)).decode() if isinstance(fill, list) else fill


def _parse_number(fill: Any, dtype: np.dtype[Any]) -> Any:
    if fill is None:
        return np.zeros((), dtype)
    if dtype.kind == "c":
        part = np.dtype(f"f{dtype.itemsize // 2}")
        real, imaginary = fill if isinstance(fill, list) else (fill, 0)
        parts = np.stack([_parse_number(real, part), _parse_number(imaginary, part)])
        return parts.view(dtype.newbyteorder("=")).reshape(()).astype(dtype)
    if dtype.kind == "f" and isinstance(fill, str) and fill.startswith("0x"):
        bits = np.array(int(fill, 16), f"u{dtype.itemsize}")
        return bits.view(dtype.newbyteorder("=")).astype(dtype)
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.array(float(fill), dtype)
    value = np.array(int(fill), dtype)
    if value.item() != (int(fill) if isinstance(fill, str) else fill):
        raise ValueError(f"the fill value {fill!r} is no {dtype.name}")
    return value


def storable_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """The type in memory of an array that is created with `dtype`."""
    try:
        parsed = np.dtype(dtype)
    except TypeError as error:
        raise ArgumentError(f"dtype {dtype!r} is not a NumPy data type.") from error
    if parsed.shape:
        raise ArgumentError(f"dtype {dtype!r} has axes of its own. Make them axes of the array.")
    if parsed.kind == "T" or parsed == np.dtype(str):
        return np.dtypes.StringDType()
    return parsed.newbyteorder("=") if has_fixed_size(parsed) else parsed


def dump_type(dtype: np.dtype[Any], fill: Any) -> tuple[Any, Any]:
    """The `data_type` and `fill_value` of a v3 document."""
    try:
        if dtype.name in _NUMBERS:
            return dtype.name, _dump_number(_cast_fill(0 if fill is None else fill, dtype))

        from zarr.dtype import VariableLengthBytes, parse_dtype

        is_bytes = dtype.kind == "O"
        if is_bytes and not isinstance(fill, bytes):
            raise ValueError('for text pass dtype=str, and for bytes pass fill_value=b"".')
        zarr_type = VariableLengthBytes() if is_bytes else parse_dtype(dtype, zarr_format=3)
        scalar = zarr_type.default_scalar() if fill is None else zarr_type.cast_scalar(fill)
        with muted():  # That some types await a specification.
            name = "bytes" if is_bytes else zarr_type.to_json(3)
            return name, zarr_type.to_json_scalar(scalar, zarr_format=3)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(
            f"Zarr cannot store dtype {dtype} with fill_value {fill!r}: {error}"
        ) from error


def _cast_fill(fill: Any, dtype: np.dtype[Any]) -> Any:
    with np.errstate(invalid="ignore"):
        value = np.array(fill, dtype)
    if value.ndim or (dtype.kind in "biu" and value.item() != np.asarray(fill).item()):
        raise ValueError("the type cannot hold that value")
    return value


def _dump_number(value: Any) -> Any:
    if value.dtype.kind == "c":
        return [_dump_number(value.real), _dump_number(value.imag)]
    if np.isnan(value) and value.tobytes() != np.array(np.nan, value.dtype).tobytes():
        return f"0x{value.view(f'u{value.itemsize}').item():0{2 * value.itemsize}x}"
    return value.item()
