"""JSON documents, as they are stored."""

import io
import json
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError, MetadataError
from shardwise.format.limits import MAX_METADATA_BYTES, MAX_METADATA_DEPTH

Document = dict[str, Any]
# By an object's id and depth: the object, which keeps that id taken, and its copy.
_Copies = dict[tuple[int, int], tuple[Any, Any]]

V3_KEY = "zarr.json"
V2_ARRAY_KEY, V2_GROUP_KEY, V2_ATTRIBUTES_KEY = ".zarray", ".zgroup", ".zattrs"
V2_CONSOLIDATED_KEY = ".zmetadata"
NODE_KEYS = (V3_KEY, V2_ARRAY_KEY, V2_GROUP_KEY)
METADATA_KEYS = (*NODE_KEYS, V2_ATTRIBUTES_KEY, V2_CONSOLIDATED_KEY)


# From this size on, JSON may hold the documents of many arrays.
_MANY_ARRAYS_BYTES = 64 << 10


def load_json(data: bytes) -> Any:
    return json.loads(data, object_hook=field_sharer() if len(data) > _MANY_ARRAYS_BYTES else None)


def field_sharer() -> Callable[[Document], Document]:
    """A function that gives arrays' documents one object for equal fields, attributes apart.

    Thousands of arrays then take a tenth of the memory. Nobody changes such a field in place.
    """
    fields: dict[str, Any] = {}

    def share(document: Document) -> Document:
        if "zarr_format" not in document or "shape" not in document:
            return document
        return {
            sys.intern(key): value if key == "attributes" else fields.setdefault(repr(value), value)
            for key, value in document.items()
        }

    return share


def parse_document(data: bytes, where: str) -> Document:
    too_deep = f"{where} is nested more than {MAX_METADATA_DEPTH} levels deep."
    try:
        document = load_json(data)
    except RecursionError:
        raise MetadataError(too_deep) from None
    except ValueError as error:
        raise MetadataError(f"{where} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise MetadataError(f"{where} holds a {type(document).__name__}, not a JSON object.")
    if data.count(b"{") + data.count(b"[") < MAX_METADATA_DEPTH:
        return document
    level: list[Any] = [document]
    for _ in range(MAX_METADATA_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in children for child in items if isinstance(child, dict | list)]
        if not level:
            return document
    raise MetadataError(too_deep)


def dump_document(document: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()  # `json.dumps` would first hold every token as a string of its own.
    plain = to_json(document, copies={})
    buffer.writelines(map(str.encode, json.JSONEncoder(indent=2).iterencode(plain)))
    data = buffer.getvalue()
    if len(data) > MAX_METADATA_BYTES:
        raise ArgumentError(
            f"The metadata would take {len(data)} bytes; the limit is {MAX_METADATA_BYTES}."
        )
    return data


def to_json(value: Any, depth: int = 0, name: object = None, copies: _Copies | None = None) -> Any:
    """Strict JSON for a value. NaN and the infinities become the strings that Zarr uses.

    With an empty dict for `copies`, what the value holds several times is copied once.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = (value.astype(str) if value.dtype.kind in "mM" else value).tolist()
    if isinstance(value, Mapping | list | tuple):
        if depth >= MAX_METADATA_DEPTH:
            raise ArgumentError(f"Metadata may be nested at most {MAX_METADATA_DEPTH} levels deep.")
        if copies and (known := copies.get((id(value), depth))):
            return known[1]
        copy: Any
        if isinstance(value, Mapping):
            copy = {str(key): to_json(item, depth + 1, key, copies) for key, item in value.items()}
        else:
            copy = [to_json(item, depth + 1, name, copies) for item in value]
        if copies is not None:
            copies[id(value), depth] = value, copy
        return copy
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if value is None or isinstance(value, str | int | float):
        return value
    what = f"{value!r}" if name is None else f"The value {value!r} of {name!r}"
    raise ArgumentError(f"{what} is a {type(value).__name__}, which JSON cannot hold.")


def is_array(document: Document) -> bool:
    """Tell an array from a group. A v2 document holds its `.zattrs` under "attributes"."""
    return document.get("node_type") == "array" or (
        document.get("zarr_format") == 2 and "shape" in document
    )


def node_files(document: Document) -> dict[str, Document]:
    """The files of a document by their keys. The last one makes the node open."""
    if document["zarr_format"] != 2:
        return {V3_KEY: document}
    own = {key: value for key, value in document.items() if key != "attributes"}
    key = V2_ARRAY_KEY if is_array(document) else V2_GROUP_KEY
    return {V2_ATTRIBUTES_KEY: document.get("attributes") or {}, key: own}


def group_document(attributes: Mapping[str, Any] | None = None) -> Document:
    return {"zarr_format": 3, "node_type": "group", "attributes": to_json(attributes or {})}


def named(entry: Any) -> tuple[str, Document]:
    """The name and configuration of a codec, a grid or a key encoding."""
    if isinstance(entry, str):
        return entry, {}
    return str(entry["name"]), dict(entry.get("configuration") or {})
