"""Plan the layouts of a dataset, and how to fill each array within a memory budget."""

import functools
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from shardwise.copying.any_array import stored_behind
from shardwise.copying.block_size import Copy, round_up
from shardwise.copying.dataset import Cells, Dataset
from shardwise.copying.from_dask import suits_dask
from shardwise.copying.raw_chunks import same_chunks
from shardwise.copying.sparse import Occupancy
from shardwise.copying.staging import Hop, Route, choose_route
from shardwise.copying.text_size import STRING_BYTES, layout_dtype
from shardwise.engine.stored_array import StoredArray
from shardwise.engine.write import shard_workers
from shardwise.errors import ArgumentError
from shardwise.format.axes import Names, PerAxis, is_sequence, spelled, whole_number
from shardwise.format.dtypes import has_fixed_size
from shardwise.format.geometry import Shape, box_shape, grid_shape, whole_box
from shardwise.jobs.runner import Job
from shardwise.jobs.source import Source
from shardwise.kernel import thread_count
from shardwise.layout.choose import (
    Chunks,
    Layout,
    Shards,
    best_layouts,
    gather_needs,
    layout_with,
    within,
)
from shardwise.layout.cost_model import StorageKind
from shardwise.layout.growth import appended_needs
from shardwise.layout.read_patterns import Reads, weighted
from shardwise.layout.search import Needs, rank_chunks
from shardwise.text import counted, first_of, format_size, printable, text_table

# The parts of one shard that are on their way to an object store.
_UPLOAD_BYTES = 112 << 20
# Derived cells read their parent in pieces of this size.
_PARENT_BYTES = 8 << 20
# Both sides' values, and the masks that comparing them takes.
COMPARED_PER_BYTE = 4


@dataclass(frozen=True, slots=True)
class Fill:
    """How one array will be written."""

    target: StoredArray
    cells: Cells
    route: Route | None  # None if the array has no cells, or if Dask writes them.
    occupancy: Occupancy | None = None
    parent: StoredArray | None = None  # What `cells` are derived from.
    source: Source | None = None  # Of stored cells.
    by_dask: bool = False

    @property
    def factors(self) -> Shape:
        """How many of the parent's cells stand behind one of ours."""
        derived: Any = self.cells
        return box_shape(derived.parent_box(whole_box([1] * len(derived.shape))))

    @property
    def copies_bytes(self) -> bool:
        source = self.occupancy.source if self.occupancy else None
        return source is not None and same_chunks(source.metadata, self.target.metadata)


def plan_fill(
    target: StoredArray,
    cells: Cells,
    job: Job,
    parent: StoredArray | None = None,
    *,
    text_nbytes: int = 0,
    elastic: bool = False,
) -> Fill:
    """Plan, or refuse, without writing. Cells derived from a `parent` have a `parent_box`.

    An `elastic` budget, which no user chose, grows where single chunks need more.
    """
    if 0 in target.geometry.shape:
        return Fill(target, cells, None)
    if suits_dask(target, cells):
        return Fill(target, cells, None, by_dask=True)
    copy = _costs(target, cells, parent, text_nbytes)
    route = _plan_route(target, copy, job.memory, _most_workers(target, cells, job), elastic)
    if parent or not (source := stored_behind(cells)):
        return Fill(target, cells, route, parent=parent)
    if not cells.shape:
        return Fill(target, cells, route, source=Source.of_array(source))
    occupancy = Occupancy.of(source)
    is_sparse = absent_means_same(source, target)
    return Fill(target, cells, route, occupancy if is_sparse else None, source=occupancy.origin)


def plan_checked_pass(target: StoredArray, cells: Cells, job: Job, text_nbytes: int) -> Route:
    """A route without temporary arrays, whose blocks leave room to compare them afterwards."""
    copy = _costs(target, cells, None, text_nbytes)
    copy = replace(copy, held_per_byte=COMPARED_PER_BYTE, is_in_place=True)
    route = choose_route(copy, job.memory, _most_workers(target, cells, job), 1)
    return route or _plan_route(target, copy, job.memory, 1, elastic=False)  # This refuses.


def describe_pass(hop: Hop, copies_bytes: bool, verb: str) -> str:
    if copies_bytes:
        return "copied without decoding"
    if (rereads := hop.copy.rereads(hop.block)) < 1.05:
        return f"{verb} in one pass"
    return f"{verb} from {rereads:.1f} readings of the source"


def _costs(target: StoredArray, cells: Cells, parent: StoredArray | None, text_nbytes: int) -> Copy:
    dtype, is_stored = target.metadata.dtype, stored_behind(cells) is not None
    itemsize = max(dtype.itemsize, cells.dtype.itemsize)
    if not has_fixed_size(dtype):  # Text passes through Python's strings and the coder's table.
        itemsize = 2 * (itemsize + STRING_BYTES + text_nbytes)
    upload = 2 * target.shard_nbytes * itemsize // dtype.itemsize
    fixed = 0 if target.store.has_files else min(upload, _UPLOAD_BYTES)
    if parent:
        whole = parent.shard_nbytes * parent.geometry.shard_count
        fixed += 4 * max(parent.metadata.chunk_nbytes, min(whole, _PARENT_BYTES))
    return Copy(
        target.geometry,
        tuple(max(1, length) for length in cells.chunks),
        itemsize,
        thread_count(),
        in_parallel=is_stored,
        # Other libraries assemble a box from pieces, and a cast copies it.
        held_per_byte=1 if is_stored and cells.dtype == dtype and has_fixed_size(dtype) else 2,
        comfortable_bytes=_comfortable_bytes(cells),
        fixed_bytes=fixed,
    )


def _plan_route(target: StoredArray, copy: Copy, memory: int, workers: int, elastic: bool) -> Route:
    if route := choose_route(copy, memory, workers):
        return route
    least = replace(copy, in_parallel=False).memory(copy.target.chunks, 1)
    limit, advice = f"{format_size(memory)} are allowed", "Allow more memory, or choose"
    if elastic:
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if route := choose_route(copy, min(memory + least, machine), workers):
            return route
        limit, advice = f"this machine has {format_size(machine)}", "Choose"
    raise ArgumentError(
        f"Writing {target.store} needs {format_size(1.01 * least)} of memory, and {limit}: the "
        f"source's chunks are {copy.source_chunks} and the target's {copy.target.chunks}, "
        f"{copy.target.slots:,} to a shard. {advice} smaller chunks."
    )


def _most_workers(target: StoredArray, cells: Cells, job: Job) -> int:
    if job.scheduler is not None:
        return 1  # Each of the cluster's tasks has the whole budget.
    stores = [target.store, *([source.store] if (source := stored_behind(cells)) else [])]
    waits = target.store.access.fsync or any(store.concurrency > 1 for store in stores)
    return shard_workers(target) if waits else min(shard_workers(target), thread_count())


def _comfortable_bytes(cells: Cells) -> int:
    """Small blocks stay in the processor's cache; large ones keep many requests in flight."""
    if not (source := stored_behind(cells)):
        return 4 << 20
    if not source.store.has_files:
        return 64 << 20
    return 16 << 20 if source.store.concurrency > 1 else 2 << 20


def absent_means_same(source: StoredArray, target: StoredArray) -> bool:
    theirs, ours = source.metadata.fill, target.metadata.fill
    if theirs.dtype != ours.dtype:
        return {theirs.dtype.kind, ours.dtype.kind} <= set("biuf") and theirs.item() == ours.item()
    return bool(theirs == ours) if ours.dtype.hasobject else theirs.tobytes() == ours.tobytes()


class _Outline(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    names: Names
    chunks: Chunks = "auto"  # What "keep" stands for.

    def takes(self, value: Any) -> bool:
        """A dict is for arrays with all of its axes, and a tuple for those of its rank."""
        rank = len(self.shape)
        if isinstance(value, Mapping):
            known = (*(self.names or ()), *range(-rank, rank))
            return all(spelled(axis, self.names) in known for axis in value)
        return not is_sequence(value) or len(value) == rank

    def __str__(self) -> str:
        return f"axes {tuple(self.names)}" if self.names else f"{len(self.shape)} unnamed axes"


def plan_dataset(
    dataset: Dataset,
    *,
    chunks: Chunks | Literal["keep"] = "auto",
    shards: Shards = "auto",
    reads: Reads = None,
    writes: PerAxis | None = None,
    max_files: int | None = None,
    storage: StorageKind = "local",
    text_nbytes: Mapping[str, int] | None = None,
    grows: str | None = None,
) -> dict[str, Layout]:
    """A layout for each array, derived ones too. `max_files` counts every file of the target.

    Steps will be appended along the dimension that `grows` names.
    """
    outlines = _outlines(dataset, text_nbytes or {})
    pairs = weighted(reads)
    given = [("chunks", chunks), ("shards", shards), ("writes", writes)]
    for what, value in [*given, *(("reads", shape) for shape, _ in pairs)]:
        if outlines and not any(outline.takes(value) for outline in outlines.values()):
            found = "; ".join(dict.fromkeys(map(str, outlines.values())))
            raise ArgumentError(f"{what}: {value!r} fits no array. The source has {found}.")

    def needs_of(outline: _Outline) -> Needs:
        keeps = isinstance(chunks, str) and chunks == "keep"
        wanted: Any = outline.chunks if keeps else chunks
        gather: Callable[..., Needs] = gather_needs
        if grows and outline.names and grows in outline.names:
            gather = functools.partial(appended_needs, outline.names.index(grows))
        # Beside its weight, a bare number would look like the first length of a shape.
        fitting = [pair for pair in pairs if outline.takes(pair[0])]
        return gather(
            outline.shape,
            outline.dtype,
            wanted if outline.takes(wanted) else "auto",
            shards if outline.takes(shards) else "auto",
            outline.names,
            storage,
            reads=fitting if whole_number(reads) is None else reads,
            writes=writes if outline.takes(writes) else None,
        )

    needs = list(map(functools.cache(needs_of), outlines.values()))  # A plate's wells are alike.
    kept_apart = [
        each if writes is not None and outline.takes(writes) else within(each, field)
        for (path, outline), each in zip(outlines.items(), needs, strict=True)
        for field in [dataset.fields.get(path, {})]
    ]
    try:
        chosen = best_layouts(kept_apart, max_files, _other_files(dataset))
    except ArgumentError:  # Such as a `max_files` that leaves no file for each field.
        chosen = best_layouts(needs, max_files, _other_files(dataset))
    layouts = dict(zip(outlines, chosen, strict=True))
    if max_files is None and storage == "local":
        for path, derived in dataset.derived.items():
            parent = derived.parent
            if parent in dataset.fields and not stored_behind(dataset.arrays[parent].cells):
                layouts[path] = _over_whole_shards(layouts[path], layouts[parent])
    if spanning := [path for path in dataset.fields if _spans_fields(dataset, layouts, path)]:
        warnings.warn(
            f"With these settings, the shards of {first_of(spanning)} span fields of view "
            f"({_field_size(dataset, spanning[0])}). Programs that write neighbouring fields at "
            "the same time without locks, as zarr-python and ngio do, then lose data.",
            stacklevel=2,
        )
    return layouts


@functools.lru_cache(256)
def _over_whole_shards(level: Layout, parent: Layout) -> Layout:
    """Shards as deep as the parent's, and chunks that nest with those, where the user chose none.

    Both levels can then be written in one pass. Left alone, a level has shards of a few whole
    planes, each of which needs every field of a well.
    """
    needs, shards = level.needs, parent.geometry.shards
    if needs.shards is None or any((*needs.chunks, *needs.shards, *needs.writes)):
        return level
    factors = grid_shape(parent.needs.shape, needs.shape)
    units = tuple(n // math.gcd(n, f) for n, f in zip(shards, factors, strict=True))
    chunks = rank_chunks(replace(needs, writes=units))[0]
    clipped = tuple(map(min, shards, map(round_up, needs.shape, chunks)))
    return layout_with(replace(needs, shards=clipped), chunks)


def _spans_fields(dataset: Dataset, layouts: Mapping[str, Layout], path: str) -> bool:
    shards = layouts[path].geometry.shards
    shape = layouts[path].needs.shape
    return any(n < shape[axis] and n % shards[axis] for axis, n in dataset.fields[path].items())


def _field_size(dataset: Dataset, path: str) -> str:
    return f"{' × '.join(map(str, dataset.fields[path].values()))} pixels"


def count_files(dataset: Dataset, layouts: Mapping[str, Layout]) -> int:
    """The most files that the converted dataset can have."""
    return _other_files(dataset) + sum(layout.files for layout in layouts.values())


def describe_layouts(dataset: Dataset, layouts: Mapping[str, Layout], shown: Sequence[str]) -> str:
    """A table of the arrays that are `shown`, with one row for all that are laid out alike."""
    alike: dict[Layout, list[str]] = {}
    for path in shown:
        alike.setdefault(layouts[path], []).append(printable(path) or "/")
    rows: list[Sequence[object]] = [("array", "shape", "chunks", "shards", "shard size", "files")]
    for layout, (first, *others) in alike.items():
        name = f"{first} and {len(others):,} more" if others else first
        size, files = format_size(layout.shard_nbytes), layout.files * (1 + len(others))
        rows.append((name, layout.needs.shape, layout.chunks, layout.shards, size, f"{files:,}"))
    total = counted(count_files(dataset, layouts), "file")
    lines = [text_table(rows), f"At most {total} in all, metadata included."]
    if apart := [path for path in dataset.fields if not _spans_fields(dataset, layouts, path)]:
        lines.append(
            f"The shards of {printable(first_of(apart))} stay within one field of view "
            f"({_field_size(dataset, apart[0])}), so that programs can write fields in parallel."
        )
    return "\n".join(lines)


def _other_files(dataset: Dataset) -> int:
    return len(dataset.groups) + len(dataset.files)


def _outlines(dataset: Dataset, text_nbytes: Mapping[str, int]) -> dict[str, _Outline]:
    outlines = {}
    for path, node in dataset.arrays.items():
        cells, names = node.cells, node.dimension_names
        chunks: Chunks = cells.chunks if stored_behind(cells) else "auto"
        dtype = layout_dtype(cells.dtype, text_nbytes.get(path, 0))
        outlines[path] = _Outline(tuple(cells.shape), dtype, names and tuple(names), chunks)
    for path, derived in dataset.derived.items():
        outlines[path] = outlines[derived.parent]._replace(shape=derived.shape, chunks="auto")
    return outlines
