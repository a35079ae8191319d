"""JSON documents, as they are stored."""

import io
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError, MetadataError
from shardwise.format.limits import MAX_METADATA_BYTES, MAX_METADATA_DEPTH

Document = dict[str, Any]

V3_KEY = "zarr.json"
V2_ARRAY_KEY, V2_GROUP_KEY, V2_ATTRIBUTES_KEY = ".zarray", ".zgroup", ".zattrs"
V2_CONSOLIDATED_KEY = ".zmetadata"
NODE_KEYS = (V3_KEY, V2_ARRAY_KEY, V2_GROUP_KEY)
METADATA_KEYS = (*NODE_KEYS, V2_ATTRIBUTES_KEY, V2_CONSOLIDATED_KEY)


def parse_document(data: bytes, where: str) -> Document:
    too_deep = f"{where} is nested more than {MAX_METADATA_DEPTH} levels deep."
    try:
        document = json.loads(data)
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
    buffer.writelines(map(str.encode, json.JSONEncoder(indent=2).iterencode(to_json(document))))
    data = buffer.getvalue()
    if len(data) > MAX_METADATA_BYTES:
        raise ArgumentError(
            f"The metadata would take {len(data)} bytes; the limit is {MAX_METADATA_BYTES}."
        )
    return data


def to_json(value: Any, depth: int = 0, name: object = None) -> Any:
    """Strict JSON for a value. NaN and the infinities become the strings that Zarr uses."""
    if isinstance(value, np.ndarray | np.generic):
        value = (value.astype(str) if value.dtype.kind in "mM" else value).tolist()
    if isinstance(value, Mapping | list | tuple) and depth >= MAX_METADATA_DEPTH:
        raise ArgumentError(f"Metadata may be nested at most {MAX_METADATA_DEPTH} levels deep.")
    if isinstance(value, Mapping):
        return {str(key): to_json(item, depth + 1, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item, depth + 1, name) for item in value]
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
