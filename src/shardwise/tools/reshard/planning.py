"""Plan what `convert` would make of a folder, as a record that needs no old metadata."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwise.copying.any_array import StoredCells, stored_behind
from shardwise.copying.block_size import run_of_cells
from shardwise.copying.copier import new_documents, plan_arrays
from shardwise.copying.dataset import Dataset
from shardwise.copying.plan import count_files
from shardwise.copying.raw_chunks import same_chunks, same_compressors
from shardwise.copying.sparse import Occupancy
from shardwise.copying.write_shard import encode_box
from shardwise.engine.list_shards import Listing, list_array
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError
from shardwise.format.documents import METADATA_KEYS, Document, dump_document
from shardwise.format.geometry import box_shape, split_box, whole_box
from shardwise.format.metadata import new_array
from shardwise.hierarchy.as_dataset import open_hierarchy
from shardwise.nodes.documents import JOURNAL_KEY, find_node, read_node
from shardwise.nodes.walk import walk_members
from shardwise.ome.field_sizes import with_fields
from shardwise.ome.plan_levels import with_label_levels
from shardwise.ome.summary import describe_plan
from shardwise.sources import statistics_in, without_nodes
from shardwise.stats.format.manifest import KEY
from shardwise.stats.format.stats_group import SUFFIX
from shardwise.stores.base import Store, clean_path
from shardwise.stores.local.store import LocalStore
from shardwise.stores.strays import is_stray
from shardwise.text import counted, first_of
from shardwise.threads import map_all
from shardwise.tools.reshard import refusals
from shardwise.tools.reshard.record import ReshardPlan, to_edges

_SAMPLES, _SAMPLE_BYTES = 4, 1 << 20
_OWN_KEYS = (*METADATA_KEYS, JOURNAL_KEY)


class Survey(NamedTuple):
    plan: ReshardPlan
    listings: dict[str, Listing]  # Of the arrays that are rewritten.
    linking: set[str]
    description: str


def survey(root: LocalStore, arguments: Document, settings: Document) -> Survey:
    """Nothing is written. `arguments` are the layout's as they were given, `settings` as JSON."""
    if KEY in (read_node(root).get("attributes") or {}):
        raise ArgumentError(f"{root} holds statistics, whose layout is fixed. Name their array.")
    whole = open_hierarchy(root, lambda folder: _refuse_job(root, folder))
    statistics = statistics_in(whole)
    dataset = with_fields(with_label_levels(without_nodes(whole, statistics)))
    olds = {p: a for p, node in dataset.arrays.items() if (a := stored_behind(node.cells))}
    tree = refusals.check_tree(root, {*dataset.groups, *olds}, olds)
    refusals.check_levels_are_new(root, dataset.derived)
    news, layouts, text_nbytes = plan_arrays(dataset, root, **arguments)
    documents = new_documents(dataset, news, _documents_in(root, statistics))
    dump_document(documents[""])  # One that is too large must fail before the work.

    def look(path: str) -> Listing:
        olds[path].coder()
        listing = list_array(olds[path])
        others = [key for key in listing.others if not is_stray(key) and key not in _OWN_KEYS]
        if _is_rewritten(olds[path], news[path]):
            refusals.check_names_are_free(olds[path], news[path], others)
        return listing._replace(others=others)

    listings = dict(zip(olds, map_all(look, list(olds), root.concurrency), strict=True))
    changing = {path: listings[path] for path in olds if _is_rewritten(olds[path], news[path])}
    growth = _growth({path: (olds[path], news[path], changing[path]) for path in changing})
    rewritten = {
        path: {
            "files": to_edges(listing.shards),
            "growth": growth[path],
            "text_bytes": text_nbytes[path],
        }
        for path, listing in changing.items()
    }
    groups = map_all(lambda p: find_node(root.child(p)), list(dataset.groups), root.concurrency)
    old = {path: group for path, group in zip(dataset.groups, groups, strict=True) if group}
    old |= {path: array.metadata.document for path, array in olds.items()}
    plan = ReshardPlan(settings, old, documents, rewritten, _derived_levels(dataset, news))

    if rewritten:
        _warn_of_statistics(root, statistics)
    _warn_of_leftovers(root, dataset, changing)
    chunk_files = sum(len(listing.shards) for listing in listings.values())
    after = count_files(dataset, layouts) + tree.files - chunk_files - len(dataset.files)
    files = f"{counted(tree.files + tree.metadata_files, 'file')} now, and at most {after:,} after."
    return Survey(plan, changing, tree.linking, f"{describe_plan(dataset, layouts)}\n\n{files}")


def _refuse_job(root: Store, folder: Store) -> bool:
    if str(folder) != str(root):
        raise refusals.another_job(folder)
    return False


def _is_rewritten(old: StoredArray, new: StoredArray) -> bool:
    def storage(array: StoredArray) -> Document:
        return array.metadata.document | {"attributes": None, "dimension_names": None}

    is_same = storage(old) == storage(new) | _optional_fields(old)
    return not is_same and 0 not in old.geometry.shape


def _optional_fields(old: StoredArray) -> Document:
    """zarr-python writes an empty list where we write nothing."""
    return {"storage_transformers": []} if "storage_transformers" in old.metadata.document else {}


def _documents_in(root: Store, groups: Sequence[str]) -> dict[str, Document]:
    documents = {}
    for path in groups:
        documents[path] = read_node(group := root.child(path))
        documents |= {f"{path}/{n.path}": n.document for n in walk_members(group, deep=True)}
    return documents


def _derived_levels(dataset: Dataset, news: dict[str, StoredArray]) -> dict[str, Document]:
    levels = {}
    for path, node in dataset.derived.items():
        coarsened: Any = node.derive(StoredCells(news[node.parent]))
        levels[path] = {"parent": node.parent, "factors": list(coarsened.factors)}
    return levels


def _growth(arrays: dict[str, tuple[StoredArray, StoredArray, Listing]]) -> dict[str, float]:
    """The new bytes for each old one, from a few chunks of each kind of array."""
    kinds, growth = defaultdict(list), dict.fromkeys(arrays, 1.0)
    for path, (old, new, listing) in arrays.items():
        if len(listing.shards) and not same_chunks(old.metadata, new.metadata):
            codecs = str(old.metadata.codecs), str(new.metadata.codecs)
            kinds[old.geometry, old.metadata.dtype, codecs].append(path)
    for paths in kinds.values():
        before = after = 0.0
        for n in range(_SAMPLES):
            share = (n + 0.5) / _SAMPLES
            old, new, listing = arrays[paths[int(share * len(paths))]]
            sizes = _sample(old, new, int(listing.shards[int(share * len(listing.shards))]))
            before, after = before + sizes[0], after + sizes[1]
        growth |= dict.fromkeys(paths, round(after / before, 3) if before else 1.0)
    return growth


def _sample(old: StoredArray, new: StoredArray, number: int) -> tuple[float, float]:
    """The bytes of one chunk of an old file, as it is and with the new codecs."""
    geometry, dtype = old.geometry, new.metadata.dtype
    if not geometry.shape:
        StoredCells(old)[()]
        return 0, 0
    held = Occupancy(old, np.array([number]), (1,) * len(geometry.shape))
    for _, shard, coords in held.chunks_in(geometry.shard_box(number)):
        for chunk in coords[len(coords) // 2 :][:1].tolist():
            box = geometry.chunk_box(chunk)
            part = next(split_box(box, run_of_cells(geometry.chunks, dtype, _SAMPLE_BYTES)))
            values = StoredCells(old)[part]
            codecs, fill = same_compressors(new.metadata), new.metadata.fill[()]
            trial = new_array(values.shape, dtype, values.shape, None, codecs, fill)
            batches = encode_box(
                StoredArray(new.store, trial), whole_box(values.shape), values, None
            )
            nbytes = sum(int(batch.lengths.sum()) for batch in batches)
            before = int(shard.index[geometry.chunk_key(chunk) % geometry.slots, 1])
            return before, nbytes * math.prod(box_shape(box)) / values.size
    return 0, 0


def _warn_of_statistics(root: LocalStore, inside: list[str]) -> None:
    found = [f"{root}/{path}" for path in inside]
    found += filter(os.path.isdir, [f"{root}{SUFFIX}"])
    if found:
        warnings.warn(
            f"The statistics in {', '.join(found)} stay, but belong to the old layout. Build them "
            "again with `shardwise stats build --overwrite`.",
            stacklevel=2,
        )


def _warn_of_leftovers(root: LocalStore, dataset: Dataset, listings: dict[str, Listing]) -> None:
    keys = (clean_path(f"{path}/{key}") for path in listings for key in listings[path].others)
    if left := sorted(f"{root}/{key}" for key in keys if key not in dataset.files):
        warnings.warn(
            f"These files lie among an array's chunks but are none of them, and stay as they are: "
            f"{first_of(left, 10)}.",
            stacklevel=2,
        )
