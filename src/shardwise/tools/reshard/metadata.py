"""The first and the last stage: withdraw the old metadata, and publish the new."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from shardwise.errors import MetadataError, StoreError
from shardwise.format import documents
from shardwise.format.documents import V3_KEY, Document, is_array
from shardwise.format.metadata import parse_array
from shardwise.jobs.target import write_members
from shardwise.nodes.changes import note_change, publish_node, withdraw_node
from shardwise.nodes.documents import JOURNAL_KEY, find_node
from shardwise.nodes.walk import CHUNK_NAME
from shardwise.stores.local.folders import tree_below
from shardwise.stores.local.store import LocalStore
from shardwise.stores.strays import TEMPORARY_SUFFIX, is_deleted, is_temporary
from shardwise.text import first_of
from shardwise.threads import map_all, run_all
from shardwise.tools.reshard.record import ReshardPlan, name_aside

# In this order, a node opens either as it was or not at all.
_OLD_KEYS = (
    documents.V2_CONSOLIDATED_KEY,
    documents.V2_ARRAY_KEY,
    documents.V2_GROUP_KEY,
    V3_KEY,
    documents.V2_ATTRIBUTES_KEY,
)
_SYNC_WORKERS = 8
# The root's document is renamed to this, and its new one from this. So the file is there exactly
# while the data is closed, and a document that is found meanwhile is some other program's.
_CLOSED = f".shardwise-closed{TEMPORARY_SUFFIX}"


def is_closed(root: LocalStore) -> bool:
    return os.path.lexists(f"{root}/{_CLOSED}")


def is_untouched(root: LocalStore, plan: ReshardPlan) -> bool:
    """Whether a run was stopped before it changed anything, so that the data may be in use."""
    if plan.stage != "withdrawing" or is_closed(root) or not _all_there(root, plan.old):
        return False
    asides = {path: name_aside(parse_array(plan.old[path], path)) for path in plan.rewritten}
    return not any(name and os.path.lexists(f"{root}/{p}/{name}") for p, name in asides.items())


def _all_there(root: LocalStore, nodes: Mapping[str, Document]) -> bool:
    """Whether the nodes open, and not as what a program has made where it found none."""

    def is_there(path: str) -> bool:
        found, wanted = find_node(root.child(path)), nodes[path]
        if found is None or found["zarr_format"] != wanted["zarr_format"]:
            return False
        return _is_blank(wanted) or not _is_blank(found)

    return all(map_all(is_there, list(nodes), root.concurrency))


def changes_nothing(root: LocalStore, plan: ReshardPlan) -> bool:
    is_same = not plan.rewritten and plan.old == plan.new
    return is_same and not any(root.stat(key) for key in _OLD_KEYS if key != V3_KEY)


def _is_blank(document: Document) -> bool:
    """zarr-python's `open` makes such a group wherever it finds no node."""
    return not (is_array(document) or document.get("attributes"))


def withdraw(root: LocalStore, plan: ReshardPlan) -> None:
    """From here on nothing opens. The root goes first, and with it the groups above forget it."""
    *_, opening = documents.node_files(plan.old[""])

    def remove(path: str) -> None:
        if not os.path.isdir(folder := f"{root}/{path}"):
            return
        keys = [key for key in _OLD_KEYS if os.path.lexists(f"{folder}/{key}")]
        if keys or plan.stage == "withdrawing":  # A stopped run may have deleted and not synced.
            store = root.child(path)
            for key in keys:
                if (path, key) == ("", opening):
                    store.rename(key, _CLOSED)
                else:
                    store.remove(key)
            store.sync()

    remove("")
    withdraw_node(root)
    _each(root, remove, plan.new.keys() - {""})


def move_aside(root: LocalStore, plan: ReshardPlan) -> None:
    def move(path: str) -> None:
        store = root.child(path)
        if name := name_aside(parse_array(plan.old[path], str(store))):
            if "c" in (names := store.names()) and name not in names:
                store.rename("c", name)
            store.sync()

    _each(root, move, plan.rewritten)


def tidy(root: LocalStore, plan: ReshardPlan) -> None:
    """Remove the folders of the old chunks. Other files in them keep the keys that they had."""

    def clear(path: str) -> None:
        store, old = root.child(path), plan.old_array(root, path)
        aside = "" if str(old.store) == str(store) else f"{os.path.basename(str(old.store))}/"
        folders: list[str] = []
        keys = [key for key, _ in tree_below(store.root, store.concurrency, folders)]
        for key in keys:
            if key.startswith(aside) and old.metadata.shard_number(key[len(aside) :]) is not None:
                raise unplanned(f"{store}/{key}")
        for key in keys:
            if aside and key.startswith(aside) and is_temporary(key):
                store.remove(key)
            elif aside and key.startswith(aside) and not is_deleted(key):
                store.rename(key, f"c/{key.removeprefix(aside)}")
        for key in sorted(folders, reverse=True):
            if CHUNK_NAME.fullmatch(top := key.partition("/")[0]) or f"{top}/" == aside:
                with suppress(OSError):  # It holds new shards, or somebody's files.
                    os.rmdir(f"{store}/{key}")

    run_all(clear, plan.rewritten, root.concurrency)


def unplanned(file: str) -> StoreError:
    return StoreError(
        f"{file} was written after the resharding began. Stop every program that has this data "
        "open, and move that file out of the folder."
    )


def check_not_written(root: LocalStore, plan: ReshardPlan, path: str, files: Iterable[str]) -> None:
    """A program that finds no array may create one, and then writes over our `files`."""
    found = None
    if any(os.path.exists(f"{root}/{path}/{key}") for key in (V3_KEY, documents.V2_ARRAY_KEY)):
        with suppress(MetadataError):
            found = find_node(store := root.child(path))
    ours = {"withdrawing": plan.old, "copying": {}, "publishing": plan.new}[plan.stage]
    if not (found and is_array(found)) or found == ours.get(path):
        return
    stopped = os.stat(f"{root}/{JOURNAL_KEY}").st_mtime_ns
    if written := [file for file in files if os.lstat(file).st_mtime_ns > stopped]:
        *_, key = documents.node_files(found)
        raise StoreError(
            f"A program created {store} again after the resharding stopped, and wrote over "
            f"{first_of(written)}. Stop it, put back what it overwrote, and delete {store}/{key}."
        )


def publish(root: LocalStore, plan: ReshardPlan) -> None:
    """Once all nodes are there the data may be in use, and what was changed since then stays."""
    if is_closed(root):
        write_members(root, plan.new)
        root.put(_CLOSED, [documents.dump_document(plan.new[""])])
        root.rename(_CLOSED, V3_KEY)
        root.sync()
        note_change(root)
        return
    found = find_node(root)
    kept = {path: new for path, new in plan.new.items() if os.path.isdir(f"{root}/{path}")}
    if not found or _is_blank(found) or not _all_there(root, kept):
        write_members(root, plan.new)
        found = plan.new[""]
    publish_node(root, found)


def remove_temporaries(root: LocalStore, plan: ReshardPlan) -> None:
    """Without locks, each write that was killed leaves a file under a name of its own."""

    def clear(path: str) -> None:
        for name in (store := root.child(path)).names():
            if is_temporary(name) and name.startswith(
                (*_OLD_KEYS, f"{JOURNAL_KEY}.", f"{_CLOSED}.")
            ):
                store.remove(name)

    _each(root, clear, plan.new)


def _each(root: LocalStore, function: Callable[[str], None], paths: Iterable[str]) -> None:
    run_all(function, sorted(paths), max(_SYNC_WORKERS, root.concurrency))
