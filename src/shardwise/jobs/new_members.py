"""Arrays that a job adds to a hierarchy, or replaces in it, while that stays readable."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from shardwise.errors import ExistsError
from shardwise.format.documents import Document, dump_document
from shardwise.jobs.target import folder_beside, holds_node
from shardwise.nodes.changes import publish_node, renewing_once, withdraw_node
from shardwise.nodes.documents import JOURNAL_KEY, is_unfinished, read_document
from shardwise.stores.base import Store
from shardwise.stores.local.store import LocalStore
from shardwise.stores.local.trees import move_tree, remove_tree
from shardwise.stores.strays import REPLACEMENT_SUFFIX
from shardwise.threads import run_all

T = TypeVar("T")

# In place of a journal, this marks a folder as ours to clear until the job has ended.
_MARK = {"unfinished": "level"}


class NewMembers:
    """Use it under the `Journal` of `root`. In a folder, `old` arrays stay until the new are whole.

    Where a method takes `unlist`, that must make the groups stop naming the old arrays.
    """

    def __init__(self, root: Store) -> None:
        self._root = root
        self.old: list[Store] = []
        self.unfinished: list[Store] = []

    def skips(self, folder: Store) -> bool:
        """Give this to the walk of `root`, which so finds what earlier jobs left `unfinished`."""
        found = read_document(folder, JOURNAL_KEY)
        if is_marked := bool(found and found[0] == _MARK):
            self.unfinished.append(folder)
        return is_marked

    def work(self, path: str) -> Store:
        """Where the array for `path` is built."""
        place = self._root.child(path)
        return folder_beside(place) if isinstance(place, LocalStore) else place

    def check_room(self, paths: Iterable[str]) -> None:
        ours = set(map(str, self.old + self.unfinished))

        def check(path: str) -> None:
            if str(place := self._root.child(path)) not in ours and holds_node(place):
                raise ExistsError(f"{place} is in the way of a new array. Rename it.")

        self._each(check, list(paths))

    def begin(self, paths: Iterable[str], unlist: Callable[[], None]) -> None:
        """Start afresh."""
        is_intact = all(str(folder).endswith(REPLACEMENT_SUFFIX) for folder in self.unfinished)
        if self.old and is_intact and isinstance(self._root, LocalStore):
            self._remove(self.unfinished, lambda: None)
        else:
            self._remove(self.old + self.unfinished, unlist)
            self.old = []
        self.unfinished = []
        self._each(lambda path: _mark(self.work(path)), list(paths))

    def publish(
        self,
        documents: Mapping[str, Document],
        unlist: Callable[[], None],
        relist: Callable[[], None],
    ) -> None:
        """Put the arrays in their places, and `relist`. A resumed job may repeat this."""
        places = {path: self._root.child(path) for path in documents}
        waiting = {path: work for path in places if _is_beside(work := self.work(path))}
        kept = {str(waiting.get(path, place)) for path, place in places.items()}
        if doomed := [folder for folder in self.old + self.unfinished if str(folder) not in kept]:
            self._remove(doomed, unlist)

        def install(path: str) -> None:
            if path in waiting:
                remove_tree(places[path])
                move_tree(waiting[path], places[path])
            publish_node(places[path], documents[path])

        with renewing_once():
            self._each(install, list(places))
            relist()
        self._each(lambda path: places[path].put(JOURNAL_KEY, None), list(places))

    def _remove(self, folders: list[Store], unlist: Callable[[], None]) -> None:
        def remove(folder: Store) -> None:
            folder.clear(keep=(JOURNAL_KEY,))  # The mark goes last.
            remove_tree(folder)

        self._each(_mark, folders)
        with renewing_once():
            unlist()
            self._each(withdraw_node, folders)
        self._each(remove, folders)

    def _each(self, function: Callable[[T], object], items: list[T]) -> None:
        run_all(function, items, self._root.concurrency)


def _mark(folder: Store) -> None:
    folder.put(JOURNAL_KEY, [dump_document(_MARK)])


def _is_beside(work: Store) -> bool:
    """Whether an array still lies in the folder beside its place."""
    return isinstance(work, LocalStore) and is_unfinished(work)
