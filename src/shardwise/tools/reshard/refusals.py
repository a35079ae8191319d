"""What `reshard` refuses before its first change."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from posixpath import basename, dirname
from typing import Any, NamedTuple

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, ExistsError, NotFoundError, ReadOnlyError
from shardwise.format.documents import METADATA_KEYS, V2_ARRAY_KEY, V2_GROUP_KEY, V3_KEY
from shardwise.nodes.consolidated import steps_to, v3_catalog
from shardwise.nodes.documents import find_node, is_unfinished, resharding_advice
from shardwise.nodes.walk import CHUNK_NAME
from shardwise.stores import open_store
from shardwise.stores.base import Access, Store
from shardwise.stores.local.folders import tree_below
from shardwise.stores.local.store import LocalStore
from shardwise.stores.strays import is_temporary
from shardwise.threads import run_all
from shardwise.tools.reshard.record import name_aside

_INSTEAD = "`shardwise convert` makes a sharded copy elsewhere."
_MAX_LINKS = 40


def open_folder(path: Any, locking: bool) -> LocalStore:
    """A folder that we may change, and that no v2 group or unfinished job holds."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"reshard takes the path of a folder, not a {type(path).__name__}.")
    if re.match(r"\s*[A-Za-z][\w+.:-]*://", os.fsdecode(path)):  # It may hold a secret.
        raise ArgumentError(f"reshard works in a folder, and not at a URL. {_INSTEAD}")
    found = open_store(path, Access())
    if not isinstance(found, LocalStore) or os.path.isfile(found.root):
        raise ArgumentError(f"{found} is an archive or another file, not a folder. {_INSTEAD}")
    if not os.path.isdir(found.root):
        raise NotFoundError(f"There is no folder {found}.")
    _check_writable(found.root)
    above = [LocalStore(str(folder), Access()) for folder in Path(found.root).parents]
    for folder in reversed(above):
        if is_unfinished(folder):
            raise another_job(folder)
        if folder.stat(V2_GROUP_KEY):
            raise ArgumentError(
                f"{found} lies inside the Zarr v2 group {folder}, whose readers would no longer "
                "find it. Reshard that whole group."
            )
    for folder in above:
        if not os.access(f"{folder}/{V3_KEY}", os.R_OK):
            break
        if v3_catalog(find_node(folder) or {}, str(folder)) is not None:
            _check_writable(folder.root)  # Its consolidated metadata must follow.
    return LocalStore(found.root, Access(True, True, locking))


def another_job(folder: Store) -> ExistsError:
    advice = resharding_advice(folder)
    return ExistsError(advice or f"{folder} holds an unfinished job. Finish that first.")


def _check_writable(folder: str) -> None:
    """The superuser may write anywhere, but someone has protected such a folder on purpose."""
    if not (os.access(folder, os.W_OK | os.X_OK) and os.stat(folder).st_mode & 0o222):
        raise ReadOnlyError(f"{folder} is read-only, and reshard changes it. {_INSTEAD}")


class FileCounts(NamedTuple):
    files: int  # Without the nodes' metadata.
    metadata_files: int
    linking: set[str]  # The arrays with files that are links, and so free no room.


def check_tree(root: LocalStore, nodes: Collection[str], arrays: Collection[str]) -> FileCounts:
    """Every folder that changes must be ours, and no link may need a file that is deleted."""
    folders: list[str] = [""]
    links, files, metadata_files = [], 0, 0
    for key, item in tree_below(root.root, root.concurrency, folders):
        if item.name in METADATA_KEYS and dirname(key) in nodes:
            metadata_files += 1
        elif not is_temporary(item.name):
            files += 1
            links += [key] * item.is_symlink()

    def array_of(key: str) -> str | None:
        """The one among whose chunks `key` lies."""
        steps = (s for s in steps_to(key) if dirname(s) in arrays)
        return next((dirname(s) for s in steps if CHUNK_NAME.fullmatch(basename(s))), None)

    def check_link(key: str) -> None:
        path = f"{root}/{key}"
        if (key in nodes or array_of(key) is not None) and os.path.isdir(path):
            raise ArgumentError(
                f"{path} is a link to a folder, and reshard never changes what a link leads to. "
                f"{_INSTEAD}"
            )
        for hop in _hops(path):
            if hop.startswith(f"{root}/") and array_of(hop.removeprefix(f"{root}/")) is not None:
                raise ArgumentError(f"{path} links to {hop}, which would be deleted. {_INSTEAD}")

    run_all(check_link, links, root.concurrency)
    changing = [f"{root}/{key}" for key in folders if key in nodes or array_of(key) is not None]
    run_all(_check_writable, changing, root.concurrency)
    return FileCounts(files, metadata_files, {a for a in map(array_of, links) if a is not None})


def _hops(path: str) -> Iterator[str]:
    for _ in range(_MAX_LINKS):
        if not os.path.islink(path):
            return
        folder, name = os.path.split(os.path.join(dirname(path), os.readlink(path)))
        yield (path := os.path.join(os.path.realpath(folder), name))


def check_names_are_free(old: StoredArray, new: StoredArray, others: Collection[str]) -> None:
    """No file but an old chunk may lie where a new shard or the old chunks will."""
    store, grid = old.store, new.geometry.shard_grid
    if old.metadata.key_prefix and store.stat(V2_ARRAY_KEY):
        raise ExistsError(
            f"{store} holds a Zarr v2 and a v3 array with different files. {_INSTEAD}"
        )
    taken = [name for name in [name_aside(old.metadata)] if name and name in store.names()]
    for key in others:
        top, *parts = key.split("/")
        places = zip(parts, grid, strict=False)
        if top == "c" and all(part.isdecimal() and int(part) < count for part, count in places):
            taken.append(key)
    if taken:
        raise ExistsError(
            f"{store}/{taken[0]} is no chunk of the array, and is in the way. Move it."
        )


def check_levels_are_new(root: LocalStore, derived: Mapping[str, object]) -> None:
    for path in derived:
        if os.path.lexists(f"{root}/{path}"):
            raise ExistsError(f"{root}/{path} is in the way of a label's new level. Move it.")
