"""Axes and weights, as people type them."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.array import Array, stored_of
from shardwise.errors import ArgumentError
from shardwise.format.cf import decoding_of
from shardwise.group import as_node
from shardwise.nodes.documents import find_node


def parse_names(text: str) -> list[str]:
    """`lat,lon`, `lat, lon` or `("lat", "lon")`."""
    names = (name.strip().strip("'\"") for name in text.strip().strip("()[]").split(","))
    return [name for name in names if name]


def parse_axes(text: str, array: Array) -> tuple[str | int, ...]:
    """A number is an axis's position, unless it is an axis's name."""
    known = array.dimension_names or ()
    return tuple(
        int(name) if re.fullmatch(r"-?\d+", name) and name not in known else name
        for name in parse_names(text)
    )


def neighbour(array: Array, name: str) -> Array | None:
    """An array in the same group, such as a coordinate."""
    parent = stored_of(array).store.parent()
    if parent is None or (document := find_node(store := parent.child(name))) is None:
        return None
    return node if isinstance(node := as_node(store, document), Array) else None


def named_weights(texts: list[str] | None, array: Array) -> dict[Any, NDArray[Any]] | None:
    factors: dict[Any, NDArray[Any]] = {}
    for text in texts or []:
        cosine = re.fullmatch(r"cos\s*\(\s*(.+?)\s*\)", text.strip(), re.IGNORECASE)
        name = cosine[1] if cosine else text.strip()
        if (source := neighbour(array, name)) is None or not source.dimension_names:
            raise ArgumentError(
                f"--weights: there is no array {name!r} with named dimensions beside "
                f"{stored_of(array).store}, whose axes are {array.dimension_names}."
            )
        values = decoding_of(stored_of(source)).floats(source[...]).astype(np.float64)
        if cosine:
            in_radians = str(source.attrs.get("units")).startswith("rad")
            values = np.cos(values if in_radians else np.deg2rad(values))
        factors[source.dimension_names] = values * factors.get(source.dimension_names, 1)
    return factors or None
