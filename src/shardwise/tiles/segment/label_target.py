"""A new label in each image of an OME-Zarr hierarchy, which stays readable meanwhile."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from posixpath import basename, dirname, join
from typing import Any

from shardwise.array import Array, stored_of
from shardwise.copying.dataset import ArrayNode, Dataset
from shardwise.copying.plan import Fill
from shardwise.errors import ArgumentError, ExistsError, ReadOnlyError
from shardwise.format import ome
from shardwise.format.documents import METADATA_KEYS, V3_KEY, dump_document, group_document
from shardwise.group import Group, store_of
from shardwise.jobs.journal import Journal, Settings, check_idle
from shardwise.jobs.new_members import NewMembers
from shardwise.jobs.runner import Job
from shardwise.jobs.source import Source
from shardwise.jobs.target import check_apart, unfinished_job
from shardwise.nodes.documents import find_node, read_node
from shardwise.ome.build_pyramid import fill_levels, plan_level_fills
from shardwise.ome.make_image import list_label, unlist_label
from shardwise.ome.plan_levels import continue_label
from shardwise.stores.base import Store
from shardwise.stores.strays import is_stray
from shardwise.threads import run_all
from shardwise.tiles.images import find_images
from shardwise.tiles.model import Form, Model
from shardwise.tiles.result_groups import describe
from shardwise.tiles.targets import Storing, TiledResult


class LabelTarget:
    def __init__(self, source: Array | Group, name: Any, storing: Storing, job: Job) -> None:
        self.store = root = store_of(source)
        is_name = isinstance(name, str) and name.isprintable() and not set(name) & set("/\\")
        if not is_name or name[:1] in ("", ".") or name in METADATA_KEYS or is_stray(name):
            raise ArgumentError(f"labels is {name!r}; expected a plain name such as 'nuclei'.")
        if isinstance(source, Array):
            raise ArgumentError(
                f"labels={name!r} needs an OME-Zarr image or plate, and {root} is an array. Give "
                "a target instead."
            )
        if read_node(root).get("zarr_format") == 2:
            raise ReadOnlyError(
                f"{root} is Zarr v2, which shardwise only reads. Give a target in place of "
                "labels, or make a v3 copy with `shardwise convert`."
            )
        check_idle(root)
        self.source = find_images(source, skips=NewMembers(root).skips)
        if any(ome.is_label(self.source.dataset.groups[i.group or ""]) for i in self.source.images):
            raise ArgumentError(
                f"{root} is a label, and labels={name!r} belongs in an image. Give (image, label) "
                "as the source, or give a target."
            )
        self._name, self._storing, self._job = name, storing, job
        self._members, self._labels = NewMembers(root), Dataset({}, places=(root,))
        self._levels: dict[str, Fill] = {}

    def place(self, model: Model, form: Form) -> TiledResult:
        image = model.image
        assert image.group is not None
        path, own = (
            join(image.group, ome.LABELS, self._name),
            self.source.dataset.groups[image.group],
        )
        check_apart(self.store.child(path), [source.store for source in model.sources])
        placed = self._storing.place(self._work(join(path, "0")), model, form)
        metadata = placed.stored.metadata
        self._labels.arrays[join(path, "0")] = ArrayNode(
            Array(placed.stored), 0, metadata.dimension_names
        )
        self._labels.groups[path] = ome.label_like(
            describe(own, image, metadata, path="0"), self._name
        )
        continue_label(self._labels, path, ome.read_image(own, image.location))
        return placed

    @contextmanager
    def claim(self, settings: Settings, sources: Iterable[Source]) -> Iterator[Journal]:
        job, members, paths = self._job, self._members, list(self._labels.groups)
        self._levels = plan_level_fills(self.store, self._work, self._labels, job)
        settings = {**settings, "labels": self._labels.groups}
        job.check_scheduler()
        with Journal(self.store) as journal:
            run_all(self._look_at, paths, self.store.concurrency)
            if not (job.resume and journal.resume(settings, sources)):
                if (journal.earlier or members.unfinished) and not (job.overwrite or job.resume):
                    raise unfinished_job(self.store, job)
                if members.old and not job.overwrite:
                    raise ExistsError(
                        f"{members.old[0]} already exists. To replace it, use overwrite."
                    )
                members.check_room(paths)
                journal.start()
                members.begin(paths, self._unlist)
                journal.start(settings, sources)
            yield journal

    def add_levels(self, journal: Journal) -> None:
        """Call this once the largest levels are whole."""
        fill_levels(self._levels, self._labels, self._job, journal)
        arrays = {path: fill.target for path, fill in self._levels.items()}
        arrays |= {
            path: stored_of(node.cells)
            for path, node in self._labels.arrays.items()
            if isinstance(node.cells, Array)
        }
        run_all(
            lambda array: array.store.put(V3_KEY, [dump_document(array.metadata.document)]),
            list(arrays.values()),
            self.store.concurrency,
        )

    def publish(self) -> Group:
        groups = {path: group_document(keys) for path, keys in self._labels.groups.items()}
        self._members.publish(groups, self._unlist, lambda: self._each(list_label))
        return Group(self.store, read_node(self.store))

    def _work(self, level: str) -> Store:
        return self._members.work(dirname(level)).child(basename(level))

    def _look_at(self, path: str) -> None:
        """Find an old label, and what an earlier run left."""
        place, work = self.store.child(path), self._members.work(path)
        if str(work) != str(place):
            self._members.skips(work)
        if not self._members.skips(place) and find_node(place):
            self._members.old.append(place)

    def _unlist(self) -> None:
        self._each(unlist_label)

    def _each(self, change: Callable[[Store], None]) -> None:
        run_all(change, list(map(self.store.child, self._labels.groups)), self.store.concurrency)
