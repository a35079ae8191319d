"""What a newcomer types first gets an answer that they can act on."""

import importlib.metadata
import json

import numpy as np
import pytest
from support.commands import shardwise

import shardwise as sw


@pytest.mark.parametrize("group", [(), ("stats",)])
def test_no_summary_of_a_command_is_cut_short(group, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    _, summaries = shardwise(*group, "--help").out.split("Commands:")
    assert "..." not in summaries


def test_the_version():
    assert shardwise("--version") == (
        0,
        f"shardwise {importlib.metadata.version('shardwise')}\n",
        "",
    )


def test_info_takes_the_flags_that_say_what_a_source_means(tmp_path):
    tifffile = pytest.importorskip("tifffile")
    for name in ("A01_DAPI", "A01_GFP", "A02_DAPI", "A02_GFP"):
        tifffile.imwrite(tmp_path / f"{name}.tif", np.ones((8, 8), "u1"))
    code, out, err = shardwise(
        "info", tmp_path, "--pattern", "{well}_{c}.tif", "--scale", "x=2,y=2"
    )
    assert (code, err) == (0, "")
    assert all(fact in out for fact in ("A/01, A/02", "DAPI, GFP", "x 2 μm"))

    sw.create_array(tmp_path / "a.zarr", data=np.ones((4, 6, 2)))
    facts = json.loads(shardwise("info", tmp_path / "a.zarr", "--axes", "yxc", "--json").out)
    assert facts["members"][0]["shape"] == [2, 4, 6]


@pytest.mark.parametrize(
    "call", [sw.open, sw.verify, sw.open_stats, lambda path: sw.CropLoader(path, 2, batch_size=1)]
)
def test_a_file_of_another_format_is_sent_to_convert(call, tmp_path):
    np.save(tmp_path / "a.npy", np.ones(4))
    with pytest.raises(FileNotFoundError, match=r"a\.npy: it is a file\. `shardwise convert`"):
        call(tmp_path / "a.npy")
