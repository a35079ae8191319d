"""What a stored hierarchy takes up, node by node, and what is wrong with its layouts."""

import functools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from posixpath import basename, dirname
from typing import Any, NamedTuple

import numpy as np

from shardwise.copying.plan import plan_dataset
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import CorruptDataError, MetadataError, ShardwiseError, muted
from shardwise.format.axes import Names
from shardwise.format.documents import is_array
from shardwise.format.geometry import Shape, box_shape
from shardwise.format.metadata import ArrayMetadata, parse_array
from shardwise.format.shard_index import ABSENT
from shardwise.hierarchy.as_dataset import open_hierarchy
from shardwise.layout.report import layout_for
from shardwise.nodes.documents import read_node
from shardwise.nodes.walk import Fault, Flaw, Node, walk
from shardwise.ome.field_sizes import with_fields
from shardwise.ome.field_table import FIELD_TABLE
from shardwise.stores.base import Store
from shardwise.text import counted, format_size
from shardwise.threads import run_all

# The compression of an array is judged from the indexes of this many of its shards.
_SAMPLED_SHARDS = 16


@dataclass
class Usage:
    """Of one node and all that is below it."""

    node: Node
    members: list["Usage"] = field(default_factory=list)
    metadata: ArrayMetadata | None = None  # None for a group, and for an array we cannot read.
    fault: str | None = None  # Why an array cannot be read, or how it is damaged.
    files: int = 0
    folders: int = 0
    nbytes: int = 0
    shards: list[int] = field(default_factory=list)  # Those of an array that are stored.
    shard_bytes: int = 0
    cell_bytes: float = 0  # What the stored chunks hold, uncompressed.
    field_shards: int = 0  # How many a conversion makes, if it keeps fields of view apart.

    @property
    def is_counted(self) -> bool:
        return self.node.store.can_list

    @property
    def ratio(self) -> float | None:
        return self.cell_bytes / self.shard_bytes if self.cell_bytes else None

    def walk(self) -> Iterator["Usage"]:
        yield self
        for member in self.members:
            yield from member.walk()


def survey(store: Store) -> Usage:
    """This lists every file once, and reads no chunks but those of tables of fields."""
    by_path = _usages(store)
    if store.can_list:
        _count_files(store, by_path)
    run_all(_judge_compression, [u for u in by_path.values() if u.shards], store.concurrency)
    for path, usage in sorted(by_path.items(), reverse=True):  # Members before their groups.
        usage.members.reverse()
        if path:
            group = by_path[dirname(path)]
            group.members.append(usage)
            group.files += usage.files
            group.folders += usage.folders
            group.nbytes += usage.nbytes
            group.shard_bytes += usage.shard_bytes
            group.cell_bytes += usage.cell_bytes
    if FIELD_TABLE in map(basename, by_path) and diagnose(by_path[""]):
        _count_field_shards(store, by_path)
    return by_path[""]


def _count_field_shards(store: Store, by_path: dict[str, Usage]) -> None:
    with muted(), suppress(ShardwiseError):  # What is wrong with a member is shown anyway.
        dataset = with_fields(open_hierarchy(store))
        for path, layout in plan_dataset(dataset).items():
            if path in dataset.fields and path in by_path:
                by_path[path].field_shards = layout.geometry.shard_count


def _usages(store: Store) -> dict[str, Usage]:
    """One member that is broken or unfinished does not hide the others."""
    by_path = {"": Usage(Node("", store, read_node(store)))}
    with muted():  # That files cannot be listed is shown anyway.
        for found in walk(store):
            if isinstance(found, Node):
                by_path[found.path] = _described(found)
            elif isinstance(found, Fault) and found.error and found.flaw is not Flaw.UNFINISHED:
                top = by_path[""]
                top.fault = f"{top.fault}\n{found.error}" if top.fault else str(found.error)
    return by_path


def _described(node: Node) -> Usage:
    if not is_array(node.document):
        return Usage(node)
    try:
        return Usage(node, metadata=parse_array(node.document, str(node.store)))
    except MetadataError as error:
        return Usage(node, fault=str(error))


def _count_files(store: Store, by_path: dict[str, Usage]) -> None:
    @functools.cache
    def owner(folder: str) -> Usage:
        """Called once for each folder that has a file below it, and so counts those."""
        above = owner(dirname(folder)) if folder else by_path[""]
        usage = by_path.get(folder, above)
        usage.folders += 1
        return usage

    for key, size, _ in store.entries():
        usage = owner(dirname(key))
        usage.files += 1
        usage.nbytes += size
        name = key.removeprefix(usage.node.path).lstrip("/")
        if usage.metadata and (number := usage.metadata.shard_number(name)) is not None:
            usage.shards.append(number)
            usage.shard_bytes += size


def _judge_compression(usage: Usage) -> None:
    """Absent chunks do not count, or a sparse array would seem to compress without end."""
    assert usage.metadata
    stored = StoredArray(usage.node.store, usage.metadata)
    geometry = stored.geometry
    sampled = min(len(usage.shards), _SAMPLED_SHARDS)
    cells = nbytes = 0
    for number in np.random.default_rng(0).choice(sorted(usage.shards), sampled, replace=False):
        try:
            shard = stored.find_shard(int(number))
        except CorruptDataError as error:
            usage.fault = str(error)
            continue
        if shard:
            counts = (shard.index[:, 0] != ABSENT).reshape(geometry.chunks_per_shard)
            lengths = box_shape(geometry.shard_box(int(number)))
            for length, chunk in reversed(list(zip(lengths, geometry.chunks, strict=True))):
                counts = counts @ np.clip(length - chunk * np.arange(counts.shape[-1]), 0, chunk)
            cells, nbytes = cells + int(counts), nbytes + shard.size
    if nbytes:
        usage.cell_bytes = cells * usage.metadata.dtype.itemsize * usage.shard_bytes / nbytes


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
        len(usage.shards) - _planned_shards(usage, usage.metadata)
        for usage in root.walk()
        if usage.metadata
    )


def _planned_shards(usage: Usage, metadata: ArrayMetadata) -> int:
    shape, names = metadata.geometry.shape, metadata.dimension_names
    return usage.field_shards or _shard_count(shape, metadata.dtype, names)


@functools.lru_cache  # A plate repeats a few shapes thousands of times.
def _shard_count(shape: Shape, dtype: np.dtype[Any], names: Names) -> int:
    return layout_for(shape, dtype, None, None, "local", None, names).geometry.shard_count


def _flaws(usage: Usage, metadata: ArrayMetadata) -> Iterator[tuple[str, str]]:
    geometry, chunk_size = metadata.geometry, format_size(metadata.chunk_nbytes)
    planned, stored = _planned_shards(usage, metadata), len(usage.shards)
    if stored and stored >= _EXCESS_OF_FILES * planned:
        yield (
            "too many files",
            f"{counted(stored, 'file')} of about {format_size(usage.shard_bytes / stored)} are "
            f"slow to copy and to list, and {counted(planned, 'shard')} would do.",
        )
    if metadata.chunk_nbytes > _HUGE_CHUNK_BYTES:
        yield "chunks too large", f"a read of even one value may fetch and decode {chunk_size}."
    if metadata.chunk_nbytes < _TINY_CHUNK_BYTES and math.prod(geometry.chunk_grid) > _FEW_CHUNKS:
        yield "chunks too small", f"chunks of {chunk_size} compress badly and are slow to read."
    if metadata.index and metadata.index.nbytes > _HUGE_INDEX_BYTES:
        index_size = format_size(metadata.index.nbytes)
        yield "index too large", f"the first read of each shard fetches an index of {index_size}."
