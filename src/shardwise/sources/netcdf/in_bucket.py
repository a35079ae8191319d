"""netCDF and HDF5 files behind URLs. Their libraries read only files, so each is downloaded."""

import glob
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from natsort import natsorted

from shardwise.copying.dataset import Dataset
from shardwise.errors import ArgumentError, NotFoundError, ShardwiseError, StoreError, needs_extra
from shardwise.format.geometry import Box, Shape
from shardwise.sources.formats import HDF5, NETCDF, format_by_suffix, format_of
from shardwise.sources.netcdf.series import open_series
from shardwise.sources.netcdf.variables import Contents
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access, Conflict, Entry, Store
from shardwise.stores.local.store import LocalStore
from shardwise.stores.strays import is_stray
from shardwise.threads import run_all

_SUFFIXES = (*NETCDF.suffixes, *HDF5.suffixes, ".cdf")
_DOWNLOADS = 8


class RemoteFile(NamedTuple):
    folder: Store
    entry: Entry

    def __str__(self) -> str:
        return f"{self.folder}/{self.entry.key}"


def has_wildcard(url: str) -> bool:
    """In the address of a web server, which cannot be listed, "?" begins a query."""
    return not re.match("(?i)https?:", url) and glob.has_magic(url.split("/", 3)[-1])


def find_files(url: str, storage_options: StorageOptions) -> list[RemoteFile]:
    """The file at a URL, those that its wildcards match, or those directly below it."""
    if has_wildcard(url):
        parts = url.split("/")
        fixed = next((n for n in range(3, len(parts)) if glob.has_magic(parts[n])), len(parts))
        folder, pattern = (
            open_store("/".join(parts[:fixed]), Access(), storage_options),
            parts[fixed:],
        )
        found = [e for e in folder.entries() if _matches(e.key.split("/"), pattern)]
        if not (found := [entry for entry in found if not is_stray(entry.key)]):
            raise NotFoundError(f"No file matches {folder}/{'/'.join(pattern)}.")
        return [RemoteFile(folder, entry) for entry in found]
    place = open_store(url, Access(), storage_options)
    above, name = place.parent(), place.name
    # A web server may answer for a folder too, so there only the name tells a file.
    may_be_file = place.can_list or name.lower().endswith(_SUFFIXES) or format_by_suffix(Path(name))
    if above and may_be_file and (entry := above.stat(name)):
        return [RemoteFile(above, entry)]
    names = [n for n in place.names() if n.lower().endswith(_SUFFIXES)] if place.can_list else []
    return [RemoteFile(place, e) for n in names if not is_stray(n) and (e := place.stat(n))]


def open_in_bucket(files: Sequence[RemoteFile], along: str | None = None) -> Dataset:
    for file in files:
        if format_by_suffix(Path(file.entry.key)) not in (NETCDF, HDF5, None):
            raise _refusal(file)
    by_url, copies = {str(file): file for file in files}, _Copies()
    urls = natsorted(by_url)
    if sum(file.entry.size for file in files) <= copies.room:
        run_all(copies.of, by_url.values(), _DOWNLOADS)
    return replace(
        open_series(urls, lambda url: _read(by_url[url], copies), along),
        places=tuple(file.folder.child(file.entry.key) for file in by_url.values()),
        fingerprint=partial(sorted, [list(file.entry) for file in by_url.values()]),
    )


def _refusal(file: RemoteFile) -> ArgumentError:
    return ArgumentError(f"Only Zarr, netCDF and HDF5 are read from a URL. Download {file} first.")


def _matches(names: list[str], pattern: list[str]) -> bool:
    if not names or not pattern:
        return not names and not pattern
    if pattern[0] == "**":
        return _matches(names, pattern[1:]) or _matches(names[1:], pattern)
    return fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


def _read(file: RemoteFile, copies: "_Copies") -> Contents:
    with copies.path_of(file) as path:
        if (kind := format_of(Path(path))) not in (NETCDF, HDF5):
            raise _refusal(file)
        with needs_extra(kind.extra):
            if kind is NETCDF:
                from shardwise.sources.netcdf.read_netcdf import read_netcdf as read
            else:
                from shardwise.sources.netcdf.read_hdf5 import read_hdf5 as read
        contents = read(path)
    variables = {
        name: replace(
            v,
            cells=_BucketCells(file, copies, v.cells, v.cells.shape, v.cells.dtype, v.cells.chunks),
        )
        for name, v in contents.variables.items()
    }
    return replace(contents, path=str(file), variables=variables)


@dataclass(frozen=True)
class _BucketCells:
    file: RemoteFile
    copies: "_Copies"
    local: Any  # The cells as they were in a copy, by its `path`.
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape

    def __getitem__(self, box: Box) -> Any:
        with self.copies.path_of(self.file) as path:
            return replace(self.local, path=path)[box]


class _Download:
    """A downloaded file, which is deleted with its last user."""

    def __init__(self, file: RemoteFile) -> None:
        folder, name = tempfile.mkdtemp(prefix="shardwise-"), file.entry.key.rpartition("/")[2]
        weakref.finalize(self, _remove, folder, os.getpid())
        self.path, self.nbytes = f"{folder}/{name}", file.entry.size
        try:
            LocalStore(folder, Access(write=True)).append(name, file.folder.stream(file.entry.key))
            now = file.folder.stat(file.entry.key)
            is_same = now is not None and now.size == file.entry.size
        except Conflict:
            is_same = False
        if not is_same:
            raise StoreError(f"{file} was changed or deleted while it was converted.")


def _remove(folder: str, process: int) -> None:
    if process == os.getpid():
        shutil.rmtree(folder, ignore_errors=True)


class _Copies:
    """The files that were used last, in up to half of the free temporary space."""

    def __init__(self) -> None:
        self.room = shutil.disk_usage(tempfile.gettempdir()).free // 2
        self._kept: OrderedDict[str, _Download] = OrderedDict()
        self._nbytes, self._lock = 0, threading.Lock()
        self._turns: dict[str, threading.Lock] = {}

    def __reduce__(self) -> tuple[type["_Copies"], tuple[()]]:
        return _Copies, ()

    def of(self, file: RemoteFile) -> _Download:
        with self._turns.setdefault(url := str(file), threading.Lock()):
            copy = self._kept.get(url) or _Download(file)
            with self._lock:
                self._nbytes += 0 if url in self._kept else copy.nbytes
                self._kept[url] = copy
                self._kept.move_to_end(url)
                while self._nbytes > self.room and len(self._kept) > 1:
                    self._nbytes -= self._kept.popitem(last=False)[1].nbytes
            return copy

    @contextmanager
    def path_of(self, file: RemoteFile) -> Iterator[str]:
        """Errors within the block name the URL."""
        copy = self.of(file)
        try:
            yield copy.path
        except ShardwiseError as error:
            if copy.path not in str(error):
                raise
            raise type(error)(str(error).replace(copy.path, str(file))) from error
