"""Turn a dataset into sharded Zarr v3."""

import itertools
import warnings
from dataclasses import dataclass
from typing import Any, Literal

from shardwise import opening
from shardwise.array import Array, stored_of
from shardwise.copying.dataset import ArrayNode, Dataset
from shardwise.copying.plan import Fill, plan_dataset, plan_fill
from shardwise.copying.raw_chunks import same_compressors
from shardwise.copying.run import run_fills
from shardwise.engine.stored_array import StoredArray
from shardwise.format.axes import PerAxis
from shardwise.format.compressors import Compressors
from shardwise.format.documents import METADATA_KEYS, Document, group_document
from shardwise.format.dtypes import storable_dtype
from shardwise.format.metadata import new_array
from shardwise.group import Group
from shardwise.jobs.old import Job
from shardwise.layout.choose import Chunks, Layout, Shards
from shardwise.layout.read_patterns import Reads
from shardwise.nodes.consolidated import with_catalog
from shardwise.nodes.documents import publish_node
from shardwise.ome.plan_levels import with_levels
from shardwise.sources import open_dataset
from shardwise.stores import StorageOptions
from shardwise.stores.base import ANY_VERSION, Access, Store, clean_path
from shardwise.stores.local.store import LocalStore
from shardwise.stores.strays import is_stray
from shardwise.text import Size, parse_size
from shardwise.threads import run_all
from shardwise.tools.destination import InPlace, choose_destination

_FILE_WORKERS = 8
_NAMED_FILES = 10


def convert(
    source: Any,
    target: Any,
    *,
    chunks: Chunks | Literal["keep"] = "auto",
    shards: Shards = "auto",
    compressors: Compressors = "auto",
    reads: Reads = None,
    writes: PerAxis | None = None,
    max_files: int | None = None,
    levels: int | Literal["auto"] | None = None,
    coarsen: PerAxis = 2,
    memory: Size = "1GB",
    scheduler: Any = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
    fsync: bool = True,
    locking: bool = True,
) -> Array | Group:
    """Copy an array or a whole hierarchy to sharded Zarr v3, and return it opened for reading.

    The source is Zarr, TIFF, `.npy`, a folder or glob of planes, or netCDF. A target that ends in
    `.ozx` or `.zip` becomes one file. Where `chunks` and `compressors` stay as they are, which
    "keep" asks for, bytes are copied without decoding. The target opens only once it is whole.
    """
    job = Job(parse_size(memory, "memory"), scheduler, resume, overwrite, progress)
    dataset = with_levels(open_dataset(source), levels, coarsen)
    access = Access(True, fsync, locking)
    destination = choose_destination(target, job, access, storage_options, dataset)
    layout = {"chunks": chunks, "shards": shards, "reads": reads, "writes": writes}
    plan_conversion(dataset, destination, job, compressors, max_files=max_files, **layout).run()
    return opening.open(target, storage_options=storage_options)


@dataclass(frozen=True)
class Conversion:
    """A job that is planned and checked, of which nothing is written yet."""

    dataset: Dataset
    destination: InPlace
    job: Job
    fills: dict[str, Fill]
    layouts: dict[str, Layout]

    def run(self) -> None:
        root, documents = self.destination.root, self._documents()
        journal = self.job.begin(self.destination.work, self._settings())
        for depth, paths in itertools.groupby(sorted(self.fills, key=self._depth), self._depth):
            label = f"Coarsening, step {depth}" if depth else "Converting"
            run_fills([self.fills[path] for path in paths], self.job, journal, label)
        if keys := sorted(self.dataset.files):
            self.job.run(
                journal, "Other files", _Carrier(self.dataset, root), len(keys), _FILE_WORKERS
            )

        # Children come before their group, so whatever opens is whole.
        members = sorted(documents.keys() - {""}, key=_height, reverse=True)
        for _, paths in itertools.groupby(members, _height):
            run_all(lambda p: publish_node(root.child(p), documents[p]), list(paths), _FILE_WORKERS)
        self.destination.finish(documents[""], self.job)

    def _depth(self, path: str) -> int:
        """How many arrays must be written before this one can be derived."""
        derived = self.dataset.derived.get(path)
        return 1 + self._depth(derived.parent) if derived else 0

    def _documents(self) -> dict[str, Document]:
        groups = self.dataset.groups
        documents = {path: group_document(attributes) for path, attributes in groups.items()}
        documents |= {path: fill.target.metadata.document for path, fill in self.fills.items()}
        # xarray warns without consolidated metadata. Imaging tools add labels without renewing it.
        is_named = all(
            node.dimension_names or not node.cells.shape for node in self.dataset.arrays.values()
        )
        if "" in groups and is_named and not any("ome" in group for group in groups.values()):
            members = {path: document for path, document in documents.items() if path}
            documents[""] = with_catalog(documents[""], members)
        return documents

    def _settings(self) -> dict[str, Any]:
        arrays = {path: fill.target.metadata for path, fill in self.fills.items()}
        stamps = [fill.occupancy and fill.occupancy.fingerprint for fill in self.fills.values()]
        carried = sorted(self.dataset.files.items())
        return {
            "source": list(map(str, self.dataset.places)),
            "source data": [
                [stamp for stamp in stamps if stamp],
                [_stamp(place) for place in self.dataset.places],
                [store.stat(key) for _, (store, key) in carried],
            ],
            "arrays or levels": {
                p: (a.geometry.shape, a.dtype.str, str(a.fill)) for p, a in arrays.items()
            },
            "groups or coarsening": self.dataset.groups,
            "chunks": {path: array.geometry.chunks for path, array in arrays.items()},
            "shards": {
                path: array.index and array.geometry.shards for path, array in arrays.items()
            },
            "compressors": {path: array.codecs for path, array in arrays.items()},
        }


def plan_conversion(
    dataset: Dataset, destination: InPlace, job: Job, compressors: Compressors, **layout: Any
) -> Conversion:
    """Whatever can be refused is refused here. `layout` holds arguments of `plan_dataset`."""
    layouts = plan_dataset(dataset, storage=destination.work.storage, **layout)
    fills: dict[str, Fill] = {}

    def plan(path: str, node: ArrayNode, parent: StoredArray | None = None) -> None:
        target = _new_target(destination.root.child(path), node, layouts[path], compressors)
        fills[path] = plan_fill(target, node.cells, job, parent)

    # Most of the time goes into listing the sources.
    run_all(lambda path: plan(path, dataset.arrays[path]), dataset.arrays, _FILE_WORKERS)
    fills = dict(sorted(fills.items()))
    for path, derived in dataset.derived.items():
        parent = fills[derived.parent].target
        like = Array(parent)
        cells = derived.derive(like)
        plan(
            path,
            ArrayNode(cells, like.fill_value, like.dimension_names, derived.attributes),
            parent,
        )
    _warn_of_leftovers(dataset, fills)
    return Conversion(dataset, destination, job, fills, layouts)


def _warn_of_leftovers(dataset: Dataset, fills: dict[str, Fill]) -> None:
    """Files among the chunks could pass for chunks of the target, so they are not carried."""
    left = [
        f"{fill.occupancy.source.store}/{key}"
        for path, fill in fills.items()
        if fill.occupancy
        for key in sorted(fill.occupancy.others)
        if not (
            is_stray(key) or key in METADATA_KEYS or clean_path(f"{path}/{key}") in dataset.files
        )
    ]
    if left:
        more = f", and {len(left) - _NAMED_FILES:,} more" if len(left) > _NAMED_FILES else ""
        warnings.warn(
            "These files lie among an array's chunks but are none of them, and are left out: "
            f"{', '.join(left[:_NAMED_FILES])}{more}.",
            stacklevel=4,
        )


def _new_target(
    store: Store, node: ArrayNode, layout: Layout, compressors: Compressors
) -> StoredArray:
    cells = node.cells
    if isinstance(compressors, str) and compressors.strip().lower() == "keep":
        compressors = (
            same_compressors(stored_of(cells).metadata) if isinstance(cells, Array) else "auto"
        )
    metadata = new_array(
        tuple(cells.shape),
        storable_dtype(cells.dtype),
        layout.chunks,
        layout.shards,
        compressors,
        node.fill_value,
        node.dimension_names,
        node.attributes,
    )
    target = StoredArray(store, metadata)
    target.coder(writing=True)  # Unknown codecs fail here, before anything is stored.
    return target


class _Carrier:
    """Tasks that each copy one file that is not Zarr."""

    def __init__(self, dataset: Dataset, target: Store) -> None:
        self._files, self._target = sorted(dataset.files.items()), target

    def __call__(self, number: int) -> None:
        path, (source, key) = self._files[number]
        self._target.update(path, lambda commit: commit(source.stream(key), ANY_VERSION))


def _height(path: str) -> int:
    return path.count("/")


def _stamp(place: Store) -> object:
    """A file's size and time. A folder has none."""
    folder = place.parent() if isinstance(place, LocalStore) else None
    return folder and folder.stat(str(place).rpartition("/")[2])
