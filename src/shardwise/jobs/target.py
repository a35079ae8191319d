"""Make room for a new array or group, without ever harming what is not ours to replace."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from shardwise.errors import ArgumentError, ExistsError
from shardwise.format.documents import NODE_KEYS
from shardwise.nodes.documents import JOURNAL_KEY, withdraw_node
from shardwise.stores.base import Store
from shardwise.stores.strays import is_stray

T = TypeVar("T")

# Never stored: only its lock is used.
_TURN_KEY = ".shardwise-turn"
# How long to wait for a creator where no lock tells whether it is alive.
_PATIENCE_SECONDS = 60


def holds_node(store: Store, *, for_group: bool = False) -> bool:
    """Whether an array, a group or an unfinished job is there. Other files are an error.

    A new group may take in arrays and groups that lie below it.
    """
    names = [name for name in store.names() if not is_stray(name)]
    # A listing can miss a document while a writer replaces it.
    if names and any(key in names or store.stat(key) for key in (*NODE_KEYS, JOURNAL_KEY)):
        return True
    for name in names:
        # A bucket may keep markers of empty folders, which cannot be deleted.
        if store.stat(name) or (not for_group and any(store.child(name).entries())):
            raise ExistsError(
                f"{store} holds {name!r} and is not a Zarr array or group, so shardwise neither "
                "writes into it nor replaces it. Choose a new or empty folder."
            )
        holds_node(store.child(name), for_group=True)
    return False


def create_in_turn(store: Store, create: Callable[[], T]) -> T:
    """Let one racing creator finish, its data included, before the next one looks at the place.

    `create` raises ExistsError if another's node or unfinished job is in its way.
    """
    with store.transaction(_TURN_KEY):
        try:
            return create()
        except ExistsError:
            if store.has_files and store.access.locking:  # So the job was no living creator's.
                raise
        import tenacity  # Slow to import, and most programs never get here.

        tenacity.Retrying(
            retry=tenacity.retry_if_result(bool),
            wait=tenacity.wait_random_exponential(0.02, max=2),
            stop=tenacity.stop_after_delay(_PATIENCE_SECONDS),
            retry_error_callback=lambda _: None,
        )(store.stat, JOURNAL_KEY)
        return create()


def check_apart(target: Store, sources: Iterable[Store]) -> None:
    for source in sources:
        if target.holds(source) or source.holds(target):
            raise ArgumentError(
                f"The target {target} and the source {source} are the same place, or one lies "
                "inside the other. Choose another target."
            )


def clear_node(store: Store) -> None:
    """Delete a node. If this is cut short, what is left cannot be opened but can be replaced."""
    store.put(JOURNAL_KEY, [b"{}"])
    withdraw_node(store)
    store.clear(keep=JOURNAL_KEY)
    store.put(JOURNAL_KEY, None)
