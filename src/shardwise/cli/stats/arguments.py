"""Axes, blocks and weights, as people type them."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.array import Array, stored_of
from shardwise.cli.options import parse_shape
from shardwise.errors import ArgumentError
from shardwise.format.cf import decoding_of
from shardwise.stats.coordinates import neighbour
from shardwise.stats.format.stats_group import read_all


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


def parse_blocks(texts: list[str] | None, array: Array) -> Any:
    """`time=MS,lat=1deg,lon=20`, or any shape. Several go with the sets of axes in turn."""

    def parse(text: str) -> Any:
        if "=" not in text:
            is_rule = re.fullmatch(r"[\d.]*[^\W\dx×][\w-]*|[\d.]+°", text.strip(), re.IGNORECASE)
            return text.strip() if is_rule else parse_shape(text, "--block")
        by_axis = {}
        for name, _, rule in (part.partition("=") for part in parse_names(text.strip(" {}"))):
            axes, rule = parse_axes(name, array), rule.strip(" '\"")
            if len(axes) != 1 or not rule or axes[0] in by_axis:
                raise ArgumentError(
                    f"--block: {text!r} is not of the form time=MS,lat=1deg,lon=20."
                )
            by_axis[axes[0]] = int(rule) if rule.isdecimal() else rule
        return by_axis

    blocks = list(map(parse, texts or ["auto"]))
    return blocks[0] if len(blocks) == 1 else [{} if b == "auto" else b for b in blocks]


def parse_share(text: str, option: str) -> float:
    """`0.05` or `5%`."""
    try:
        share = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        raise ArgumentError(f"{option}: {text!r} is not a share such as 0.05 or 5%.") from None
    if share > 1 and "%" not in text:
        raise ArgumentError(f"{option}: write {share:g}%, or {100 * share:g}% if you mean that.")
    return share


def named_weights(texts: list[str] | None, array: Array) -> dict[Any, NDArray[Any]] | None:
    factors: dict[Any, NDArray[Any]] = {}
    for text in texts or []:
        cosine = re.fullmatch(r"cos\s*\(\s*(.+?)\s*\)", text.strip(), re.IGNORECASE)
        name = cosine[1] if cosine else text.strip()
        source = neighbour(stored_of(array), name)
        if source is None or not (dims := source.metadata.dimension_names):
            raise ArgumentError(
                f"--weights: there is no array {name!r} with named dimensions beside "
                f"{stored_of(array).store}, whose axes are {array.dimension_names}."
            )
        values = decoding_of(source).floats(read_all(source)).astype(np.float64)
        if cosine:
            units = (source.metadata.document.get("attributes") or {}).get("units")
            values = np.cos(values if str(units).startswith("rad") else np.deg2rad(values))
        factors[dims] = values * factors.get(dims, 1)
    return factors or None
