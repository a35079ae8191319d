"""Every job, in the form that the tests of their contract take. A new job joins `JOBS`."""

import io
import re
import shutil
import threading
import warnings
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field

import dask
import numpy as np
import tifffile
import xarray as xr
from numpy.testing import assert_array_equal

import shardwise as sw
from shardwise.engine.stored_array import StoredArray
from shardwise.stores import open_store
from shardwise.stores.base import Access
from shardwise.stores.local.store import LocalStore
from shardwise.stores.remote.store import RemoteStore

VALUES = 4 * np.arange(1, 8 * 8 + 1, dtype="u2").reshape(8, 8)
LAYOUT = {"chunks": (2, 4), "shards": (2, 8)}


@dataclass
class Scene:
    """A source, which lies in a group, and a place for the target."""

    root: str
    s3: object = None
    client: object = None
    layout: dict = field(default_factory=LAYOUT.copy)

    def __post_init__(self):
        self.image, self.target = f"{self.root}/image", f"{self.root}/target"
        self.path = f"{self.image}/0"
        self.options = {"storage_options": self.s3.options} if self.s3 else {}

    def create(self, values=VALUES):
        group = sw.create_group(self.image, fsync=False, **self.options)
        group.create_array("0", data=values, dimension_names=("y", "x"), **self.layout)
        return self

    def open(self, location, mode="r"):
        return sw.open(location, mode, **self.options)

    @property
    def source(self):
        return self.open(self.path)

    def change_source(self, values):
        self.open(self.path, "r+")[...] = values

    def remove_source(self):
        if not self.s3:
            shutil.rmtree(self.path)
            return
        self.s3.obstore().delete([key for key in self.s3.keys() if key.startswith("image/0/")])  # noqa: SIM118


@dataclass(frozen=True)
class JobCase:
    call: Callable  # Of a scene and keyword arguments.
    takes: str  # Which of the arguments that the contract speaks of. "dask" is a graph as source.
    read: Callable = lambda s: s.open(s.target)[...]
    expected: Callable = lambda values: values
    prepare: Callable = lambda s: None
    stays_readable: bool = False
    waits_on_files: bool = False
    other_settings: dict | None = None  # Arguments with which `resume` must be refused.
    local_only: bool = False
    has_target: bool = True  # Without one, there is nothing that a second run could replace.
    rules: str = "12345678"  # Those that bind it, if it takes the arguments that they speak of.

    def runs_in(self, place):
        if place == "cluster":
            return "scheduler" in self.takes or "dask" in self.takes
        return place == "folder" or not self.local_only

    def run(self, scene, **arguments):
        if "scheduler" in self.takes:
            arguments = {"scheduler": scene.client} | arguments
        if not self.stays_readable:
            arguments |= {"fsync": False} | scene.options
        with dask.config.set(scheduler=scene.client or dask.config.get("scheduler", "threads")):
            self.call(scene, **arguments)

    def check(self, scene, values=VALUES):
        assert_array_equal(self.read(scene), self.expected(values))

    def given(self, *names):
        """Those of these flags that the job takes, set."""
        return {name: True for name in names if name in self.takes}


def _dataset(scene):
    return xr.Dataset({"v": (("y", "x"), sw.to_dask(scene.source))})


def _lazy_dataset(scene):
    return xr.open_dataset(scene.image, engine="shardwise", **scene.options)


def _stats(scene):
    return sw.open_stats(scene.source, location=scene.target, **scene.options)


def _stale_stats(scene):
    values = scene.source[...]
    scene.change_source(values + 1)
    JOBS["build_stats"].run(scene, scheduler=None)
    scene.change_source(values)


def _sums(scene):
    return _stats(scene).sum(axis=0)


def _column_sums(values):
    return values.sum(axis=0)


def _halved(values):
    return values.reshape(len(values) // 2, 2, -1, 2).mean(axis=(1, 3))


def _objects(values):
    """One object, whose cells depend on the values."""
    return (values % 32 < 20).astype("u4")


def _tiff(scene):
    folder = open_store(scene.root, Access(), **scene.options)
    return tifffile.imread(io.BytesIO(b"".join(folder.stream("target.tif"))))


def _segment(scene, source, **arguments):
    tile = (scene.layout["chunks"][0] * 2, scene.layout["shards"][1])
    sw.segment(_objects, source, tile=tile, overlap=1, **arguments)


def _stream(scene, **arguments):
    """Each row of the source is a frame."""
    frames = scene.source[...][:, None]
    shape, layout = {"t": None, "y": 1, "x": frames.shape[-1]}, {"shards": {"t": 6}}
    with sw.ImageStream(scene.target, shape=shape, dtype="u2", **layout, **arguments) as stream:
        while stream.frames < len(frames):
            stream.append(frames[stream.frames :][:2])
            stream.flush()


def _append(scene, rows=None, **arguments):
    ds = _lazy_dataset(scene).assign_coords(y=range(len(VALUES))).isel(y=slice(rows))
    with warnings.catch_warnings(action="ignore"):  # That steps are revised.
        sw.convert(ds, scene.target, append_dim="y", **scene.layout, **arguments)


ALL = "memory overwrite resume scheduler"

JOBS = {
    "create_array": JobCase(
        lambda s, **k: sw.create_array(s.target, data=s.source, **s.layout, **k), "overwrite"
    ),
    "create_array of Dask": JobCase(
        lambda s, **k: sw.create_array(s.target, data=sw.to_dask(s.source), **s.layout, **k),
        "overwrite dask",
    ),
    "write_dataset": JobCase(
        lambda s, **k: sw.write_dataset(_dataset(s), s.target, **s.layout, **k),
        "overwrite dask",
        lambda s: s.open(s.target)["v"][...],
    ),
    "write_dataset of lazy values": JobCase(
        lambda s, **k: sw.write_dataset(_lazy_dataset(s), s.target, **s.layout, **k),
        "overwrite",
        lambda s: s.open(s.target)["0"][...],
    ),
    "convert": JobCase(
        lambda s, **k: sw.convert(s.source, s.target, **s.layout, **k),
        ALL,
        other_settings={"compressors": "gzip"},
    ),
    "reshard": JobCase(
        lambda s, fsync, **k: sw.reshard(s.path, compressors="zstd", **s.layout, **k),
        "memory scheduler",
        lambda s: s.source[...],
        local_only=True,
        has_target=False,
    ),
    "build_pyramid": JobCase(
        lambda s, **k: sw.build_pyramid(s.image, levels=3, **k),
        ALL,
        lambda s: s.open(s.image)["1"][...],
        _halved,
        other_settings={"labels": True},
    ),
    "pack": JobCase(
        lambda s, **k: sw.pack(s.source, f"{s.target}.zip", **k),
        "overwrite",
        lambda s: s.open(f"{s.target}.zip")[...],
    ),
    "export to Zarr v2": JobCase(
        lambda s, fsync, **k: sw.export(s.source, s.target, format="zarr-v2", **k),
        "memory overwrite",
    ),
    "export to OME-TIFF": JobCase(
        lambda s, fsync, **k: sw.export(s.source, f"{s.target}.tif", **k), "memory overwrite", _tiff
    ),
    "map_tiles": JobCase(
        lambda s, **k: sw.map_tiles(
            np.copy, s.source, s.target, tile=(s.layout["chunks"][0] // 2, None), **k
        ),
        ALL,
        other_settings={"compressors": "gzip"},
    ),
    "segment": JobCase(
        lambda s, **k: _segment(s, s.source, target=s.target, **k),
        ALL,
        expected=_objects,
        other_settings={"match": 0.1},
    ),
    "segment to labels": JobCase(
        lambda s, **k: _segment(s, s.image, labels="cells", table=f"{s.target}.csv", **k),
        ALL,
        lambda s: s.open(f"{s.image}/labels/cells")["0"][...],
        _objects,
        lambda s: sw.build_pyramid(s.image, levels=2, fsync=False, **s.options),
        other_settings={"match": 0.1},
    ),
    "build_stats": JobCase(
        lambda s, **k: sw.build_stats(
            s.source, over=0, block=s.layout["shards"][0], location=s.target, **k
        ),
        ALL,
        _sums,
        _column_sums,
        other_settings={"keep": "max"},
    ),
    "build_stats with ZEP 5": JobCase(
        lambda s, **k: JOBS["build_stats"].call(s, zep5=True, **k), ALL, _sums, _column_sums
    ),
    "ImageStream": JobCase(
        _stream, "overwrite resume", lambda s: s.open(s.target)["0"][:, 0], rules="127"
    ),
    "append_dim, creating": JobCase(
        _append, "", lambda s: s.open(s.target)["0"][...], rules="1237"
    ),
    "append_dim": JobCase(
        _append,
        "scheduler",
        lambda s: s.open(s.target)["0"][...],
        prepare=lambda s: _append(s, 3, fsync=False, **s.options),
        rules="1237",
    ),
    "stats.update": JobCase(
        lambda s, **k: _stats(s).update(**k),
        "memory scheduler",
        _sums,
        _column_sums,
        _stale_stats,
        stays_readable=True,
        waits_on_files=True,
    ),
}


class Stopped(Exception):
    pass


@contextmanager
def before_writes(monkeypatch, act, *, of="shards"):
    """Call `act` with 0, 1, 2 and so on before each write of shards, or of a job's record.

    Yields the writes that are under way. What `act` itself writes does not count.
    """
    numbers, under_way, acting = iter(range(10**9)), [], threading.local()

    def counts(key):
        if of == "shards":
            return re.fullmatch(r"c/.*|[\d/]+|.*\.(zip|tif)", key)
        return "job." in key

    def watch(transaction):
        @contextmanager
        def watched(store, key, **how):
            if not counts(key) or getattr(acting, "now", False):
                with transaction(store, key, **how) as commit:
                    yield commit
                return
            under_way.append(key)
            try:
                acting.now = True
                act(next(numbers))
                acting.now = False
                with transaction(store, key, **how) as commit:
                    yield commit
            finally:
                acting.now = False
                under_way.pop()

        return watched

    with monkeypatch.context() as patch:
        patch.setattr(StoredArray, "write_files", lambda _, plan: plan.shards)  # It has no hook.
        for kind in (LocalStore, RemoteStore):
            patch.setattr(kind, "transaction", watch(kind.transaction))
        yield under_way
