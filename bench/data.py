"""Pixels like a camera's, and arrays of them that tensorstore writes for every contender."""

from dataclasses import dataclass

import numpy as np
import tensorstore


def _blosc(cname, clevel):
    settings = {"cname": cname, "clevel": clevel, "shuffle": "shuffle", "blocksize": 0}
    return [{"name": "blosc", "configuration": settings}]


CODECS = {
    "raw": [],
    "zstd": [{"name": "zstd", "configuration": {"level": 3, "checksum": False}}],
    "blosc-zstd": _blosc("zstd", 3),
    "blosc-lz4": _blosc("lz4", 5),
    "default": [*_blosc("zstd", 1), {"name": "crc32c"}],
}
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
# How tensorstore uses files. A workload has a process of its own, and may add to this.
FILE_CONTEXT = {"file_io_sync": False}


@dataclass(frozen=True)
class Layout:
    shape: tuple
    chunks: tuple
    shards: tuple | None
    codec: str
    dtype: str = "uint16"

    @property
    def compressors(self):
        """As `shardwise.create_array` and `zarr.create_array` take them."""
        typesize = {"typesize": np.dtype(self.dtype).itemsize}
        return [
            codec | {"configuration": codec["configuration"] | typesize}
            if codec["name"] == "blosc"
            else codec
            for codec in CODECS[self.codec]
        ]

    @property
    def metadata(self):
        codecs = [BYTES, *self.compressors]
        if self.shards:
            index_codecs = [BYTES, {"name": "crc32c"}]
            sharding = {"chunk_shape": self.chunks, "codecs": codecs, "index_codecs": index_codecs}
            codecs = [{"name": "sharding_indexed", "configuration": sharding}]
        grid = {"name": "regular", "configuration": {"chunk_shape": self.shards or self.chunks}}
        return {"shape": self.shape, "data_type": self.dtype, "chunk_grid": grid, "codecs": codecs}


PLANES = Layout((24, 1000, 1000), (1, 1000, 1000), (24, 1000, 1000), "raw", "float64")
IMAGES = Layout((12, 5, 1000, 1000), (1, 5, 100, 100), (1, 5, 1000, 1000), "zstd")


def volume(chunk, codec):
    return Layout((256, 512, 512), (chunk,) * 3, (256,) * 3, codec)


def pixels(shape, dtype="uint16", seed=0):
    """100 plus Poisson noise around smooth structure of 20 to 1,500 counts."""
    rng, values = np.random.default_rng(seed), np.empty(shape, dtype)
    y, x = np.ogrid[: shape[-2], : shape[-1]]
    for n, plane in enumerate(values.reshape(-1, *shape[-2:])):
        structure = (np.sin(y / 37 + n / 23) * np.cos(x / 53 - n / 31) + 1) / 2
        plane[...] = 100 + rng.poisson(20 + 1480 * structure**10)
    return values


def create(path, layout):
    """An empty array, which replaces whatever is at `path`."""
    spec = {"driver": "zarr3", "kvstore": f"file://{path}/", "metadata": layout.metadata}
    context = tensorstore.Context(FILE_CONTEXT)
    return tensorstore.open(spec, create=True, delete_existing=True, context=context).result()


def store(path, layout):
    """Store pixels in a layout, and return them."""
    values = pixels(layout.shape, layout.dtype)
    create(path, layout).write(values).result()
    return values


def repeated(path, layout, copies=1):
    """Shards are hard links to the first few, so that any number fit in the page cache.

    Returns the pixels of one.
    """
    shard, array = pixels(layout.shards, layout.dtype), create(path, layout)
    first_row = np.tile(shard, copies := min(copies, layout.shape[-1] // layout.shards[-1]))
    array[tuple(map(slice, first_row.shape))].write(first_row).result()
    link_shards(path, layout, copies)
    return shard


def link_shards(path, layout, copies=1):
    """Make each absent shard a hard link to one of the first few."""
    grid = tuple(np.floor_divide(layout.shape, layout.shards).tolist())
    for coords in np.ndindex(grid):
        if not (file := path.joinpath("c", *map(str, coords))).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.hardlink_to(path.joinpath("c", *"0" * (len(grid) - 1), str(coords[-1] % copies)))


def repeated_cells(shard, box):
    """What a box holds in an array that repeats `shard`."""
    return shard[np.ix_(*(np.r_[part] % n for part, n in zip(box, shard.shape, strict=True)))]


def random_origins(shape, crop, count, seed=1):
    return np.random.default_rng(seed).integers(0, np.subtract(shape, crop) + 1, (count, len(crop)))


def boxes_at(origins, crop):
    rows = origins.tolist()
    return [tuple(slice(at, at + n) for at, n in zip(row, crop, strict=True)) for row in rows]


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
