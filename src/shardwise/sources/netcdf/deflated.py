"""Read HDF5's deflated chunks as they are stored, and inflate them outside the library's lock."""

import zlib
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from shardwise.format.geometry import (
    Box,
    block_box,
    blocks_touched,
    box_shape,
    intersect,
    relative_to,
)
from shardwise.kernel import thread_count
from shardwise.sources.netcdf.variables import reading
from shardwise.threads import run_all

_DEFLATE, _SHUFFLE = h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE
# Smaller chunks take longer to handle one by one than the library takes to inflate them.
_MIN_CHUNK_BYTES = 16 << 10


def read_deflated(path: str, name: str, box: Box) -> NDArray[Any] | None:
    """None leaves the box to the library: other filters or types, unwritten chunks, or damage."""
    with reading(f"{name!r} in {path}"), h5py.File(path) as file:
        dataset = file.get(name)
        if not isinstance(dataset, h5py.Dataset) or not (filters := _filters(dataset, box)):
            return None
        dtype, chunks = dataset.dtype, dataset.chunks
        places = [block_box(coords, chunks) for coords in blocks_touched(box, chunks)]
        try:
            stored = [dataset.id.read_direct_chunk([p.start for p in place]) for place in places]
        except (OSError, RuntimeError, ValueError):
            return None
    if any(skipped_filters for skipped_filters, _ in stored):
        return None
    out = np.empty(box_shape(box), dtype.name)

    def inflate(number: int) -> None:
        chunk = np.empty(chunks, dtype)
        data = zlib.decompressobj()
        plain = np.frombuffer(data.decompress(stored[number][1], chunk.nbytes + 1), np.uint8)
        if not data.eof or plain.size != chunk.nbytes:
            raise zlib.error
        if _SHUFFLE in filters:
            for byte, plane in enumerate(plain.reshape(dtype.itemsize, -1)):
                chunk.reshape(-1).view(np.uint8)[byte :: dtype.itemsize] = plane
        else:
            chunk = plain.view(dtype).reshape(chunks)
        part = intersect(box, places[number])
        out[relative_to(part, box)] = chunk[relative_to(part, places[number])]

    try:
        run_all(inflate, range(len(places)), thread_count())
    except zlib.error:
        return None
    return out


def _filters(dataset: Any, box: Box) -> list[int]:
    """Empty unless the box lies in deflated chunks of NumPy's own numbers."""
    settings, dtype = dataset.id.get_create_plist(), dataset.dtype
    filters = [settings.get_filter(n)[0] for n in range(settings.get_nfilters())]
    suits = (
        filters in ([_DEFLATE], [_SHUFFLE, _DEFLATE])
        and dtype.kind in "iuf"
        and dataset.id.get_type() == h5py.h5t.py_create(dtype)
        and np.prod(dataset.chunks) * dtype.itemsize >= _MIN_CHUNK_BYTES
        # A netCDF variable may be shorter than its dimension.
        and all(part.stop <= length for part, length in zip(box, dataset.shape, strict=True))
    )
    return filters if suits else []
