"""Whole trees: removing one, and moving one where the store is a folder."""

import os

from shardwise.stores.base import Store
from shardwise.stores.local.folders import remove_folder
from shardwise.stores.local.store import LocalStore


def remove_tree(store: Store) -> None:
    store.clear()
    if isinstance(store, LocalStore):
        store.was_there = False
        remove_folder(store.root)


def can_move(store: Store) -> bool:
    """Whether this is a folder that we may rename."""
    if not isinstance(store, LocalStore) or os.path.ismount(store.root):
        return False
    return os.access(os.path.dirname(store.root), os.W_OK)


def move_tree(source: Store, target: Store) -> None:
    """Rename a folder, in one step."""
    os.makedirs(os.path.dirname(str(target)), exist_ok=True)
    os.rename(str(source), str(target))
    if isinstance(source, LocalStore):
        source.was_there = False
    if isinstance(target, LocalStore):
        target.was_there = True
