import errno
import io
import json
import os
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from ome_zarr_models.v05.image import Image
from support.arrays import counting, files_in, open_tensorstore, stored
from support.commands import shardwise

import shardwise as sw
from shardwise.errors import ArgumentError, ExistsError, StoreError
from shardwise.stores.local import commit as local
from shardwise.stores.zip.records import ZipEntry, end_records

PIXELS = counting((6, 10), "uint16")
FIXTURE = Path(__file__).parent / "fixtures" / "image-0.1.ozx"


def write_image(place):
    axes = [{"name": name, "type": "space"} for name in "yx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1]}]}
    ome = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [level]}]}
    group = sw.create_group(place, attributes={"ome": ome}, fsync=False)
    group.create_array("0", data=PIXELS, chunks=(3, 5), shards=(3, 10), dimension_names=["y", "x"])
    group.create_array("+ tables/größe", data=counting((3,)))
    return place


@pytest.fixture
def image(path):
    return write_image(path)


def contents(archive):
    with zipfile.ZipFile(archive) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def test_an_ozx_follows_rfc_9(image, tmp_path):
    sw.pack(image, target := tmp_path / "image.ozx")
    with zipfile.ZipFile(target) as archive:
        entries, comment = archive.infolist(), json.loads(archive.comment)
    assert contents(target) == files_in(image)
    assert comment == {
        "ome": {"version": "0.5", "zipFile": {"centralDirectory": {"jsonFirst": True}}}
    }
    assert entries == sorted(entries, key=lambda entry: entry.header_offset)
    depths = [e.filename.count("/") if e.filename.endswith("zarr.json") else 99 for e in entries]
    assert depths == [0, 1, 1, 2, 99, 99, 99]
    assert {(e.compress_type, e.extract_version) for e in entries} == {(zipfile.ZIP_STORED, 45)}
    assert b"PK\x06\x06" in target.read_bytes()[-250:]


def test_a_streaming_reader_finds_each_size_and_checksum_before_the_data(image, tmp_path):
    sw.pack(image, target := tmp_path / "image.ozx")
    stream = io.BytesIO(target.read_bytes())
    for entry in zipfile.ZipFile(target).infolist():
        mark, crc32, name_length, extra_length = struct.unpack("<4s10xL8x2H", stream.read(30))
        name, size = stream.read(name_length), stream.read(extra_length)[-8:]
        assert (mark, crc32, name.decode()) == (b"PK\x03\x04", entry.CRC, entry.filename)
        assert stream.read(int.from_bytes(size, "little")) == (image / entry.filename).read_bytes()


@pytest.mark.parametrize("fresh", [True, False], ids=["packed now", "packed by release 0.1"])
def test_everyone_reads_an_archive_in_place(image, tmp_path, fresh):
    target = tmp_path / "my image.OZX" if fresh else FIXTURE
    if fresh:
        assert shardwise("pack", f"{image}/", target).code == 0
    assert_array_equal(sw.open(target)["0"][...], PIXELS, strict=True)
    with zarr.storage.ZipStore(target, mode="r") as store:
        group = zarr.open_group(store, mode="r")
        assert_array_equal(group["0"][...], PIXELS, strict=True)
        Image.from_zarr(group)
    zipped = {"driver": "zip", "base": {"driver": "file", "path": str(target)}, "path": "0/"}
    assert_array_equal(open_tensorstore(target, kvstore=zipped).read().result(), PIXELS)
    assert json.loads(shardwise("info", target, "--json").out)["files"] == 7


def test_offsets_past_4_gib_and_more_than_65535_entries(tmp_path):
    large = ZipEntry(b"large", 5 << 30, 0, 0)
    offset = len(large.local_header()) + large.size
    with open(target := tmp_path / "sparse.zip", "wb") as file:
        file.write(large.local_header())
        file.seek(offset)
        entries = [large]
        for number in range(66_000):
            entries.append(ZipEntry(b"%d" % number, 0, 0, file.tell()))
            file.write(entries[-1].local_header())
        directory = b"".join(entry.directory_record() for entry in entries)
        file.write(directory + end_records(len(entries), file.tell(), len(directory), b""))
    with zipfile.ZipFile(target) as archive:
        assert len(archive.infolist()) == 66_001
        assert archive.getinfo("large").file_size == 5 << 30
        assert archive.read("65999") == b""


def test_a_plain_zip_keeps_zarr_v2_and_other_files_but_no_strays(path, tmp_path):
    zarr.open_group(path, mode="w", zarr_format=2).create_array("a", data=PIXELS, chunks=(3, 5))
    (path / "notes.txt").write_text("kept")
    (path / "empty").touch()
    expected = files_in(path)
    for stray in (".DS_Store", "a/Thumbs.db", "a/0.0.__lock"):
        (path / stray).write_text("dropped")
    sw.pack(path, target := tmp_path / "new" / "folder" / "data.zip")
    assert contents(target) == expected
    assert zipfile.ZipFile(target).comment == b""
    assert_array_equal(sw.open(target)["a"][...], PIXELS)


def test_packing_an_archive_gives_the_same_bytes(image, tmp_path):
    sw.pack(image, tmp_path / "one.ozx")
    sw.pack(tmp_path / "one.ozx", tmp_path / "two.ozx")
    assert (tmp_path / "one.ozx").read_bytes() == (tmp_path / "two.ozx").read_bytes()


def test_memory_does_not_grow_with_a_shard(path, tmp_path):
    stored(path, np.ones(80 << 20, "uint8"), shards=(80 << 20,), compressors=None)
    pack = sw.pack
    tracemalloc.start()
    pack(path, tmp_path / "data.zip", fsync=False)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 24 << 20
    assert zipfile.ZipFile(tmp_path / "data.zip").testzip() is None


def test_from_a_bucket_and_into_one(s3_env, tmp_path):
    source = write_image(f"{s3_env.url}/image.zarr")
    noise = np.random.default_rng(0).integers(256, size=33 << 20, dtype="uint8")
    sw.create_array(f"{source}/large", data=noise, shards=noise.shape, compressors=None)
    sw.pack(source, tmp_path / "image.ozx")
    sw.pack(tmp_path / "image.ozx", url := f"{s3_env.url}/image.ozx")
    assert zipfile.ZipFile(tmp_path / "image.ozx").testzip() is None
    assert s3_env.obstore().get("image.ozx").bytes() == (tmp_path / "image.ozx").read_bytes()
    assert_array_equal(sw.open(url)["large"][-99:], noise[-99:])
    with pytest.raises(ExistsError):
        sw.pack(source, url)


def test_overwrite_keeps_the_old_archive_when_the_disk_fills(image, tmp_path, monkeypatch):
    sw.pack(image, target := tmp_path / "image.ozx")
    sw.open(image, "r+")["0"][...] = 9
    before, write_part = files_in(tmp_path), local.write_part

    def write_until_full(fd, part):
        if os.fstat(fd).st_size > 1000:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_part(fd, part)

    with monkeypatch.context() as patch:
        patch.setattr(local, "write_part", write_until_full)
        with pytest.raises(StoreError, match=r"image\.ozx: No space"):
            sw.pack(image, target, overwrite=True)
    assert files_in(tmp_path) == before
    sw.pack(image, target, overwrite=True)
    assert contents(target) == files_in(image)


@pytest.mark.parametrize(
    ("source", "target", "overwrite", "error", "message"),
    [
        ("data.zarr", "old.ozx", False, ExistsError, "already exists"),
        ("data.zarr", "text.zip", True, ExistsError, "does not replace"),
        ("data.zarr", "photos.zip", True, ExistsError, "does not replace"),
        ("data.zarr", "folder.zip", True, ExistsError, "is a folder"),
        ("data.zarr", "out.tar", False, ArgumentError, "ends in"),
        ("data.zarr", "data.zarr/0/in.zip", False, ArgumentError, "inside"),
        ("old.ozx", "old.ozx", True, ArgumentError, "same place"),
        ("old.ozx/0", "old.ozx", True, ArgumentError, "same place"),
        ("old.ozx", "data.zarr/in.ozx", False, ArgumentError, "inside a Zarr hierarchy"),
        ("data.zarr/0", "out.ozx", False, ArgumentError, r"use \.zip"),
        ("folder.zip", "out.zip", False, FileNotFoundError, "no Zarr array or group"),
    ],
)
def test_a_refusal_changes_nothing(image, monkeypatch, source, target, overwrite, error, message):
    monkeypatch.chdir(image.parent)
    sw.pack(image, "old.ozx")
    Path("text.zip").write_text("precious")
    with zipfile.ZipFile("photos.zip", "w") as photos:
        photos.writestr("cat.jpg", "precious")
    Path("folder.zip").mkdir()
    Path("folder.zip/file").write_text("precious")
    before = files_in(".")
    with pytest.raises(error, match=message):
        sw.pack(source, target, overwrite=overwrite)
    assert files_in(".") == before


def test_an_unfinished_job_is_not_packed(image, tmp_path):
    (image / "0" / ".shardwise-job.json").write_text("{}")
    with pytest.raises(sw.ShardwiseError, match="unfinished"):
        sw.pack(image, tmp_path / "image.ozx")
    assert not (tmp_path / "image.ozx").exists()
