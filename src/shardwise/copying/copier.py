"""The copier's entry: plan the copy of a whole dataset, then write it under a job's claim.

    plan_copy(dataset, Target(store, job, dataset.places), job, compressors, **layout).write()

A job that holds its own claim calls `plan.plan_fill` for each array, and then `run.run_fills`.
"""

import functools
import itertools
import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from shardwise.copying.any_array import StoredCells, stored_behind
from shardwise.copying.cascade import run_cascades
from shardwise.copying.dataset import ArrayNode, Dataset
from shardwise.copying.keep_codecs import kept_codecs
from shardwise.copying.plan import Fill, plan_dataset, plan_fill
from shardwise.copying.run import run_fills
from shardwise.copying.text_size import text_nbytes
from shardwise.engine.stored_array import StoredArray
from shardwise.format.compressors import Compressors
from shardwise.format.documents import METADATA_KEYS, Document, dump_document, group_document
from shardwise.format.dtypes import storable_dtype
from shardwise.format.metadata import new_array
from shardwise.format.ome import has_keys
from shardwise.jobs.journal import Journal, Settings
from shardwise.jobs.runner import Job
from shardwise.jobs.shard_log import ShardLog
from shardwise.jobs.source import Source
from shardwise.layout.choose import Layout
from shardwise.nodes.consolidated import Catalog, with_catalog
from shardwise.stores.base import ANY_VERSION, Store, clean_path
from shardwise.stores.local.store import LocalStore
from shardwise.stores.strays import is_stray
from shardwise.text import first_of
from shardwise.threads import map_all

_FILE_WORKERS = 8
_NAMED_FILES = 10


class Destination(Protocol):
    """A job's `Target`, or what stands in for one, such as an archive."""

    @property
    def work(self) -> Store: ...

    def claim(
        self, settings: Settings | None = None, sources: Iterable[Source] = ()
    ) -> AbstractContextManager[Journal]: ...

    def publish(self, documents: Mapping[str, Document]) -> None: ...


@dataclass(frozen=True)
class DatasetCopy:
    """A copy that is planned and checked, of which nothing is written yet."""

    dataset: Dataset
    target: Destination
    job: Job
    fills: dict[str, Fill]
    layouts: dict[str, Layout]

    def write(self, label: str = "") -> Document:
        """Claim the target, fill it, and return the root's document, which is then published.

        With a `label`, a bar shows the progress.
        """
        if self.job.resume and not (self.dataset.places or self.dataset.fingerprint):
            warnings.warn(
                f"Nothing tells whether the source has changed since {self.target} was begun. "
                "If it has, start again with overwrite.",
                stacklevel=3,
            )
        record = () if self.job.resume is None else (self._settings(), self._sources())
        with self.target.claim(*record) as journal:
            if self.target.work.is_session:
                self.target.publish(self.documents())
            self._fill(journal, label)
            self.target.publish(documents := self.documents())
        return documents[""]

    def _fill(self, journal: Journal, label: str) -> None:
        run_cascades(self.fills, self.job, journal, label)
        for depth, paths in itertools.groupby(sorted(self.fills, key=self._depth), self._depth):
            step = f"Coarsening, step {depth}" if depth and label else label
            run_fills({path: self.fills[path] for path in paths}, self.job, journal, step)
        carry_files(self.dataset, self.target.work, self.job, journal, label and "Other files")

    def documents(self) -> dict[str, Document]:
        return new_documents(self.dataset, {path: fill.target for path, fill in self.fills.items()})

    def _depth(self, path: str) -> int:
        """How many arrays must be written before this one can be derived."""
        derived = self.dataset.derived.get(path)
        return 1 + self._depth(derived.parent) if derived else 0

    def _settings(self) -> Settings:
        arrays = {path: fill.target.metadata for path, fill in self.fills.items()}
        return {
            "source": list(map(str, self.dataset.places)),
            "source values": self.dataset.fingerprint and self.dataset.fingerprint(),
            "arrays or levels": {
                p: (a.geometry.shape, a.dtype.str, str(a.fill)) for p, a in arrays.items()
            },
            "groups or coarsening": self.dataset.groups,
            "chunks": [array.geometry.chunks for array in arrays.values()],
            "shards": [array.index and array.geometry.shards for array in arrays.values()],
            "compressors": [str(array.codecs) for array in arrays.values()],
        }

    def _sources(self) -> list[Source]:
        sources = [fill.source for fill in self.fills.values() if fill.source]
        arrays = {str(source.store) for source in sources}
        for place in self.dataset.places:
            if isinstance(place, LocalStore):
                folder, name = os.path.split(place.root)
                if place.root not in arrays and os.path.isfile(place.root):
                    sources.append(Source.of_file(LocalStore(folder, place.access), name))
            elif not arrays and not self.dataset.fingerprint:
                sources.append(Source(place, None))
        return sources + [Source.of_file(*file) for _, file in sorted(self.dataset.files.items())]


class NewArrays(NamedTuple):
    """What a dataset's arrays will be, by their paths. Derived ones come last."""

    arrays: dict[str, StoredArray]
    layouts: dict[str, Layout]
    text_nbytes: dict[str, int]


def plan_arrays(
    dataset: Dataset, root: Store, compressors: Compressors, **layout: Any
) -> NewArrays:
    """`layout` holds arguments of `plan_dataset`."""
    text = {path: text_nbytes(node.cells) for path, node in dataset.arrays.items()}
    layouts = plan_dataset(dataset, storage=root.storage, text_nbytes=text, **layout)

    def new(path: str, node: ArrayNode) -> StoredArray:
        return _new_array(root.child(path), node, layouts[path], compressors)

    paths = sorted(dataset.arrays)
    made = map_all(lambda path: new(path, dataset.arrays[path]), paths, root.concurrency)
    arrays = dict(zip(paths, made, strict=True))
    for path, derived in dataset.derived.items():
        parent = arrays[derived.parent]
        cells, like = derived.derive(StoredCells(parent)), parent.metadata
        node = ArrayNode(cells, like.fill[()], like.dimension_names, derived.attributes)
        arrays[path] = new(path, node)
    return NewArrays(arrays, layouts, text)


def new_documents(
    dataset: Dataset, arrays: Mapping[str, StoredArray], bystanders: Catalog | None = None
) -> dict[str, Document]:
    """Of each node. Consolidated metadata also lists the `bystanders`, which are there already."""
    documents = {path: group_document(attributes) for path, attributes in dataset.groups.items()}
    documents |= {path: array.metadata.document for path, array in arrays.items()}
    # xarray warns without consolidated metadata. Imaging tools add labels without renewing it.
    is_named = all(node.dimension_names or not node.cells.shape for node in dataset.arrays.values())
    is_wanted = is_named and not any(array.store.is_session for array in arrays.values())
    if "" in dataset.groups and is_wanted and not any(map(has_keys, dataset.groups.values())):
        members = {path: document for path, document in documents.items() if path}
        documents[""] = with_catalog(documents[""], members | (bystanders or {}))
    return documents


def plan_copy(
    dataset: Dataset,
    target: Destination,
    job: Job,
    compressors: Compressors,
    *,
    elastic: bool = False,
    **layout: Any,
) -> DatasetCopy:
    """Whatever can be refused is refused here.

    `layout` holds arguments of `plan_dataset`, and `elastic` is that of `plan_fill`.
    """
    if target.work.is_session and dataset.files:
        warnings.warn(
            f"Icechunk holds only Zarr, so {first_of(sorted(dataset.files))} will be left out.",
            stacklevel=3,
        )
        dataset = replace(dataset, files={})
    groups = {path: group_document(attributes) for path, attributes in dataset.groups.items()}
    dump_document(groups.get("", {}))  # One that is too large must fail before the work.
    arrays, layouts, text = plan_arrays(dataset, target.work, compressors, **layout)

    def plan(path: str) -> Fill:
        if derived := dataset.derived.get(path):
            parent = arrays[derived.parent]
            cells = derived.derive(StoredCells(parent))
            return plan_fill(arrays[path], cells, job, parent, elastic=elastic)
        cells = dataset.arrays[path].cells
        return plan_fill(arrays[path], cells, job, text_nbytes=text[path], elastic=elastic)

    # Most of the time goes into listing the sources.
    fills = dict(zip(arrays, map_all(plan, list(arrays), _FILE_WORKERS), strict=True))
    _warn_of_leftovers(dataset, fills)
    return DatasetCopy(dataset, target, job, fills, layouts)


def _warn_of_leftovers(dataset: Dataset, fills: dict[str, Fill]) -> None:
    """Files among the chunks could pass for chunks of the target, so they are not carried."""
    left = [
        f"{fill.occupancy.source.store}/{key}"
        for path, fill in fills.items()
        if fill.occupancy
        for key in sorted(fill.occupancy.others)
        if not (
            is_stray(key) or key in METADATA_KEYS or clean_path(f"{path}/{key}") in dataset.files
        )
    ]
    if left:
        more = f", and {len(left) - _NAMED_FILES:,} more" if len(left) > _NAMED_FILES else ""
        warnings.warn(
            "These files lie among an array's chunks but are none of them, and are left out: "
            f"{', '.join(left[:_NAMED_FILES])}{more}.",
            stacklevel=4,
        )


def _new_array(
    store: Store, node: ArrayNode, layout: Layout, compressors: Compressors
) -> StoredArray:
    cells = node.cells
    if isinstance(compressors, str) and compressors.strip().lower() == "keep":
        source = stored_behind(cells)
        compressors = kept_codecs(source.metadata, layout.chunks) if source else "auto"
    metadata = new_array(
        tuple(cells.shape),
        storable_dtype(cells.dtype),
        layout.chunks,
        layout.shards,
        compressors,
        node.fill_value,
        node.dimension_names,
        node.attributes,
    )
    target = StoredArray(store, metadata)
    target.coder(writing=True)  # Unknown codecs fail here, before anything is stored.
    return target


def carry_files(dataset: Dataset, root: Store, job: Job, journal: Journal, label: str) -> None:
    """Copy the files that are not Zarr."""
    if files := sorted(dataset.files.items()):
        job.run(journal, functools.partial(_carry, files, root), len(files), _FILE_WORKERS, label)


def _carry(
    files: list[tuple[str, tuple[Store, str]]], root: Store, number: int, log: ShardLog
) -> None:
    path, (source, key) = files[number]
    for _ in log.pending("/files", [number], None):
        root.update(path, lambda commit: commit(source.stream(key), ANY_VERSION))
