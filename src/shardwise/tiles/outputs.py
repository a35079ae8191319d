"""The array that a prediction is written to."""

from typing import Any

import numpy as np

from shardwise.engine.stored import StoredArray
from shardwise.format.axes import Names
from shardwise.format.compressors import Compressors
from shardwise.format.geometry import Shape
from shardwise.format.layout import Chunks, Shards, choose_layout, is_auto
from shardwise.format.metadata import new_array
from shardwise.stores.base import Store


def output_array(
    store: Store,
    shape: Shape,
    dtype: np.dtype[Any],
    names: Names,
    source_layout: tuple[Shape, Shape | None],
    chunks: Chunks,
    shards: Shards,
    compressors: Compressors,
) -> StoredArray:
    """Nothing is stored yet. A sharded source's layout is kept unless the user gives another."""
    if is_auto(chunks) and is_auto(shards) and source_layout[1]:
        chunks, shards = source_layout
    layout = choose_layout(shape, dtype, chunks, shards, names, store.storage)
    stored = StoredArray(store, new_array(shape, dtype, *layout, compressors, None, names))
    stored.coder(writing=True)  # Unknown codecs fail here, before anything is replaced.
    return stored
