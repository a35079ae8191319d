"""What netCDF-C, GDAL and the registry of Zarr's extensions write, and what we write for others."""

import json
import warnings
import zipfile
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import shardwise as sw

FOLDER = Path(__file__).with_name("other_writers")
VALUES = np.arange(12 * 20).reshape(12, 20) % 97
NOISE = np.random.default_rng(0).normal(280, 5, (8, 8)).astype("f4")
BITROUND = {"name": "numcodecs.bitround", "configuration": {"keepbits": 7}}
ROUNDED = numcodecs.BitRound(7).encode(NOISE.copy()).view("f4")

pytestmark = pytest.mark.filterwarnings("ignore:Numcodecs codecs are not in the Zarr")
newer_zarr = pytest.mark.skipif(zarr.__version__ == "3.1.2", reason="zarr 3.1.2 lacks that name")


def stores_of(writer):
    with zipfile.ZipFile(FOLDER / f"{writer}.zip") as archive:
        return [f"{writer}.zip/{n}" for n in sorted({n.split("/")[0] for n in archive.namelist()})]


def codecs_of(path):
    [sharding] = json.loads((path / "zarr.json").read_text())["codecs"]
    return sharding["configuration"]["codecs"]


@pytest.mark.filterwarnings("ignore:compressors='keep' cannot")
@pytest.mark.parametrize("name", stores_of("nccopy") + stores_of("gdal"))
def test_every_codec_option_is_read_and_converted(name, path):
    if (codec := name.rpartition("-")[2]) in ("snappy", "szip"):
        with pytest.raises(sw.ShardwiseError, match=codec):
            sw.open(FOLDER / name)["v"][...]
        return
    assert_array_equal(sw.open(FOLDER / name)["v"][...], VALUES)
    assert_array_equal(xr.open_dataset(FOLDER / name, engine="shardwise").v, VALUES)
    sw.convert(FOLDER / name / "v", path, chunks="keep", compressors="keep", fsync=False)
    assert_array_equal(zarr.open_array(path)[...], VALUES)


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("name", stores_of("nccopy-types"))
def test_netcdfs_bytes_text_and_marks_keep_their_meaning_in_xarray(name, path):
    assert sw.convert(FOLDER / name, path, fsync=False)["padded"].fill_value == b" "
    assert sw.verify(path, against=FOLDER / name).ok
    for ds in (xr.open_zarr(path), xr.open_dataset(FOLDER / name, engine="shardwise")):
        for marked in (ds.marked, ds.gaps, ds.packed):
            assert_array_equal(marked, [1, np.nan, 3, 4])
        assert ds.signed.values.tolist() == [-1, 2, 3, 4]
        assert ds["flags"].values.tolist() == [1, 2, 3, 200]
        assert ds.names.values.tolist() == [b"one", b"two", b"three", b"four"]
        assert ds.codes.values.tolist() == [b"ab", b"c", b"def", b"g"]
        assert ds.padded.values.tolist() == [b"ab ", b"c  ", b"def", b"g  "]


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("dtype", ["S2", "U2"])
def test_text_with_a_v2_fill_value_still_opens_in_xarray(tmp_path, path, dtype):
    group, values = zarr.create_group(tmp_path / "a", zarr_format=2), np.array(["ab", "-"], dtype)
    names = {"_ARRAY_DIMENSIONS": ["x"]}
    group.create_array("v", data=values, fill_value=values[1], attributes=names)
    assert sw.convert(tmp_path / "a", path)["v"].fill_value == values[1]
    assert_array_equal(xr.open_zarr(path).v, values)


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize(("dtype", "mark"), [(">S1", "-"), ("|S8", "none"), ("|S8", "n/a")])
def test_netcdfs_fill_value_of_text_is_not_taken_for_base_64(tmp_path, path, dtype, mark):
    """As `ncgen` writes it. `nccopy` leaves the fill value out."""
    attributes = {"_ARRAY_DIMENSIONS": ["x"], "_FillValue": mark}
    group = zarr.create_group(source := tmp_path / "a", zarr_format=2)
    group.create_array("v", shape=(2,), dtype=dtype, attributes=attributes)
    document = source / "v/.zarray"
    fields = {"dtype": dtype, "fill_value": mark}
    document.write_text(json.dumps(json.loads(document.read_text()) | fields))
    sw.convert(source, path)
    raw = {"decode_cf": False}
    for ds in (xr.open_dataset(source, engine="shardwise", **raw), xr.open_zarr(path, **raw)):
        assert ds.v.values.tolist() == [mark.encode()] * 2


@newer_zarr
def test_bytes_are_written_under_their_registered_name(path):
    values = np.array([b"a", b"", b"\0\xff"], object)
    sw.create_array(path, data=values, fill_value=b"")
    assert json.loads((path / "zarr.json").read_text())["data_type"] == "bytes"
    assert zarr.open_array(path)[...].tolist() == sw.open(path)[...].tolist() == values.tolist()


def struct(**types):
    fields = [{"name": name, "data_type": kind} for name, kind in types.items()]
    return {"name": "struct", "configuration": {"fields": fields}}


@pytest.mark.parametrize(
    ("data_type", "fill", "chunk", "expected"),
    [
        ("bytes", [1, 2], b"\1\0\0\0\1\0\0\0z", [b"z", b"\1\2"]),
        ("r16", [1, 2], b"ab", [b"ab", b"\1\2"]),
        (
            struct(a="uint8", b=struct(c="int16")),
            {"a": 7, "b": {"c": -2}},
            b"\1\2\1",
            [(1, (258,)), (7, (-2,))],
        ),
    ],
)
def test_registered_names_are_read(path, data_type, fill, chunk, expected):
    sw.create_array(path, data=np.ones(2, "u1"), chunks=1, shards=None, compressors=None)
    document = json.loads((path / "zarr.json").read_text())
    document |= {"data_type": data_type, "fill_value": fill}
    document |= {"codecs": [{"name": "vlen-bytes"}]} if data_type == "bytes" else {}
    (path / "zarr.json").write_text(json.dumps(document))
    (path / "c/0").write_bytes(chunk)
    (path / "c/1").unlink()
    assert sw.open(path)[...].tolist() == expected


@newer_zarr
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_keep_keeps_bitround(tmp_path, path, zarr_format):
    filters = [BITROUND if zarr_format == 3 else numcodecs.BitRound(7)]
    zarr.create_array(tmp_path / "a", data=NOISE.copy(), filters=filters, zarr_format=zarr_format)
    with warnings.catch_warnings(record=True) as caught:
        sw.convert(tmp_path / "a", path, chunks=(4, 2), shards=(8, 8), compressors="keep")
    assert not [warning for warning in caught if "cannot keep" in str(warning.message)]
    assert [codec["name"] for codec in codecs_of(path)] == [BITROUND["name"], "bytes", "zstd"]
    assert_array_equal(zarr.open_array(path)[...], ROUNDED)


@pytest.mark.parametrize(
    ("codec", "name"), [(numcodecs.Delta("f4"), "delta"), (numcodecs.BitRound(7), "bitround")]
)
def test_keep_tells_of_a_filter_that_would_change_values(tmp_path, path, codec, name):
    settings = {"shape": (8, 8), "chunks": (4, 8), "dtype": "f4", "fill_value": -9999}
    source = zarr.create_array(tmp_path / "a", filters=[codec], zarr_format=2, **settings)
    source[:4] = NOISE[:4].copy()
    with pytest.warns(UserWarning, match=f"cannot keep {name}"):
        sw.convert(tmp_path / "a", path, chunks=(8, 4), shards=(8, 8), compressors="keep")
    assert [codec["name"] for codec in codecs_of(path)] == ["bytes", "zstd"]
    assert_array_equal(zarr.open_array(path)[...], source[...])


@newer_zarr
def test_a_list_of_codecs_takes_filters_and_leaves_the_callers_values(path):
    values = NOISE.copy()
    sw.create_array(path, data=values, chunks=(4, 8), compressors=[BITROUND, "zstd"])
    assert_array_equal(zarr.open_array(path)[...], ROUNDED)
    assert_array_equal(values, NOISE)


@newer_zarr
def test_bitround_is_read_under_its_registered_name(path):
    sw.create_group(path)
    array = sw.create_array(
        path / "v", data=NOISE, chunks=4, compressors=[BITROUND], dimension_names=["y", "x"]
    )

    document = path / "v/zarr.json"
    assert array.shards
    assert BITROUND["name"] in document.read_text()
    document.write_text(document.read_text().replace(BITROUND["name"], "bitround"))
    assert_array_equal(xr.open_dataset(path, engine="shardwise").v, ROUNDED)
