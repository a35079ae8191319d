import threading

import numpy as np
from support.arrays import assert_everyone_reads, counting
from support.processes import run_python

import shardwise as sw
from shardwise.engine import write
from shardwise.engine.coders import Coder
from shardwise.kernel import thread_count
from shardwise.stores.local import commit


def test_the_next_batch_is_encoded_while_one_is_written(path, monkeypatch):
    values, encode, write_part = counting((5 * thread_count(), 64)), Coder.encode, commit.write_part
    array = sw.create_array(
        path, shape=values.shape, dtype=values.dtype, chunks=(1, 64), shards=values.shape
    )
    begun, second_batch, seen = [], threading.Event(), []

    def encoding(coder, plan, first, last):
        begun.append(first)
        if first:
            second_batch.set()
        return encode(coder, plan, first, last)

    def writing(fd, part):
        if not seen:
            seen.append((second_batch.wait(20), len(begun)))
        write_part(fd, part)

    monkeypatch.setattr(write, "_BATCH_BYTES", 1)
    monkeypatch.setattr(Coder, "encode", encoding)
    monkeypatch.setattr(commit, "write_part", writing)
    array[...] = values
    assert seen == [(True, 2)]
    assert_everyone_reads(path, values)


def test_a_large_shard_can_be_written_while_python_exits(path):
    code = """
        import atexit, sys, shardwise as sw
        a = sw.create_array(sys.argv[1], shape=(8, 1 << 20), dtype="u1", chunks=(1, 1 << 20),
                            shards=(8, 1 << 20), fsync=False)
        atexit.register(a.__setitem__, ..., 7)
    """
    run_python(code, path, SHARDWISE_THREADS="1")
    assert np.all(sw.open(path)[...] == 7)
