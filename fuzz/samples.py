"""Valid arrays to start from, written by zarr-python, and a store that holds them in memory."""

import contextlib
import itertools
import json

import numpy as np
import zarr

from shardwise.stores.base import ANY_VERSION, Access, Entry, Fetched, Store


class Memory(Store):
    """Each read is a buffer of its own, so that the sanitizer knows where it ends."""

    access = Access(write=True)

    def __init__(self, files, prefix=""):
        self.files, self.prefix = files, prefix

    def __str__(self):
        return f"memory/{self.prefix}"

    def child(self, path):
        return Memory(self.files, f"{self.prefix}{path}/")

    def parent(self):
        return None

    def read(self, key, start=0, stop=None, version=ANY_VERSION):
        if (data := self.files.get(self.prefix + key)) is None:
            return None
        return Fetched(memoryview(np.frombuffer(data, "u1")[start:stop].copy()), len(data), data)

    def stat(self, key):
        data = self.files.get(self.prefix + key)
        return None if data is None else Entry(key, len(data), "")

    def entries(self):
        keys = [key for key in self.files if key.startswith(self.prefix)]
        return (self.stat(key.removeprefix(self.prefix)) for key in keys)

    def names(self):
        return sorted({entry.key.split("/")[0] for entry in self.entries()})

    def transaction(self, key):
        """What is written is encoded and then dropped."""
        return contextlib.nullcontext(lambda parts, _: list(parts or ()))


def written(write):
    buffers = {}
    write(zarr.storage.MemoryStore(buffers))
    return {key: buffer.to_bytes() for key, buffer in sorted(buffers.items())}


def array_files(shape, dtype, **settings):
    noise = np.random.default_rng(0).integers(0, 4, shape)
    values = (np.arange(noise.size).reshape(shape) // 7 + noise).astype(dtype)
    return written(lambda store: zarr.create_array(store, data=values, **settings))


def codec(name, **settings):
    return {"name": name, "configuration": settings}


def single_chunks():
    """No checksum stands before the decoders, since it would stop nearly every mutation."""
    streams = [[], [codec("gzip", level=1)], [codec("zstd", level=1, checksum=False)]]
    streams.append([codec("crc32c"), codec("zstd", level=1, checksum=True)])
    for compressors, shape in itertools.product(streams, [(9, 31), (300, 301)]):
        yield array_files(shape, "u2", chunks=shape, compressors=compressors)
    methods = itertools.cycle(["zstd", "lz4", "blosclz", "zlib", "lz4hc"])
    shuffles = ["noshuffle", "shuffle", "bitshuffle"]
    forms = [((5, 7), 0), ((40, 51), 0), ((40, 51), 1024), ((300, 301), 0)]
    for shuffle, dtype, (shape, size) in itertools.product(shuffles, "BHfd", forms):
        blosc = {"cname": next(methods), "clevel": 3, "shuffle": shuffle, "blocksize": size}
        blosc["typesize"] = np.dtype(dtype).itemsize
        yield array_files(shape, dtype, chunks=shape, compressors=codec("blosc", **blosc))


def single_shards():
    """Each has six chunks, and an index without a checksum."""
    compressors = [[], [codec("crc32c")], [codec("zstd", level=1, checksum=False)]]
    compressors.append([zarr.codecs.BloscCodec(cname="lz4").to_dict()])
    for chain, location in itertools.product(compressors, ["start", "end"]):
        plain = codec("bytes", endian="little")
        sharding = zarr.codecs.ShardingCodec(
            chunk_shape=(8, 16),
            codecs=[plain, *chain],
            index_codecs=[plain],
            index_location=location,
        )
        yield array_files((15, 45), "i4", chunks=(16, 48), serializer=sharding, compressors=None)


def small_arrays():
    layout = {"shape": (6, 7), "chunks": (2, 4)}
    yield array_files(dtype="f4", **layout, shards=(4, 8), dimension_names=("y", "x"))
    yield array_files(dtype="i2", **layout, filters=codec("transpose", order=[1, 0]))
    yield array_files(dtype="c8", **layout, compressors=zarr.codecs.BloscCodec())
    yield array_files(dtype="M8[s]", **layout, shards=(2, 8), compressors=None)
    yield array_files(dtype="i4,f4", **layout, zarr_format=2, compressors=None)
    yield array_files(dtype=">u2", **layout, zarr_format=2, order="F")


def hierarchies():
    for zarr_format in (2, 3):

        def write(store, zarr_format=zarr_format):
            group = zarr.create_group(store, zarr_format=zarr_format)
            group.create_array("g/a", data=np.arange(12).reshape(3, 4), chunks=(2, 4))
            zarr.consolidate_metadata(store)

        yield written(write)


def with_document(files, key, change):
    return files | {key: json.dumps(change(json.loads(files[key]))).encode()}
