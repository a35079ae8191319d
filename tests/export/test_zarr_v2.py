"""The v2 export and the v2 view, which share one translation."""

import json

import numpy as np
import pytest
import tensorstore as ts
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from ome_zarr_models.v04 import HCS, Image, ImageLabel
from support.commands import shardwise
from support.ome import counting, transforms, write_image, write_label
from support.zarr2 import read_with_zarr2

import shardwise as sw

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")

CODECS = ["auto", "fast", None, "zstd", "gzip", "crc32c", "crc32c,zstd", "blosc-zlib,crc32c"]
TYPES = ["?", "i1", "u8", "f2", "f8", "c8", "M8[s]", "U3", "S3", "T", "u1,<f4"]
LAYOUT = {"chunks": (2, 3), "shards": (4, 6), "fsync": False}


def exported(source, target):
    sw.export(source, target, format="zarr-v2")
    return zarr.open(target, mode="r", zarr_format=2)


def every_kind(path):
    """A group of ragged arrays with absent chunks, and their values by name."""
    group, expected = sw.create_group(path, fsync=False), {}
    numbers = counting((5, 7))
    numbers[:2] = 0
    layout = {"chunks": (2, 3), "shards": (4, 6)}
    for n, codecs in enumerate(CODECS):
        for names in (None, ("y", "x")):  # With names, no chunk may be absent.
            name = f"codec{n}{bool(names)}"
            expected[name] = np.where(numbers, numbers, 9)
            settings = {"compressors": codecs, "dimension_names": names, "fill_value": 9}
            group.create_array(name, data=expected[name], **settings, **layout)
    for n, dtype in enumerate(TYPES):
        expected[f"type{n}"] = numbers.astype(dtype)
        group.create_array(f"type{n}", data=numbers.astype(dtype), **layout)
    for name, values in {"scalar": np.array(2.5), "empty": np.zeros((0, 3))}.items():
        expected[name] = values
        group.create_array(name, data=values)
    theirs = zarr.open_group(path, mode="r+")
    for name, order in {"columns": (2, 1, 0), "turned": (1, 2, 0)}.items():
        expected[name] = counting((3, 4, 5))
        theirs.create_array(
            name,
            data=expected[name],
            chunks=(2, 3, 4),
            filters=[zarr.codecs.TransposeCodec(order=order)],
            serializer=zarr.codecs.BytesCodec(endian="big"),
        )
    return expected


def test_zarr_python_2_and_3_read_the_export_and_the_view(path, tmp_path):
    expected = every_kind(path)
    copy = exported(path, tmp_path / "v2")
    for name, values in expected.items():
        assert_array_equal(copy[name][...], values, name)
    with sw.serve(path) as server:
        for nodes in read_with_zarr2(tmp_path / "v2", server.v2_url):
            assert nodes.keys() == {"", *expected}
            for name, values in expected.items():
                found = np.asarray(nodes[name][1])
                assert_array_equal(found, values, name)
                assert values.dtype.kind == "T" or found.dtype.newbyteorder("=") == values.dtype


def test_chunks_keep_their_bytes_and_absent_ones_stay_absent(path, tmp_path):
    shape, names = (1 << 20, 1 << 20), ("y", "x")
    array = sw.create_array(
        path, shape=shape, dtype="u2", chunks=(8, 8), shards=(64, 64), dimension_names=names
    )
    array[8:16, 64:72] = counting((8, 8))
    copy = exported(array, v2 := tmp_path / "v2")
    assert sorted(p.name for p in v2.rglob("*") if p.is_file()) == [".zarray", ".zattrs", "8"]
    assert (path / "c/0/1").read_bytes().startswith((v2 / "1/8").read_bytes())
    assert_array_equal(copy[:20, 60:80], array[:20, 60:80])
    back = sw.convert(v2, tmp_path / "back", chunks=(8, 8), shards=(64, 64), fsync=False)
    assert (back.dimension_names, dict(back.attrs)) == (names, {})


def test_a_zstd_frame_without_its_size_gets_one(path, tmp_path):
    sw.create_array(path, data=np.ones(4, "u1"), shards=None, compressors="zstd")
    (path / "c/0").write_bytes(b"\x28\xb5\x2f\xfd\0\0\x21\0\0abcd")  # One block, as it is.
    assert exported(path, tmp_path / "v2")[:].tobytes() == b"abcd"
    assert (tmp_path / "v2/0").read_bytes()[4] & 0xE0


def test_an_image_is_valid_0_4_and_converts_back(tmp_path):
    values, first, v3, v2 = counting((2, 40, 50)), *(tmp_path / n for n in ("a", "v3", "v2"))
    window = {"min": 0, "max": 9, "start": 1, "end": 8}
    channels = [{"label": name, "color": "00FF00", "window": window} for name in ("DAPI", "GFP")]
    write_image(first, values, "cyx", 2, omero={"channels": channels}, mine=1)
    write_label(first, "cells", values[0], "yx", levels=2)
    (first / "notes.txt").write_text("kept")
    source = sw.convert(first, v3, fsync=False)
    assert shardwise("export", v3, v2, "--format", "zarr-v2").code == 0
    copy = zarr.open_group(v2, mode="r", zarr_format=2)
    assert Image.from_zarr(copy).attributes.multiscales[0].version == "0.4"
    ImageLabel.from_zarr(copy["labels/cells"])
    assert (v2 / "notes.txt").read_text() == "kept"
    spec = {"driver": "zarr", "kvstore": f"file://{v2}/0"}
    assert_array_equal(ts.open(spec).result().read().result(), values)
    back = sw.convert(v2, tmp_path / "back", fsync=False)
    assert (dict(back.attrs), dict(back["0"].attrs)) == (dict(source.attrs), {})
    assert transforms(back["labels/cells"]) == transforms(source["labels/cells"])
    assert sw.verify(back, against=source).ok


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_plate_with_its_tables(test_data, tmp_path):
    plate = sw.convert(test_data / "data/microscopy/plate_ones_mip.zarr", tmp_path / "v3")
    assert HCS.from_zarr(exported(plate, tmp_path / "v2")).attributes.plate.version == "0.4"
    assert sw.verify(plate, against=tmp_path / "v2").ok


def test_version_0_6_becomes_0_4(path, tmp_path):
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    scale = {"type": "scale", "scale": [2.0, 3.0]}
    level = {"path": "0", "coordinateTransformations": [scale | {"input": "0", "output": "world"}]}
    multiscale = {"coordinateSystems": [{"name": "world", "axes": axes}], "datasets": [level]}
    group = sw.create_group(
        path, attributes={"ome": {"version": "0.6", "multiscales": [multiscale]}}
    )
    group.create_array("0", data=counting((4, 4)))
    levels = [{"path": "0", "coordinateTransformations": [scale]}]
    assert exported(path, tmp_path / "v2").attrs.asdict() == {
        "multiscales": [{"version": "0.4", "axes": axes, "datasets": levels}]
    }


def test_xarray_masks_only_what_it_masked(path, tmp_path):
    days = xr.date_range("2020-01-01", periods=3, unit="ns")
    variables = {"count": ("time", [0, 0, 0]), "packed": ("time", [0, np.nan, 1.5]), "one": 0}
    data = xr.Dataset(variables | {"rain": ("time", [0, np.nan, 1])}, {"time": days})
    data["packed"].encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    sw.write_dataset(data, path, fsync=False)
    exported(path, tmp_path / "v2")
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "v2", consolidated=True).load(), data)
    assert json.loads((tmp_path / "v2/packed/.zarray").read_text())["fill_value"] == -1


def test_any_source_of_convert(tmp_path):
    values = counting((3, 40, 50))
    copy = exported(sw.open_source(values, axes="yxc"), tmp_path / "v2")
    assert_array_equal(copy["0"], values.transpose(2, 0, 1))


def test_a_damaged_chunk_stops_it(path, tmp_path):
    sw.create_array(path, data=counting((4, 6)), **LAYOUT)
    shard = path / "c/0/0"
    shard.write_bytes(b"\xff" + shard.read_bytes()[1:])
    with pytest.raises(sw.CorruptDataError, match=r"chunk \(0, 0\)"):
        exported(path, tmp_path / "v2")
    assert not (tmp_path / "v2/.zarray").exists()


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("out.png", {}, "does not tell the format"),
        ("out.zarr", {"format": "netcdf"}, "expected 'ome-tiff' or 'zarr-v2'"),
        ("out.tif", {"format": "zarr-v2"}, "named like a file"),
        ("out.zip", {"format": "zarr-v2"}, "shardwise pack"),
        ("data.zarr/inside", {"format": "zarr-v2"}, "inside the other"),
        ("out.zarr", {"format": "zarr-v2", "memory": "10MB"}, "needs .* of memory"),
    ],
)
def test_bad_arguments(name, arguments, message, path, tmp_path):
    sw.create_array(path, shape=(4096, 4096), dtype="u2", chunks=(4096, 4096))
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.export(path, tmp_path / name, **arguments)
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize(
    "name", ["a.ome.tif", "a.TIFF", "a.nc/", "a.h5", "a.png", "a.JPG", "a.svs"]
)
def test_convert_refuses_the_name_of_another_format(name, tmp_path):
    with pytest.raises(sw.ShardwiseError, match="shardwise export"):
        sw.convert(np.ones((2, 2)), f"{tmp_path}/{name}")
    assert not list(tmp_path.iterdir())
