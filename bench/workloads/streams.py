"""Frames from a camera, one by one, against acquire-zarr."""

import shutil
from pathlib import Path

import acquire_zarr as aqz
import numpy as np

import shardwise as sw
from bench import peers
from bench.data import bytes_in, pixels
from bench.harness import OURS, Contender, Trial, workload

COUNT, SIDE, CHUNK, SHARD_FRAMES = 192, 1024, 256, 64
PEER = "acquire-zarr"


def stream_ours(path, frames, levels, flushes):
    with sw.ImageStream(
        path,
        shape={"t": None, "y": SIDE, "x": SIDE},
        dtype=frames.dtype,
        levels=levels,
        flush_seconds=None,
        chunks=(1, CHUNK, CHUNK),
        shards=(SHARD_FRAMES, SIDE, SIDE),
        compressors="blosc-lz4",
        fsync=False,
    ) as stream:
        for frame in frames:
            stream.append(frame)
            if flushes:
                stream.flush()


def stream_theirs(path, frames, levels):
    """It halves an image until that is one chunk, which gives three levels here."""

    def axis(name, kind, length, chunk, chunks_per_shard):
        sizes = {"array_size_px": length, "chunk_size_px": chunk}
        return aqz.Dimension(name=name, kind=kind, shard_size_chunks=chunks_per_shard, **sizes)

    space = (aqz.DimensionType.SPACE, SIDE, CHUNK, SIDE // CHUNK)
    time = (aqz.DimensionType.TIME, 0, 1, SHARD_FRAMES)
    array = aqz.ArraySettings(
        output_key="" if levels > 1 else "0",
        data_type=frames.dtype,
        dimensions=[axis("t", *time), axis("y", *space), axis("x", *space)],
        compression=aqz.CompressionSettings(
            compressor=aqz.Compressor.BLOSC1,
            codec=aqz.CompressionCodec.BLOSC_LZ4,
            level=5,
            shuffle=1,
        ),
        downsampling_method=aqz.DownsamplingMethod.MEAN if levels > 1 else None,
    )
    stream = aqz.ZarrStream(aqz.StreamSettings(store_path=str(path), arrays=[array]))
    for frame in frames:
        stream.append(frame)
    stream.close()


def bytes_written():
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def streaming(folder, levels=1, flushes=False):
    frames, paths = pixels((COUNT, SIDE, SIDE)), {OURS: folder / "ours", PEER: folder / "theirs"}
    stream_theirs(paths[PEER], frames, levels)
    their_bytes = bytes_in(paths[PEER])

    def ours():
        before = bytes_written()
        stream_ours(paths[OURS], frames, levels, flushes)
        return bytes_written() - before

    def contender(name, run):
        return Contender(run, lambda: shutil.rmtree(paths[name], ignore_errors=True))

    def check(name, written):
        expected = frames
        for level in range(levels):
            found = peers.open_tensorstore(paths[name] / str(level)).read().result()
            assert found.shape == expected.shape, name
            # The two round a mean differently.
            assert np.abs(np.subtract(found, expected, dtype="f4")).max() <= (level > 0), name
            blocks = found.reshape(COUNT, -1, 2, found.shape[-1] // 2, 2)
            expected = blocks.mean(axis=(2, 4), dtype="f4") if level + 1 < levels else None
        if name == OURS:
            stored = bytes_in(paths[OURS])
            assert stored <= 1.03 * their_bytes, stored / their_bytes
            assert written <= (2.2 if flushes else 1.05) * stored, written / stored

    theirs = contender(PEER, lambda: stream_theirs(paths[PEER], frames, levels))
    return Trial({OURS: contender(OURS, ours), PEER: theirs}, check)


@workload("stream", first=1, goal=2.5)
def stream(folder):
    yield streaming(folder)


@workload("stream-levels", first=1, goal=2.5)
def stream_levels(folder):
    yield streaming(folder, levels=3)


@workload("stream-live", first=1, goal=1.2)
def stream_live(folder):
    yield streaming(folder, flushes=True)
