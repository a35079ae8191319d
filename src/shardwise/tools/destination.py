"""Where a conversion writes, and how what it wrote becomes the target."""

import os
import tempfile
from dataclasses import dataclass

from shardwise.copying.dataset import Dataset
from shardwise.copying.run import SCRATCH
from shardwise.errors import ExistsError
from shardwise.format.documents import NODE_KEYS, Document
from shardwise.jobs.journal import digest
from shardwise.jobs.old import Job
from shardwise.jobs.target import check_apart, clear_node, holds_node
from shardwise.nodes.documents import JOURNAL_KEY, publish_node, withdraw_node
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access, Store
from shardwise.stores.local.store import LocalStore
from shardwise.stores.local.trees import can_move, move_tree, remove_tree
from shardwise.tools.pack import _ArchiveFile, pack


@dataclass(frozen=True)
class InPlace:
    """The target itself is written."""

    target: Store
    work: Store  # Holds the journal while the job runs.

    @property
    def root(self) -> Store:
        """Where the nodes are written."""
        return self.work

    def finish(self, root: Document, job: Job) -> None:
        """Called when all but the root's document is written."""
        publish_node(self.target, root)
        remove_tree(self.target.child(SCRATCH))
        self.target.put(JOURNAL_KEY, None)


class Replacement(InPlace):
    """A folder beside the old target is written, and takes its place when it is whole."""

    def finish(self, root: Document, job: Job) -> None:
        # Wherever this is cut short, a resumed job finds the journal, and the old data with it.
        if os.path.exists(str(self.target)):
            remove_tree(old := self.work.child(f"{SCRATCH}/old"))
            move_tree(self.target, old)
        move_tree(self.work, self.target)
        withdraw_node(self.target)  # The groups above forget the old members.
        super().finish(root, job)


@dataclass(frozen=True)
class Archive(InPlace):
    """A folder is written, packed and removed."""

    location: str
    storage_options: StorageOptions

    @property
    def root(self) -> Store:
        return self.work.child("contents")  # Apart from the journal, which outlives the packing.

    def finish(self, root: Document, job: Job) -> None:
        publish_node(self.root, root)
        pack(
            self.root,
            self.location,
            overwrite=job.overwrite,
            progress=job.progress,
            storage_options=self.storage_options,
            fsync=self.work.access.fsync,
            locking=self.work.access.locking,
        )
        clear_node(self.work)
        remove_tree(self.work)


def choose_destination(
    location: object, job: Job, access: Access, storage_options: StorageOptions, dataset: Dataset
) -> InPlace:
    """Refuses a target that is in the way, or that overlaps the source. Writes nothing."""
    name = os.fsdecode(location).rstrip("/") if isinstance(location, str | os.PathLike) else ""
    if name.lower().endswith((".zip", ".ozx")):
        is_ome = "ome" in dataset.groups.get("", {})
        file = _ArchiveFile(name, access, storage_options, job.overwrite, dataset.places, is_ome)
        target = file.folder.child(file.name)
        destination: InPlace = Archive(target, _workshop(target), name, storage_options)
    else:
        check_apart(target := open_store(location, access, storage_options), dataset.places)
        destination = _folder(target, job)
    target.check_writable()
    check_apart(destination.work, dataset.places)
    return destination


def _folder(target: Store, job: Job) -> InPlace:
    if isinstance(target, LocalStore) and os.path.isfile(target.root):
        raise ExistsError(f"{target} is a file. Choose a new or empty folder.")
    is_finished = holds_node(target) and any(map(target.stat, NODE_KEYS))
    if job.resume and target.stat(JOURNAL_KEY):
        return InPlace(target, target)
    if is_finished and not job.overwrite:
        raise ExistsError(f"{target} already exists. To replace it, use overwrite.")
    if can_move(target):
        beside = _workshop(target)
        if is_finished or (job.resume and beside.stat(JOURNAL_KEY)):
            return Replacement(target, beside)
    return InPlace(target, target)


def _workshop(target: Store) -> Store:
    """A local folder for the new target, whose name a resumed job can work out."""
    if not isinstance(target, LocalStore):
        return LocalStore(f"{tempfile.gettempdir()}/shardwise-{digest(str(target))}", target.access)
    folder, name = os.path.split(target.root)
    return LocalStore(f"{folder}/.{name}.shardwise-new", target.access)
