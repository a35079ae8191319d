import pytest
from support.commands import shardwise

from shardwise.cli.options import parse_shape, parse_storage_options
from shardwise.text import parse_size


@pytest.mark.parametrize("text", ["64,32", "64x32", "(64, 32)", " [64 32] ", "64×32", "64X32,"])
def test_shapes_as_people_type_them(text):
    assert parse_shape(text, "--chunks") == (64, 32)


@pytest.mark.parametrize("text", ["y=64,x=32", "y = 64, x = 32", "{'y': 64, 'x': 32}"])
def test_shapes_by_axis(text):
    assert parse_shape(text, "--chunks") == {"y": 64, "x": 32}


@pytest.mark.parametrize("text", ["", "64,,32", "-1,2", "1.5,2", "y=64,32", "y=1,y=2"])
def test_what_is_no_shape(text):
    with pytest.raises(ValueError, match="--chunks"):
        parse_shape(text, "--chunks")


def test_sizes():
    assert [parse_size(s, "memory") for s in ("512MB", "0.5 GiB", "1g", 7)] == [
        512e6,
        2**29,
        1e9,
        7,
    ]
    with pytest.raises(ValueError, match="memory: 'lots'"):
        parse_size("lots", "memory")


def test_storage_options():
    options = parse_storage_options(["region=eu=1", "skip_signature=True"])
    assert options == {"region": "eu=1", "skip_signature": True}


def test_exit_codes(tmp_path):
    assert shardwise("--help").code == 0
    assert shardwise("nonesuch").code == 2
    code, out, err = shardwise("info", tmp_path / "no\x1b[31mthing")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert r"no\x1b[31mthing" in err
