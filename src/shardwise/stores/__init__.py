"""Bytes by key. Nothing here knows of arrays."""

import os
import re
import stat
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from shardwise.errors import ArgumentError, ReadOnlyError
from shardwise.stores.base import Access, Store
from shardwise.stores.local.store import LocalStore
from shardwise.stores.remote import open_remote

StorageOptions = Mapping[str, Any] | None

ZIP_SUFFIXES = (".zip", ".ozx")


def open_store(location: Any, access: Access, storage_options: StorageOptions = None) -> Store:
    """The store for a path, a URL or a zarr-python object. A path may lead into a ZIP file."""
    if isinstance(location, Store):
        return location
    if not isinstance(location, str | os.PathLike):
        return _open_zarr_object(location, access, storage_options)
    if not (text := checked_location(location)):
        raise ArgumentError("Expected a path, a URL or a zarr-python object, not ''.")
    if match := re.match(r"file:(//(localhost)?)?(?=/)", text, re.IGNORECASE):
        text = unquote(text[match.end() :])
    elif re.match(r"\s*[A-Za-z][\w+.:-]*://", text):
        return _open_url(text, access, storage_options)
    elif match := re.match(r"(s3|gs|az|https?):/", text):
        raise ArgumentError(
            f"A URL begins with {match[1]}://, with two slashes. Pass text: pathlib drops one."
        )
    if storage_options:
        raise ArgumentError(f"storage_options apply to URLs, and {text} is a local path.")
    return _open_path(Path(os.path.realpath(os.path.expanduser(text))), access)


def is_zarr_store(given: Any) -> bool:
    """Whether this is a store of zarr-python's, or a path in one."""
    zarr = sys.modules.get("zarr")
    return bool(zarr and isinstance(given, zarr.abc.store.Store | zarr.storage.StorePath))


def checked_location(location: Any) -> str:
    """A path or URL as text, and "" for anything else."""
    text = os.fsdecode(location) if isinstance(location, str | os.PathLike) else ""
    if "\0" in text or re.match(r"(?i)file:.*%00", text):  # A URL may hold a secret: not quoted.
        raise ArgumentError("A path or URL cannot hold a NUL character.")
    return text


def _open_path(path: Path, access: Access) -> Store:
    found, is_file = _nearest(path)
    if is_file and _is_zip(found):
        from shardwise.stores.zip.store import open_zip

        holder = LocalStore(str(found.parent), Access())
        return open_zip(holder, found.name, str(path.relative_to(found)), access)
    if access.write and found != path and path.suffix.lower() in ZIP_SUFFIXES:
        from shardwise.stores.zip.store import zip_is_read_only

        raise zip_is_read_only(str(path))
    return LocalStore(str(path), access, is_real=True)


def _nearest(path: Path) -> tuple[Path, bool]:
    """The path, or the first one above it that exists, and whether that is a file."""
    try:
        return path, stat.S_ISREG(os.stat(path).st_mode)
    except OSError:
        return _nearest(path.parent)


def _is_zip(file: Path) -> bool:
    with file.open("rb") as content:
        return file.suffix.lower() in ZIP_SUFFIXES or content.read(4) == b"PK\x03\x04"


def _open_url(url: str, access: Access, storage_options: StorageOptions) -> Store:
    store = open_remote(url, access, storage_options)
    place, inside = store, ""
    # Asking the server about every name on the way would cost each open a request.
    while (parent := place.parent()) is not None:
        name = str(place).removeprefix(str(parent)).strip("/")
        if name.lower().endswith(ZIP_SUFFIXES) and parent.stat(name):
            from shardwise.stores.zip.store import open_zip

            return open_zip(parent, name, inside, access)
        place, inside = parent, f"{name}/{inside}"
    return store


def _open_zarr_object(given: Any, access: Access, storage_options: StorageOptions) -> Store:
    place = getattr(given, "store_path", given)  # Of an array or a group.
    if not is_zarr_store(place):
        is_icechunk = type(given).__module__.startswith("icechunk.")
        raise ArgumentError(
            f"Expected a path, a URL or a zarr-python object, not a {type(given).__name__}."
            + " Pass the `store` of a session." * is_icechunk
        )
    is_path = isinstance(place, sys.modules["zarr"].storage.StorePath)
    store, path = (place.store, place.path) if is_path else (place, "")
    if storage_options:
        raise ArgumentError("storage_options apply to URLs; a zarr-python store has its own.")
    if access.write and store.read_only:
        raise ReadOnlyError(f"This {type(store).__name__} of zarr-python's is read-only.")

    from shardwise.stores.zarr_places import native_place
    from shardwise.stores.zarr_python import ZarrAdapter, unwrapped

    if native := native_place(store, writing=access.write):
        return native.open(path, access)
    icechunk = sys.modules.get("icechunk")
    if icechunk and isinstance(unwrapped(store), icechunk.IcechunkStore):
        from shardwise.stores.icechunk import IcechunkAdapter

        return IcechunkAdapter(store, path, access)
    return ZarrAdapter(store, path, access)
