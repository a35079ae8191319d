"""Add coarser levels to images where they lie."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardwise.array import Array, stored_of
from shardwise.copying.dataset import Dataset
from shardwise.copying.plan import Fill, plan_dataset, plan_fill
from shardwise.copying.raw_chunks import same_compressors
from shardwise.copying.run import run_fills
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ExistsError
from shardwise.format import ome
from shardwise.format.axes import PerAxis
from shardwise.format.documents import Document, group_document
from shardwise.format.metadata import new_array
from shardwise.group import Group, store_of
from shardwise.hierarchy.as_dataset import open_hierarchy
from shardwise.jobs.journal import Journal, check_idle
from shardwise.jobs.new_members import NewMembers
from shardwise.jobs.runner import Job
from shardwise.jobs.source import Source
from shardwise.jobs.target import unfinished_job
from shardwise.nodes.changes import create_node, update_node
from shardwise.nodes.documents import read_node
from shardwise.ome.make_image import (
    as_images,
    finish_move,
    image_above,
    image_group,
    levels_like,
    list_label,
)
from shardwise.ome.plan_levels import Levels, check_levels, with_levels
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access, Store
from shardwise.text import Size, parse_size
from shardwise.threads import map_all, run_all


def build_pyramid(
    image: Any,
    *,
    levels: Levels = "auto",
    coarsen: PerAxis = 2,
    labels: bool = False,
    memory: Size = "1GB",
    scheduler: Any = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
    fsync: bool = True,
    locking: bool = True,
) -> Group:
    """Add resolution levels to stored data where it lies, so that viewers open it as OME-Zarr.

    Images are averaged, and labels take their most frequent value.

    Args:
        image: An image, a plate, a plain group or an array, in Zarr v3. A bare array becomes a
            group that holds it as "0".
        levels: How many levels there are afterwards, the full resolution included.
        coarsen: The factor between levels, for y and x or by axis.
        labels: Whether `image` holds labels, where its path and metadata do not say so.
        memory: The budget, on top of which the process takes up to 300 MB.
        scheduler: A Dask client or its scheduler's address, to run on a cluster.
        resume: Go on with an interrupted run that had the same source and settings.
        overwrite: Replace the levels that are there.
        progress: Whether to show a bar; by default, on a terminal.
        storage_options: Options for a URL.
        fsync: Whether writes wait for the disk.
        locking: Whether writers take locks.

    Examples:
        >>> _ = sw.create_array("image.zarr/0", data=np.ones((8, 8), "uint8"))
        >>> sw.build_pyramid("image.zarr", levels=3)["2"].shape
        (2, 2)
    """
    job = Job(parse_size(memory, "memory"), scheduler, resume, overwrite, progress)
    check_levels(levels)
    if isinstance(image, Array | Group):
        store = store_of(image)
    else:
        store = open_store(image, Access(True, fsync, locking), storage_options)
    store.check_writable()
    check_idle(store)
    job.check_scheduler()
    finish_move(store)

    def planned(group: Store, dataset: Dataset) -> tuple[Dataset, Dataset]:
        owner = image_above(group)
        old = as_images(dataset, labels, owner)
        follows = levels_like(owner.image) if owner and levels == "auto" else None
        return old, with_levels(old, *(follows or (levels, coarsen)))

    root = image_group(store, image, lambda bare: planned(store, with_levels(bare, 1, 1)))
    with Journal(root) as journal:
        members = NewMembers(root)
        _build(journal, members, *planned(root, open_hierarchy(root, members.skips)), job)
        if image_above(root):
            list_label(root)
    return Group(root, read_node(root))


def _build(journal: Journal, members: NewMembers, old: Dataset, new: Dataset, job: Job) -> None:
    """At every moment, an image lists only levels that are whole."""
    root = journal.store
    fills = plan_level_fills(root, members.work, new, job)
    documents = {path: fill.target.metadata.document for path, fill in fills.items()}
    keys = {path: ome.ome_of(found) for path, found in new.groups.items() if ome.has_keys(found)}
    settings = {"levels, coarsen or labels": [documents, keys]}
    largest = {
        parent: fill.parent
        for path, fill in fills.items()
        if fill.parent and (parent := new.derived[path].parent) not in fills
    }
    sources = map_all(Source.of_array, list(largest.values()), root.concurrency)
    members.old = [root.child(path) for path in old.arrays.keys() - new.arrays.keys()]

    def unlist() -> None:
        _describe(root, with_levels(old, 1, 1))

    if not (job.resume and journal.resume(settings, sources)):
        if not job.overwrite and members.unfinished and not job.resume:
            raise unfinished_job(root, job)
        if not job.overwrite and members.old:
            raise ExistsError(f"{root} already has coarser levels. To replace them, use overwrite.")
        members.check_room(fills)
        journal.start()
        members.begin(fills, unlist)
        journal.start(settings, sources)

    if not journal.notes.get("built"):
        fill_levels(fills, new, job, journal)
    run_all(Source.check, sources, root.concurrency)  # One that is gone lists as empty.
    journal.notes["built"] = True
    journal.settle()
    members.publish(documents, unlist, lambda: _describe(root, new))


def fill_levels(fills: dict[str, Fill], dataset: Dataset, job: Job, journal: Journal) -> None:
    waiting, step = dict(fills), 1
    while waiting:
        ready = [path for path in waiting if dataset.derived[path].parent not in waiting]
        run_fills({path: waiting.pop(path) for path in ready}, job, journal, f"Level {step}")
        step += 1


def plan_level_fills(
    root: Store, work: Callable[[str], Store], dataset: Dataset, job: Job
) -> dict[str, Fill]:
    """Each level is stored like the one before it, in a layout of its own."""
    parents = {node.parent for node in dataset.derived.values()}
    largest = {path: node for path, node in dataset.arrays.items() if path in parents}
    layouts = plan_dataset(replace(dataset, arrays=largest), storage=root.storage)
    stored = {p: stored_of(n.cells) for p, n in largest.items() if isinstance(n.cells, Array)}
    names = {path: node.dimension_names for path, node in largest.items()}
    fills = {}
    for path, node in dataset.derived.items():
        parent, layout, names[path] = stored[node.parent], layouts[path], names[node.parent]
        like = parent.metadata
        metadata = new_array(
            node.shape,
            like.dtype,
            layout.chunks,
            layout.shards,
            same_compressors(like),
            like.fill[()],
            names[path],
            node.attributes,
        )
        stored[path] = StoredArray(work(path), metadata)
        fills[path] = plan_fill(stored[path], node.derive(Array(parent)), job, parent)
    return fills


def _describe(root: Store, dataset: Dataset) -> None:
    """Store the OME keys and the dimension names, wherever they have changed."""
    for path, attributes in dataset.groups.items():
        if ome.has_keys(attributes):
            create_node(root.child(path), group_document())
            _update(root.child(path), functools.partial(_with_ome, attributes))
    for path, node in dataset.arrays.items():
        if node.dimension_names:
            _update(root.child(path), functools.partial(_with_names, node.dimension_names))


def _with_ome(attributes: Document, group: Document) -> Document:
    """Attributes that others have set while the job ran stay."""
    return group | {"attributes": ome.with_keys_of(group.get("attributes") or {}, attributes)}


def _with_names(names: tuple[str | None, ...], array: Document) -> Document:
    return array | {"dimension_names": list(names)}


def _update(store: Store, change: Callable[[Document], Document]) -> None:
    if change(document := read_node(store)) != document:
        update_node(store, change)
