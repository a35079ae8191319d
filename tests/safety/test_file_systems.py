"""File servers, as far as a local disk can stand in for them."""

import errno
import fcntl
import os
import warnings
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from numpy.testing import assert_array_equal
from support.arrays import assert_everyone_reads, counting, files_in, stored
from support.racing import race_in_threads

import shardwise as sw
from shardwise.group import store_of
from shardwise.nodes.documents import JOURNAL_KEY
from shardwise.stores.base import ANY_VERSION
from shardwise.stores.local import mounts

pytestmark = pytest.mark.filterwarnings("ignore:.*TileWriter")

VALUES = counting((4, 4))
LAYOUT = {"chunks": (2, 2), "shards": (4, 4)}


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Let the folder `my share` seem a mount of some kind, and return a path in it."""

    def pretend(kind, options):
        table = tmp_path / "mounts"
        table.write_text(
            f"/dev/sda / ext4 rw 0 0\nserver:/x {tmp_path}/my\\040share {kind} {options} 0 0\n"
        )
        monkeypatch.setattr(mounts, "_MOUNT_TABLE", table)
        mounts._mounts.cache_clear()
        return tmp_path / "my share/data.zarr"

    yield pretend
    mounts._mounts.cache_clear()


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_without_locks_the_error_names_the_way_out(path, monkeypatch, code):
    array = stored(path, VALUES, **LAYOUT)
    monkeypatch.setattr(fcntl, "fcntl", failing(code))
    monkeypatch.setattr(fcntl, "flock", failing(code))
    with pytest.raises(OSError, match=r"offers no locks.*locking=False"):
        array[0] = 0
    assert_array_equal(array[...], VALUES)
    sw.open(path, "r+", locking=False)[0] = -1
    assert_array_equal(array[:2], [[-1] * 4, VALUES[1]])


@pytest.mark.parametrize(
    ("kind", "options", "count"),
    [
        ("nfs", "rw,vers=3,nolock,local_lock=all", 1),
        ("nfs4", "rw,local_lock=posix", 1),
        ("lustre", "rw,localflock", 1),
        ("nfs4", "rw,local_lock=none", 0),
        ("nfs4", "rw,local_lock=flock", 0),  # Ours are POSIX locks, which this leaves alone.
        ("lustre", "rw,flock", 0),
    ],
)
def test_locks_that_hold_on_one_host_warn_once(mount, kind, options, count):
    path = mount(kind, options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        stored(path, VALUES, **LAYOUT)[0] = VALUES[0]
        stored(path.with_name("other.zarr"), VALUES, **LAYOUT)
    assert ["this host only" in str(warning.message) for warning in caught] == [True] * count
    assert_everyone_reads(path, VALUES)


def test_on_a_file_server_each_read_sees_earlier_writes(mount):
    writer = sw.create_array(path := mount("nfs4", "rw"), shape=(4, 4), dtype="i4", **LAYOUT)
    reader = sw.open(path)
    for value in (0, 1, 2, 0, 3):
        writer[0, 0] = value
        assert reader[0, 0] == value


def test_metadata_that_goes_stale_while_it_is_read(mount, monkeypatch):
    array = stored(path := mount("nfs4", "rw"), VALUES)

    def replaced_meanwhile(*_):
        monkeypatch.setattr(os, "pread", pread)
        array.attrs["new"] = True
        failing(errno.ESTALE)()

    pread = os.pread
    monkeypatch.setattr(os, "pread", replaced_meanwhile)
    assert sw.open(path).attrs == {"new": True}


@pytest.mark.parametrize("code", [errno.EXDEV, errno.ENOSYS, errno.EOPNOTSUPP])
def test_without_copy_file_range(path, monkeypatch, code):
    array = stored(path, VALUES, **LAYOUT)
    monkeypatch.setattr(os, "copy_file_range", failing(code), raising=False)
    array[0, 0] = VALUES[0, 0]
    assert_everyone_reads(path, VALUES)


def test_a_link_to_a_missing_shard_does_not_read_as_fill(path):
    array = stored(path, VALUES, **LAYOUT)
    (path / "c/0/0").unlink()
    (path / "c/0/0").symlink_to(path.with_name("not downloaded"))
    with pytest.raises(OSError, match="c/0/0: it is a link to a file that is missing"):
        array[...]


def test_a_link_in_place_of_a_lock_file_is_not_written_through(path):
    array, other = stored(path, VALUES, **LAYOUT), path.with_name("notes.txt")
    other.write_text("keep")
    (path / "c/0/0.__lock").symlink_to(other)
    with pytest.raises(OSError, match="c/0/0"):
        array[0] = 0
    assert other.read_text() == "keep"


@pytest.fixture
def leave_lock(monkeypatch):
    """Leave a lock file that may be read but not written, even by root."""

    def checking(file, flags, *rest, **named):
        if flags & (os.O_RDWR | os.O_WRONLY) and not flags & os.O_EXCL and os.path.exists(file):
            reading = real_open(file, os.O_RDONLY)
            try:
                if not os.fstat(reading).st_mode & 0o200:
                    failing(errno.EACCES)()
            finally:
                os.close(reading)
        return real_open(file, flags, *rest, **named)

    def leave(file):
        file.write_bytes(b"half a shard")
        file.chmod(0o444)

    real_open = os.open
    monkeypatch.setattr(os, "open", checking)
    return leave


def test_a_lock_file_left_by_another_user_blocks_nobody(path, leave_lock):
    array = stored(path, VALUES, **LAYOUT)
    for shift in range(15):
        leave_lock(path / "c/0/0.__lock")
        race_in_threads(lambda row, shift=shift: array.__setitem__(row, VALUES[row] + shift), 4)
        assert_array_equal(array[...], VALUES + shift)
    assert set(files_in(path)) == {"zarr.json", "c/0/0"}


def test_a_journal_that_another_user_was_saving_blocks_no_job(path, leave_lock):
    path.mkdir()
    leave_lock(path / f"{JOURNAL_KEY}.__lock")
    assert_array_equal(sw.create_array(path, data=VALUES, **LAYOUT)[...], VALUES)
    assert set(files_in(path)) == {"zarr.json", "c/0/0"}


def test_another_users_lock_is_waited_for_while_it_is_held(path, leave_lock):
    array = stored(path, VALUES, **LAYOUT)
    with ThreadPoolExecutor() as pool:
        with store_of(array).transaction("c/0/0") as commit:
            (path / "c/0/0.__lock").chmod(0o444)
            writer = pool.submit(array.__setitem__, 0, 9)
            assert not wait([writer], 0.3).done
            commit(None, ANY_VERSION)
        writer.result()
    assert array[:, 0].tolist() == [9, 0, 0, 0]


def test_storing_nothing_makes_no_folders(path):
    array = sw.create_array(path, shape=(8, 7), dtype="i4", **LAYOUT)
    array[...] = 0
    array[1, 1] = 0
    array.delete_chunks([(0, 0)])
    assert os.listdir(path) == ["zarr.json"]


def test_empty_folders_are_not_in_the_way_of_a_new_array(path):
    (path / "c/0").mkdir(parents=True)
    assert_array_equal(stored(path, VALUES, **LAYOUT)[...], VALUES)


def test_a_url_pasted_with_spaces_is_no_local_path(http_server, path):
    stored(path, VALUES)
    assert_array_equal(sw.open(f" {http_server.url_of(path)}\n")[...], VALUES)
