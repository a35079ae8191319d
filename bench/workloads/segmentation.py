"""Crops on sparse labels, and objects across tiles. Writes are without fsync."""

import functools
import shutil

import dask.array
import numpy as np
from dyna_zarr.io import io as dyna
from scipy import ndimage
from tilewise_ccl import label_array

import shardwise as sw
from bench import peers
from bench.data import Layout, boxes_at, bytes_in, create, random_origins, store, volume
from bench.harness import OURS, Contender, Trial, workload
from bench.workloads.reads import CROP_3D
from bench.workloads.tiles import BATCH_SIZE, BATCHES
from shardwise.format.geometry import split_box, whole_box

SIDE, TILE = 8192, 1024


@workload("foreground-loader", first=0.8, goal=0.9)
def foreground_loader(folder):
    layout = volume(32, "blosc-zstd")
    values, mask = store(folder / "image", layout), np.zeros(layout.shape, "u1")
    ball = np.linalg.norm(np.indices((13, 13, 13)) - 6, axis=0) <= 6
    count = round(0.001 * mask.size / ball.sum())
    for box in boxes_at(random_origins(layout.shape, ball.shape, count), ball.shape):
        mask[box] |= ball
    labels = Layout(layout.shape, layout.chunks, layout.shards, layout.codec, "uint8")
    create(folder / "labels", labels).write(mask).result()

    def loader(share):
        pair, counts = (folder / "image", folder / "labels"), (BATCH_SIZE, BATCHES)
        made = sw.CropLoader(
            pair, CROP_3D, batch_size=counts[0], batches=counts[1], origins=True, foreground=share
        )
        return Contender(made.__iter__)

    def check(name, batches):
        holding = 0
        for crops, masks, origins in batches:
            boxes = boxes_at(origins, CROP_3D)
            assert np.array_equal(crops, [values[box] for box in boxes]), name
            assert np.array_equal(masks, [mask[box] for box in boxes]), name
            holding += masks.any(axis=(1, 2, 3)).sum()
        assert (holding > BATCHES * BATCH_SIZE / 2) == (name == OURS), holding

    yield Trial({OURS: loader(0.5), "our uniform loader": loader(0)}, check)


def blobs():
    """About 35,000 objects of some 20 pixels across, on a fifth of the image."""
    coarse = np.random.default_rng(0).standard_normal((SIDE // 4, SIDE // 4), "f4")
    smooth = ndimage.uniform_filter(
        ndimage.gaussian_filter(coarse, 1.5).repeat(4, 0).repeat(4, 1), 4
    )
    return (smooth > np.quantile(smooth[::16, ::16], 0.8)).astype("u1")


def labelling(folder, rivals):
    """`rivals(source, target, layout)` gives, by name, functions that make the target."""
    source, target, mask = folder / "source", folder / "target", blobs()
    masks, ids = (
        Layout(mask.shape, (256, 256), (2048, 2048), "blosc-lz4", t) for t in ("uint8", "uint32")
    )
    create(source, masks).write(mask).result()
    expected, count = ndimage.label(mask)
    create(target, ids).write(expected.view("u4")).result()
    their_bytes = bytes_in(target)

    def ours():
        sw.segment(
            lambda batch: ndimage.label(batch[0])[0][None],
            source,
            target,
            tile=TILE,
            overlap=2,
            match=0,
            compressors=ids.compressors,
            fsync=False,
            progress=False,
        )

    def check(name, _):
        found, renamed = peers.open_tensorstore(target).read().result(), np.zeros(count + 1, "i8")
        renamed[expected] = found
        assert np.array_equal(renamed[expected], found), name
        assert np.array_equal(np.sort(renamed), np.arange(count + 1)), name
        assert name != OURS or bytes_in(target) <= 1.03 * their_bytes, (
            bytes_in(target) / their_bytes
        )

    def clear():
        shutil.rmtree(target, ignore_errors=True)

    runs = {OURS: ours} | rivals(source, target, ids)
    return Trial({name: Contender(run, clear) for name, run in runs.items()}, check)


@workload("segment", first=0.6, goal=0.8)
def segment(folder):
    def rivals(source, target, layout):
        def in_memory():
            ids, _ = ndimage.label(peers.open_tensorstore(source).read().result())
            write = create(target, layout).write
            write(ids.view("u4"), can_reference_source_data_indefinitely=True).result()

        return {"tensorstore, all in memory": in_memory}

    yield labelling(folder, rivals)


@workload("segment-tilewise", first=1.5, goal=2)
def segment_tilewise(folder):
    def rivals(source, target, layout):
        def labelled(mask, tile):
            return label_array(mask, (tile, tile), connectivity=1, max_threads=peers.CORES)

        def with_dask(tile):
            ids = labelled(dask.array.from_array(peers.open_zarr(source, "zarrs"), tile), tile)
            create(target, layout)
            blocks = ids.view("u4").rechunk(layout.shards)
            blocks.store(peers.open_zarr(target, "zarrs", "r+"), lock=False)

        def with_dyna(tile):
            ids, array = labelled(dyna.read(source), tile), create(target, layout)

            def write(shard):
                array[shard] = ids[shard].compute().view("u4")

            list(peers.pool().map(write, split_box(whole_box(layout.shape), layout.shards)))

        return {
            f"tilewise-ccl, {name}, tiles of {tile}": functools.partial(run, tile)
            for name, run in {"Dask": with_dask, "dyna": with_dyna}.items()
            for tile in (TILE, 2 * TILE)
        }

    yield labelling(folder, rivals)
