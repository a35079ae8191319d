import re

import numpy as np
import pytest
import tifffile
from support.arrays import counting, files_in, stored
from support.commands import shardwise

import shardwise as sw
from shardwise.cli.options import parse_reads
from shardwise.layout.read_patterns import Read
from shardwise.tools.measure_layouts import take_sample


@pytest.mark.parametrize(
    ("texts", "reads"),
    [
        (["1x64x64", "(1, 8, 8) @ 2.5"], [((1, 64, 64), 1), ((1, 8, 8), 2.5)]),
        (["y=224,x=224@9"], [({"y": 224, "x": 224}, 9)]),
        (["planes@9, time series"], [("planes", 9), ("time series", 1)]),
        (["series; 1,8,8"], [("series", 1), ((1, 8, 8), 1)]),
        (None, None),
    ],
)
def test_reads_as_people_type_them(texts, reads):
    assert parse_reads(texts) == reads


def test_the_command_prints_the_librarys_plan():
    outcome = shardwise(
        *("plan", "--shape", "time=9000,lat=90,lon=180", "--dtype", "float32"),
        *("--reads", "lat=1,lon=1@3", "--reads", "planes", "--writes", "time=3000"),
        *("--storage", "remote", "--max-files", "5"),
    )
    plan = sw.plan_layout(
        *((9000, 90, 180), "float32"),
        reads=[((9000, 1, 1), 3), (1, 90, 180)],
        writes=(3000, 90, 180),
        storage="remote",
        max_files=5,
    )
    assert outcome == (0, f"{plan}\n", "")


def test_a_hierarchy_gets_a_row_for_each_kind_of_array(path):
    group = sw.create_group(path)
    for well in "ab":
        group.create_array(f"{well}/0", shape=(19, 19440, 20480), dtype="uint16")
        group.create_array(f"{well}/1", shape=(19, 240, 252), dtype="uint16")
    out = shardwise("plan", path).out
    large = sw.plan_layout((19, 19440, 20480), "uint16")
    assert "a/0 and 1 more" in out
    assert f"At most {2 * large.files + 2 * 2 + 3} files" in out
    assert str(large) in out


def test_measure_times_candidates_and_codecs_on_a_tiff(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", counting((5, 200, 300), "uint16"))
    before = files_in(tmp_path)
    code, out, _ = shardwise("plan", tmp_path / "stack.tif", "--reads", "1,64,64", "--measure")
    rows = re.findall(r"^\((.*)\) +(\S+) +[\d.,]+× .*/s +([\d.]+) ms$", out, re.MULTILINE)
    assert code == 0
    assert len({chunks for chunks, _, _ in rows}) > 2
    assert len({codecs for _, codecs, _ in rows}) > 2
    least = min(float(time) for *_, time in rows)
    assert out.splitlines()[-1] in [
        f"The quickest reads: --chunks {chunks.replace(' ', '')} --compressor {codecs}"
        for chunks, codecs, time in rows
        if float(time) == least
    ]
    assert files_in(tmp_path) == before


def test_the_sample_of_a_huge_array_is_small_central_and_holds_the_read(path):
    array = sw.create_array(path, shape=(999, 10**5, 10**5), dtype="uint16", chunks=(1, 256, 256))
    array[499, 50_000, 50_000] = 7
    sample = take_sample(array, [Read((1, 512, 512), 1)])
    assert sample.nbytes <= 32 << 20
    assert min(sample.shape[1:]) >= 1024
    assert np.sum(sample) == 7


def test_plot_draws_the_plan_among_its_alternatives(tmp_path):
    picture = tmp_path / "my plan.SVG"
    outcome = shardwise("plan", "--shape", "19,19440,20480", "--dtype", "u2", "--plot", picture)
    assert outcome.code == 0
    shards = sw.plan_layout((19, 19440, 20480), "u2").shards
    for label in ["one file per chunk", f"the plan: shards {shards}"]:
        assert label in picture.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "either PATH"),
        ("--shape 8,8", "either PATH"),
        ("data.zarr --shape 8,8 --dtype u1", "either PATH"),
        ("--shape 8,8 --dtype u1 --measure", "needs data"),
        ("--shape 8,8 --dtype u1 --reads 4,4@often", "weight"),
        ("--shape 8,8 --dtype u1 --max-files 1", "at least 2 files"),
        ("--shape 8,8 --dtype u1 --plot plan.doc", "ending"),
        ("data.zarr --measure", "no reads to time"),
    ],
)
def test_wrong_usage_gets_a_message(arguments, message, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    stored(path, counting((0, 4)))
    outcome = shardwise("plan", *arguments.split())
    assert outcome.code == 2
    assert message in outcome.err
