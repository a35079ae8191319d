"""Write an xarray dataset or tree in planned shards."""

from typing import TYPE_CHECKING, Any

from shardwise.copying.from_dask import fill_arrays
from shardwise.copying.lazy_reads import check_unread
from shardwise.copying.plan import plan_dataset
from shardwise.creation import unfinished_node
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import needs_extra
from shardwise.format.compressors import Compressors
from shardwise.format.documents import group_document
from shardwise.format.dtypes import storable_dtype
from shardwise.format.metadata import new_array
from shardwise.group import Group
from shardwise.layout.choose import Chunks, Shards
from shardwise.layout.read_patterns import Reads
from shardwise.nodes.consolidated import with_catalog
from shardwise.nodes.documents import publish_node
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access

if TYPE_CHECKING:
    import xarray as xr


def write_dataset(
    ds: "xr.Dataset | xr.DataTree",
    target: Any,
    *,
    chunks: Chunks = "auto",
    shards: Shards = "auto",
    compressors: Compressors = "auto",
    reads: Reads = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    fsync: bool = True,
    locking: bool = True,
) -> Group:
    """Store what `ds.to_zarr` would, in a planned layout, whatever the Dask chunks are.

    Each variable's encoding of values holds (packing, units, fill value), but not its layout.
    The group cannot be opened until it is complete.
    """
    with needs_extra("xarray"):
        from shardwise.integrations.xarray.encoding import encode_tree, lazy_values

    store = open_store(target, Access(True, fsync, locking), storage_options)
    dataset = encode_tree(ds)
    if overwrite:
        check_unread(store, lazy_values(ds))
    layouts = plan_dataset(
        dataset,
        chunks=chunks,
        shards=shards,
        reads=reads,
        storage=store.storage,
    )
    documents = {path: group_document(attributes) for path, attributes in dataset.groups.items()}
    pairs = []
    for path, node in dataset.arrays.items():
        metadata = new_array(
            node.cells.shape,
            storable_dtype(node.cells.dtype),
            layouts[path].chunks,
            layouts[path].shards,
            compressors,
            node.fill_value,
            node.dimension_names,
            node.attributes,
        )
        stored = StoredArray(store.child(path), metadata)
        stored.coder(writing=True)  # Unknown codecs fail here, before anything is replaced.
        documents[path] = metadata.document
        pairs.append((stored, node.cells))

    root = documents.pop("")
    root = with_catalog(root, documents)
    with unfinished_node(store, root, overwrite):
        fill_arrays(pairs)
        for path, document in documents.items():
            publish_node(store.child(path), document)
    return Group(store, root)
