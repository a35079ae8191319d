"""The memory that each array of a group with consolidated metadata takes."""

import json
import os
import shutil

import numpy as np
import pytest
import zarr
from support.arrays import stored
from support.processes import run_python

VALUES = np.arange(256, dtype="u2").reshape(16, 16)
# At small sizes the allocator's reserves hide the arrays, so Python's own count stands in.
MEASURED = """
    import os, sys, tracemalloc, shardwise as sw
    from shardwise.tools.reshard.run import Resharding
    job, is_traced, *folders = sys.argv[1:]
    os.fsync = lambda _: None
    for folder in folders:
        if job == "resumed":
            if not os.fork():
                Resharding._copy = lambda *_: os._exit(0)
                sw.reshard(folder, chunks=8)
            os.wait()
        if is_traced and folder != folders[0]:
            tracemalloc.start()
        if job == "convert":
            sw.convert(folder, f"{folder}-new", chunks=8, memory="10MB", fsync=False)
        else:
            sw.reshard(folder, chunks=8, memory="10MB")
    peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
    print(tracemalloc.get_traced_memory()[1] if is_traced else 1024 * int(peak))
"""


def write_group(path, one, count):
    names = [f"v{n}" for n in range(count)]
    for name in names:
        shutil.copytree(one, path / name, copy_function=os.link)
    members = dict.fromkeys(names, json.loads((one / "zarr.json").read_text()))
    catalog = {"kind": "inline", "must_understand": False, "metadata": members}
    group = {"zarr_format": 3, "node_type": "group", "consolidated_metadata": catalog}
    (path / "zarr.json").write_text(json.dumps(group, indent=2))
    return path


@pytest.mark.parametrize("job", ["reshard", "resumed", "convert"])
def test_twenty_thousand_arrays_fit_the_promised_memory(job, tmp_path, sized):
    stored(one := tmp_path / "one", VALUES, shards=None, dimension_names=["y", "x"])
    count = sized(250, 20_000)
    warming, path = (write_group(tmp_path / str(n), one, n) for n in (2, count))
    peak = int(run_python(MEASURED, job, sized("traced", ""), warming, path))
    print(f"{job}, {count:,} arrays: {peak / 1e6:.2f} MB")
    assert peak < sized(count * 11_000, 10e6 + 300e6)
    last = zarr.open_array(f"{path}{'-new' * (job == 'convert')}/v{count - 1}")
    assert last.chunks == (8, 8)
    assert (last[...] == VALUES).all()
