"""Programs that never chose shardwise, or use other packages beside it, must not notice it."""

import logging
import subprocess
import sys

import numpy as np
import pytest

import shardwise as sw


def run(code):
    done = subprocess.run([sys.executable, "-W", "error", "-c", code], capture_output=True)
    assert not done.returncode, done.stderr.decode()


def test_a_change_within_zarr_python_fails_only_those_who_choose_our_pipeline():
    run("""
import zarr, zarr.core.array
original = zarr.core.array.create_codec_pipeline
del zarr.core.array.create_codec_pipeline
zarr.registry.get_pipeline_class()  # This loads every entry point.
zarr.core.array.create_codec_pipeline = original
zarr.create_array({}, shape=(2,), dtype="u1")[:] = 1
zarr.config.set({"codec_pipeline.path": "shardwise.CodecPipeline"})
try:
    zarr.create_array({}, shape=(2,), dtype="u1")
except ImportError as error:
    assert "create_codec_pipeline" in str(error) and "Upgrade shardwise" in str(error)
else:
    raise AssertionError
""")


def test_xarray_imports_after_us_twice_beside_another_hook_and_with_other_internals():
    run("""
import importlib.util, sys
class Hook:  # As packages that patch xarray have.
    def find_spec(self, name, path, target=None):
        others = (finder for finder in sys.meta_path if finder is not self)
        return next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
sys.meta_path.insert(0, Hook())
for _ in range(2):
    import shardwise
    for name in [name for name in sys.modules if name.startswith("shardwise")]:
        del sys.modules[name]
import xarray
assert hasattr(xarray.DataArray, "shardwise")
del xarray.backends.ZarrStore
from shardwise.integrations.xarray.backend import Backend
assert "shardwise.kernel" not in sys.modules
""")


def test_reading_a_tiff_leaves_its_librarys_logger_as_it_was(tmp_path, path):
    tifffile = pytest.importorskip("tifffile")
    tifffile.imwrite(tmp_path / "a.tif", np.ones((64, 64), "u2"), compression="zlib", tile=(16, 16))
    logger = logging.getLogger("tifffile")
    before = dict(vars(logger))
    sw.convert(tmp_path / "a.tif", path)
    assert vars(logger) == before
    assert not {"error", "warning"} & before.keys()


def test_serving_leaves_uvicorns_loggers_as_they_were_and_logs_no_token(path, caplog, monkeypatch):
    pytest.importorskip("uvicorn")
    sw.create_array(path, data=np.ones(4))
    logger = logging.getLogger("uvicorn.access")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO), sw.serve(path, token="hush-hush") as server:
        assert sw.open(server.url)[0] == 1
    assert (logger.handlers, logger.propagate) == ([caplog.handler], True)
    assert "hush-hush" not in caplog.text
