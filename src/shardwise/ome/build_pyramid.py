"""Add coarser levels to images where they lie."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardwise.array import Array, stored_of
from shardwise.copying.dataset import Dataset
from shardwise.copying.plan import Fill, plan_dataset, plan_fill
from shardwise.copying.raw_chunks import same_compressors
from shardwise.copying.run import run_fills
from shardwise.copying.sparse import Occupancy
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ExistsError
from shardwise.format.axes import PerAxis
from shardwise.format.documents import Document, dump_document, group_document
from shardwise.format.metadata import new_array
from shardwise.group import Group, store_of
from shardwise.hierarchy.as_dataset import open_hierarchy
from shardwise.jobs.journal import Journal
from shardwise.jobs.runner import Job
from shardwise.jobs.target import holds_node, unfinished_job
from shardwise.nodes.documents import (
    JOURNAL_KEY,
    create_node,
    publish_node,
    read_document,
    read_node,
    update_node,
    withdraw_node,
)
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
from shardwise.stores.local.trees import remove_tree
from shardwise.text import Size, parse_size

# In place of a journal, this marks a level's folder as ours to clear until the job has ended.
_UNFINISHED_LEVEL = {"unfinished": "level"}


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
    """Make an image, a plate, a plain group or an array viewable as OME-Zarr, without a copy.

    `levels` counts the full resolution, and one number for `coarsen` applies to y and x. Images
    are averaged and labels take the most frequent value; `labels` says that `image` is one. A bare
    array becomes a group that holds it as "0". Replacing existing levels needs `overwrite`.
    """
    job = Job(parse_size(memory, "memory"), scheduler, resume, overwrite, progress)
    check_levels(levels)
    if isinstance(image, Array | Group):
        store = store_of(image)
    else:
        store = open_store(image, Access(True, fsync, locking), storage_options)
    store.check_writable()
    finish_move(store)

    def planned(group: Store, dataset: Dataset) -> tuple[Dataset, Dataset]:
        owner = image_above(group)
        old = as_images(dataset, labels, owner)
        follows = levels_like(owner.image) if owner and levels == "auto" else None
        return old, with_levels(old, *(follows or (levels, coarsen)))

    root = image_group(store, image, lambda bare: planned(store, with_levels(bare, 1, 1)))
    unfinished: list[Store] = []

    def is_unfinished(folder: Store) -> bool:
        found = read_document(folder, JOURNAL_KEY)
        if found and found[0] == _UNFINISHED_LEVEL:
            unfinished.append(folder)
        return folder in unfinished

    old, new = planned(root, open_hierarchy(root, is_unfinished))
    _build(root, old, new, unfinished, job)
    if image_above(root):
        list_label(root)
    return Group(root, read_node(root))


def _build(root: Store, old: Dataset, new: Dataset, unfinished: list[Store], job: Job) -> None:
    """At every moment, an image lists only levels that are whole."""
    fills = _plan(root, new, job)
    settings = _settings(new, fills)
    with Journal(root) as journal:
        if not (job.resume and journal.resume(settings, [])):
            stale = [root.child(path) for path in old.arrays.keys() - new.arrays.keys()]
            if not job.overwrite and unfinished and not job.resume:
                raise unfinished_job(root, job)
            if not job.overwrite and stale:
                raise ExistsError(
                    f"{root} already has coarser levels. To replace them, use overwrite."
                )
            wanted = [fill.target.store for fill in fills.values()]
            _make_room(journal, old, wanted, stale + unfinished)
            journal.start(settings)

        waiting, step = dict(fills), 1
        while waiting:
            ready = [path for path in waiting if new.derived[path].parent not in waiting]
            run_fills({path: waiting.pop(path) for path in ready}, job, journal, f"Level {step}")
            step += 1
        for fill in fills.values():
            publish_node(fill.target.store, fill.target.metadata.document)
        _describe(root, new)
        for fill in fills.values():
            fill.target.store.put(JOURNAL_KEY, None)


def _plan(root: Store, dataset: Dataset, job: Job) -> dict[str, Fill]:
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
        stored[path] = StoredArray(root.child(path), metadata)
        fills[path] = plan_fill(stored[path], node.derive(Array(parent)), job, parent)
    return fills


def _settings(dataset: Dataset, fills: dict[str, Fill]) -> dict[str, Any]:
    return {
        "image data": {
            path: Occupancy.of(fill.parent).fingerprint
            for path, fill in fills.items()
            if fill.parent and dataset.derived[path].parent not in fills
        },
        "levels, coarsen or labels": [
            {path: fill.target.metadata.document for path, fill in fills.items()},
            {path: attributes.get("ome") for path, attributes in dataset.groups.items()},
        ],
    }


def _make_room(journal: Journal, old: Dataset, wanted: list[Store], doomed: list[Store]) -> None:
    for folder in wanted:
        if str(folder) not in map(str, doomed) and holds_node(folder):
            raise ExistsError(f"{folder} is in the way of a level. Rename it.")
    journal.start()
    mark = [dump_document(_UNFINISHED_LEVEL)]
    for folder in doomed:
        folder.put(JOURNAL_KEY, mark)
    _describe(journal.store, with_levels(old, 1, 1))
    for folder in doomed:
        withdraw_node(folder)
        folder.clear(keep=(JOURNAL_KEY,))  # The mark goes last.
        remove_tree(folder)
    for folder in wanted:
        folder.put(JOURNAL_KEY, mark)


def _describe(root: Store, dataset: Dataset) -> None:
    """Store the OME keys and the dimension names, wherever they have changed."""
    for path, attributes in dataset.groups.items():
        if "ome" in attributes:
            create_node(root.child(path), group_document())
            _update(root.child(path), functools.partial(_with_ome, attributes))
    for path, node in dataset.arrays.items():
        if node.dimension_names:
            _update(root.child(path), functools.partial(_with_names, node.dimension_names))


def _with_ome(attributes: Document, group: Document) -> Document:
    """Attributes that others have set while the job ran stay."""
    moved = attributes["ome"].keys() - attributes.keys()  # From where OME-Zarr 0.4 has them.
    kept = {key: v for key, v in (group.get("attributes") or {}).items() if key not in moved}
    return group | {"attributes": kept | {"ome": attributes["ome"]}}


def _with_names(names: tuple[str | None, ...], array: Document) -> Document:
    return array | {"dimension_names": list(names)}


def _update(store: Store, change: Callable[[Document], Document]) -> None:
    if change(document := read_node(store)) != document:
        update_node(store, change)
