"""Writing in tiles, mapping over tiles, and loading random crops. Writes are without fsync."""

import dask.array
import numpy as np
import tensorstore

import shardwise as sw
from bench import limit, peers
from bench.data import Layout, boxes_at, pixels, store, volume
from bench.harness import OURS, Contender, Trial, workload
from bench.workloads.reads import CROP_3D
from bench.writers import assigning_peers, in_transaction, open_ours, writing
from shardwise.format.geometry import box_shape, intersect, relative_to, split_box, whole_box

BATCHES, BATCH_SIZE = 20, 32


def plane(height, width):
    return Layout((height, width), (128, 128), (2048, 2048), "blosc-lz4")


@workload("write-tiles", first=1, goal=1.5)
def write_tiles(folder):
    layout = plane(4096, 4096)
    values = pixels(layout.shape)
    tiles = [(t.target, values[t.target].copy()) for t in sw.Tiling(layout.shape, 464)]

    def assign(array):
        for box, tile in tiles:
            array[box] = tile

    def ours(array):
        with sw.TileWriter(array) as writer:
            assign(writer)

    def with_futures(array):
        for write in [array[box].write(tile) for box, tile in tiles]:
            write.result()

    writers = {
        OURS: (open_ours, ours),
        "tensorstore, futures": (peers.open_tensorstore, with_futures),
        "tensorstore, transaction": (peers.open_tensorstore, in_transaction(assign)),
        "tensorstore, futures in a transaction": (
            peers.open_tensorstore,
            in_transaction(with_futures),
        ),
    }
    writers |= {name: (opener, assign) for name, opener in assigning_peers().items()}
    yield writing(folder / "target", layout, values, writers)


@workload("map-tiles", first=1, goal=1.8)
def map_tiles(folder):
    layout, path = plane(8192, 8192), folder / "source"
    values, tiles = store(path, layout), list(sw.Tiling(layout.shape, 512, 64))
    source, theirs = sw.open(path), peers.open_tensorstore(path)

    def ours(target):
        sw.map_tiles(lambda x: x + 1, source, target, tile=512, overlap=64, progress=False)

    def with_threads(target):
        def step(tile):
            target[tile.target] = (theirs[tile.source].read().result() + 1)[tile.keep]

        list(peers.pool().map(step, tiles))

    def by_rows(target):
        for at in range(0, len(tiles), 19):
            with tensorstore.Batch() as batch:
                reads = [(t, theirs[t.source].read(batch=batch)) for t in tiles[at : at + 19]]
            for tile, read in reads:
                target[tile.target] = (read.result() + 1)[tile.keep]

    def with_dask(target):
        image = dask.array.from_array(peers.open_zarr(path, "zarrs"), chunks=448)
        result = image.map_overlap(lambda x: x + 1, depth=32, boundary="none")
        result.rechunk(layout.shards).store(target, lock=False)

    def by_shard(name):
        """Peers without transactions do best if the user gathers each shard by hand."""
        read = peers.readers(path)[name]

        def run(target):
            def step(shard):
                cells = np.empty(layout.shards, layout.dtype)
                for tile in tiles:
                    if 0 not in box_shape(box := intersect(tile.target, shard)):
                        result = read(tile.source) + 1
                        cells[relative_to(box, shard)] = result[relative_to(box, tile.source)]
                target[shard] = cells

            list(peers.pool().map(step, split_box(whole_box(layout.shape), layout.shards)))

        return run

    openers = assigning_peers()
    writers = {
        OURS: (open_ours, ours),
        "tensorstore, threads": (peers.open_tensorstore, in_transaction(with_threads)),
        "tensorstore, batches": (peers.open_tensorstore, in_transaction(by_rows)),
        "Dask and zarrs": (openers["zarrs"], with_dask),
    }
    writers |= {name: (opener, by_shard(name)) for name, opener in openers.items()}
    yield writing(folder / "target", layout, values + 1, writers)


def loading(folder, **settings):
    """Peers are handed the origins that our loader draws without `settings`."""
    values, array = store(folder, volume(32, "blosc-zstd")), sw.open(folder)

    def loader(batches=BATCHES, **more):
        return sw.CropLoader(array, CROP_3D, batch_size=BATCH_SIZE, batches=batches, **more)

    def boxes(**more):
        return [boxes_at(origins, CROP_3D) for _, origins in loader(origins=True, **more)]

    plain, drawn = boxes(), boxes(**settings)
    reads = [peers.batched(folder, batch) for batch in plain]

    def peer(name):
        return Contender(
            lambda: (contenders[name].run() for contenders in reads),
            lambda: [contenders[name].prepare() for contenders in reads],
        )

    def check(name, results):
        for result, batch in zip(results, drawn if name == OURS else plain, strict=True):
            assert np.array_equal(result, np.stack([values[box] for box in batch])), name

    contenders = {OURS: Contender(lambda: iter(loader(**settings)))}
    return Trial(
        contenders | {name: peer(name) for name in reads[0]}, check, limit.decoding(folder, plain)
    )


@workload("loader", first=1.15, goal=1.6)
def loader(folder):
    yield loading(folder)
