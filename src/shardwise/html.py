"""Arrays and groups as a notebook shows them. All stored text is escaped."""

import json
import math
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from shardwise.format.compressors import describe_codecs
from shardwise.format.geometry import Shape, ceil_div
from shardwise.format.metadata import ArrayMetadata
from shardwise.text import format_size

_SIDE, _LEAST_SIDE, _MARGIN = 180, 24, 20  # In pixels.
_LEAST_SPACING = 3  # Lines that are closer than this would blur into a block.
_MAX_ROWS, _MAX_TEXT = 50, 2000
_CELL = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'


def array_html(where: str, metadata: ArrayMetadata, attributes: Mapping[str, Any]) -> str:
    geometry, itemsize = metadata.geometry, metadata.dtype.itemsize

    def sized(shape: Shape, count: int | None = None) -> str:
        nbytes = format_size(itemsize * math.prod(shape))
        return f"{shape}, {nbytes}" if count is None else f"{count:,} of {shape}, {nbytes} each"

    facts = {
        "shape": sized(geometry.shape),
        "dimensions": metadata.dimension_names,
        "dtype": metadata.dtype,
        "chunks": sized(geometry.chunks, math.prod(geometry.chunk_grid)),
        "shards": sized(geometry.shards, geometry.shard_count) if metadata.index else "none",
        "codecs": describe_codecs(metadata.codecs),
        "fill value": metadata.fill,
    }
    table = _table((name, str(fact)) for name, fact in facts.items() if fact is not None)
    body = f'<div style="display:flex;flex-wrap:wrap;gap:2em">{table}{_drawing(metadata)}</div>'
    return _card("Array", where, body, attributes)


def group_html(where: str, members: Iterable[str], attributes: Mapping[str, Any]) -> str:
    names = list(members)
    items = "".join(f"<li>{_text(name)}</li>" for name in names[:_MAX_ROWS])
    return _card("Group", where, f"<ul>{items}</ul>{_more(len(names))}", attributes)


def _card(kind: str, where: str, body: str, attributes: Mapping[str, Any]) -> str:
    if attributes:
        names = list(attributes)[:_MAX_ROWS]
        rows = ((name, json.dumps(attributes[name], ensure_ascii=False)) for name in names)
        body += (
            f"<details><summary>attributes ({len(attributes):,})</summary>"
            f"{_table(rows)}{_more(len(attributes))}</details>"
        )
    # The classes keep a notebook from typesetting what lies between dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<b>shardwise.{kind}</b> <code>{_text(where)}</code>{body}</div>"
    )


def _table(rows: Iterable[tuple[str, str]]) -> str:
    cells = (f"<th {_CELL}>{_text(name)}</th><td {_CELL}>{_text(text)}</td>" for name, text in rows)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _more(count: int) -> str:
    return f"<p>and {count - _MAX_ROWS:,} more</p>" if count > _MAX_ROWS else ""


def _text(text: str, limit: int = _MAX_TEXT) -> str:
    short = text if len(text) <= limit else f"{text[:limit]}…"
    return escape(short.encode(errors="backslashreplace").decode())


def _drawing(metadata: ArrayMetadata) -> str:
    """The last two axes: the array in shards, and beside it the first shard in chunks."""
    geometry = metadata.geometry
    if not geometry.shape or 0 in geometry.shape:
        return ""
    names = metadata.dimension_names or (None,) * len(geometry.shape)
    axes = ["", *(name or f"axis {axis}" for axis, name in enumerate(names))][-2:]
    shape, shards, chunks = (
        (1, *s)[-2:] for s in (geometry.shape, geometry.shards, geometry.chunks)
    )
    if not metadata.index:
        return _grid("the array, in chunks", axes, shape, chunks)
    whole = _grid("the array, in shards", axes, shape, shards)
    return whole + _grid("a shard, in chunks", axes, tuple(map(min, shards, shape)), chunks)


def _grid(title: str, axes: list[str], shape: Shape, block: Shape) -> str:
    height, width = (max(_LEAST_SIDE, round(_SIDE * n / max(shape))) for n in shape)
    rows, columns = _borders(shape[0], block[0], height), _borders(shape[1], block[1], width)
    lines = [f"M0 {y:.1f}H{width}" for y in rows] + [f"M{x:.1f} 0V{height}" for x in columns]
    first_height, first_width = (
        max(1, side * min(1, size / n))
        for side, size, n in zip((height, width), block, shape, strict=True)
    )
    down, across = (
        f"{_text(axis, 16)}: {n:,}" if axis else "" for axis, n in zip(axes, shape, strict=True)
    )
    return (
        f'<svg role="img" width="{_SIDE + 2 * _MARGIN}" height="{_SIDE + 2 * _MARGIN}" '
        f'font-size="11" fill="currentColor"><g transform="translate({_MARGIN} {_MARGIN})">'
        f'<text y="-6">{title}</text>'
        f'<rect width="{first_width:.1f}" height="{first_height:.1f}" fill="#e8833a"/>'
        f'<rect width="{width}" height="{height}" fill="#4c8dd6" fill-opacity=".2" '
        'stroke="currentColor"/>'
        f'<path d="{"".join(lines)}" stroke="currentColor" stroke-width=".5"/>'
        f'<text y="{height + 14}">{across}</text>'
        f'<text transform="rotate(90)" y="14">{down}</text></g></svg>'
    )


def _borders(length: int, size: int, pixels: int) -> list[float]:
    count = ceil_div(length, size)
    step = ceil_div(count * _LEAST_SPACING, pixels)
    return [pixels * n * size / length for n in range(step, count, step)]
