"""The copier's memory for text and for many arrays, and plans that are too large."""

import os
import shutil

import numpy as np
import pytest
import zarr
from support.arrays import counting, stored
from support.processes import peak_memory, run_python

import shardwise as sw
from shardwise.array import stored_of
from shardwise.copying.sparse import Occupancy

JOBS = {
    "convert": "sw.convert(source, target, memory='10MB', fsync=False)",
    "write_dataset": "sw.write_dataset(ds, target, fsync=False)",
    "create_array": """
        group = sw.create_group(target, fsync=False)
        for name in range(count):
            group.create_array(str(name), data=values, fsync=False)
    """,
}
MEASURED = """
        import sys, time, numpy as np, shardwise as sw
        source, target, count = *sys.argv[1:3], int(sys.argv[3])
        values = np.arange(256, dtype="u2").reshape(16, 16)
        if {job!r} == "write_dataset":
            import xarray as xr
            ds = xr.Dataset({{str(n): (("y", "x"), values) for n in range(count)}})
        start = time.process_time()
        {call}
        peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
        print(time.process_time() - start, 1024 * int(peak))
"""


@pytest.mark.parametrize("job", JOBS)
def test_twenty_thousand_arrays_fit_the_promised_memory(tmp_path, sized, job):
    values, source = np.arange(256, dtype="u2").reshape(16, 16), tmp_path / "source"
    stored(tmp_path / "one", values, dimension_names=["y", "x"])
    sw.create_group(source)
    few, many = sized((100, 500), (2000, 20_000))
    peaks = {}
    for first, count in [(0, few), (few, many)]:
        for n in range(first, count) if job == "convert" else ():
            shutil.copytree(tmp_path / "one", source / str(n), copy_function=os.link)
        code, target = MEASURED.format(job=job, call=JOBS[job]), tmp_path / str(count)
        seconds, peaks[count] = map(float, run_python(code, source, target, count).split())
        print(f"{job}, {count:,} arrays: {seconds:.1f} s of CPU, {peaks[count] / 1e6:.0f} MB")
        assert (zarr.open_array(target / str(count - 1))[...] == values).all()
    warming = sized(4e6, 0)  # What the first few hundred arrays add only once.
    each = (peaks[many] - peaks[few] - warming) / (many - few)
    budget = 10e6 if job == "convert" else 1e9
    assert peaks[few] + (20_000 - few) * each < budget + 300e6


def test_long_strings_after_short_ones_stay_within_the_budget(tmp_path, path, sized):
    count = sized(40_000, 300_000)
    source = sw.create_array(tmp_path / "in", shape=count + 1000, dtype=str, chunks=1000)
    source[:1000] = "short"
    source[1000:] = "x" * 2000
    code = "import sys, shardwise as sw; sw.convert(*sys.argv[1:], memory='20MB', fsync=False)"
    print(peak := peak_memory(code, tmp_path / "in", path))
    assert peak < 20e6 + 180e6
    assert zarr.open_array(path)[999:1001].tolist() == ["short", "x" * 2000]
    with pytest.raises(sw.ShardwiseError, match="of memory"):
        sw.convert(source, tmp_path / "refused", chunks=count, memory="20MB")


def test_a_plan_too_large_for_memory_is_refused(path):
    source = sw.create_array(path, shape=(10**6,) * 2, dtype="u1", chunks=(2000, 2000), shards=None)
    source.write_chunks({(n, n): 1 for n in range(8)})
    with pytest.raises(sw.ShardwiseError, match="too many for memory"):
        Occupancy.of(stored_of(source)).tasks(source.shape, (1, 1))


def test_a_call_without_a_budget_takes_what_single_chunks_need(path):
    class Vast:
        def __init__(self, length):
            self.shape, self.dtype, self.chunks = (4,), np.dtype("i4"), (length,)

        def __getitem__(self, box):
            return counting((4,))[box]

    assert stored(path, Vast(200_000_000))[:].tolist() == counting((4,)).tolist()
    with pytest.raises(sw.ShardwiseError, match="this machine has"):
        stored(path, Vast(10**15), overwrite=True)
