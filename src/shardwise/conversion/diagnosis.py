"""What is wrong with the layouts of a stored hierarchy."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from shardwise.conversion.survey import Usage
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.planner import layout_for
from shardwise.format.sizes import format_size
from shardwise.format.tables import counted

# Each bound lies well outside what the planner chooses.
_EXCESS_OF_FILES = 10
_HUGE_CHUNK_BYTES = 8 << 20
_TINY_CHUNK_BYTES = 2 << 10
_FEW_CHUNKS = 64
_HUGE_INDEX_BYTES = 16 << 20


class Problem(NamedTuple):
    kind: str
    arrays: list[str]  # Their paths, the largest array first.
    message: str  # About the first of them.


def diagnose(root: Usage) -> list[Problem]:
    problems: dict[str, Problem] = {}
    for usage in sorted(root.walk(), key=lambda usage: -usage.nbytes):
        if usage.metadata:
            for kind, message in _flaws(usage, usage.metadata):
                problems.setdefault(kind, Problem(kind, [], message)).arrays.append(usage.node.path)
    return list(problems.values())


def files_when_converted(root: Usage) -> int:
    """At most, if `convert` is given no options."""
    return root.files - sum(
        len(usage.shards) - _planned_shards(usage.metadata)
        for usage in root.walk()
        if usage.metadata
    )


def _planned_shards(metadata: ArrayMetadata) -> int:
    shape, names = metadata.geometry.shape, metadata.dimension_names
    return layout_for(shape, metadata.dtype, None, None, "local", None, names).geometry.shard_count


def _flaws(usage: Usage, metadata: ArrayMetadata) -> Iterator[tuple[str, str]]:
    geometry, chunk_size = metadata.geometry, format_size(metadata.chunk_nbytes)
    planned, stored = _planned_shards(metadata), len(usage.shards)
    if stored and stored >= _EXCESS_OF_FILES * planned:
        yield (
            "too many files",
            f"{counted(stored, 'file')} of about {format_size(usage.shard_bytes / stored)} are "
            f"slow to copy and to list, and {counted(planned, 'shard')} would do.",
        )
    if metadata.chunk_nbytes > _HUGE_CHUNK_BYTES:
        yield "chunks too large", f"a read of even one cell may fetch and decode {chunk_size}."
    if metadata.chunk_nbytes < _TINY_CHUNK_BYTES and math.prod(geometry.chunk_grid) > _FEW_CHUNKS:
        yield "chunks too small", f"chunks of {chunk_size} compress badly and are slow to read."
    if metadata.index and metadata.index.nbytes > _HUGE_INDEX_BYTES:
        index_size = format_size(metadata.index.nbytes)
        yield "index too large", f"the first read of each shard fetches an index of {index_size}."
