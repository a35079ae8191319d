"""Find what a lazy array will read, so that making room for its copy cannot delete that.

Dask and xarray wrap their sources in ways that change between releases, and users add functions
of their own. So we follow references, which needs no knowledge of any of them.
"""

import dataclasses
import gc
import os
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shardwise.copying.any_array import library_of
from shardwise.errors import ArgumentError
from shardwise.jobs.target import check_apart
from shardwise.stores import open_store
from shardwise.stores.base import Access, Store

# These lead to everything in the process.
_DEAD_ENDS = (type, types.ModuleType, types.FrameType)
_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    "<frozen",
    os.path.dirname(os.path.dirname(__file__)),
)
_MAX_PATH_LENGTH = 4096


def check_unread(target: Store, data: Any, *, deleted_first: bool) -> None:
    """Refuse to replace a target that `data` reads.

    Text in a user's function or settings often names the output. It counts only if the old target
    is `deleted_first`, since otherwise all reading is over before that target goes.
    """
    for place in _places(data, deleted_first):
        if isinstance(place, Store):
            check_apart(target, [place])
        elif _lies_in(place, target):
            raise ArgumentError(
                f"The target {target} holds the source {place}, which replacing it would delete. "
                "Choose another target."
            )


def _lies_in(name: str, target: Store) -> bool:
    """Any text may be a path or a URL. Most is neither, so it is never opened as a URL."""
    name = os.path.expanduser(name.removeprefix("file://"))
    if "://" in name:
        return f"{name}/".startswith(f"{target}/")
    return os.path.exists(name) and f"{os.path.realpath(name)}/".startswith(f"{target}/")


def _places(root: Any, with_users_text: bool) -> Iterator[Store | str]:
    seen, waiting = {}, [(root, False, False)]
    while waiting:
        value, in_xarray, is_users = waiting.pop()
        # xarray makes its paths absolute, so a bare word there names a variable or a dimension.
        if in_xarray and isinstance(value, str) and "/" not in value:
            continue
        if isinstance(value, int | float | slice) or (id(value), is_users) in seen:
            continue
        seen[id(value), is_users] = value  # Held, so that no other object takes its id.
        if isinstance(value, Store):
            yield value
        elif isinstance(value, str | os.PathLike):
            if len(name := os.fsdecode(value)) < _MAX_PATH_LENGTH and not is_users:
                yield name
        elif (library := library_of(value)) == "zarr" and hasattr(value, "store_path"):
            yield from _zarr_places(value.store_path)
        else:
            # Within xarray's objects, a Dask graph or a function can still be a user's.
            leaves_xarray = library == "dask" or callable(value)
            in_xarray = library == "xarray" or (in_xarray and not leaves_xarray)
            # An array names what it reads, whoever holds it.
            is_array = hasattr(type(value), "shape")
            is_users = not (with_users_text or is_array) and (is_users or _is_users(value))
            waiting.extend((referent, in_xarray, is_users) for referent in _referents(value))


def _is_users(value: Any) -> bool:
    """A function, or an object of the kind that holds a script's settings."""
    library = library_of(value)
    if callable(value):
        return library not in ("dask", "xarray")
    is_record = dataclasses.is_dataclass(value) or library in ("argparse", "types", "__main__")
    return is_record and not hasattr(type(value), "__getitem__")


def _zarr_places(place: Any) -> Iterator[Store | str]:
    from zarr.storage import FsspecStore, StorePath, WrapperStore

    yield open_store(place, Access())
    if isinstance(place.store, WrapperStore):
        yield from _zarr_places(StorePath(place.store._store, place.path))
    elif isinstance(place.store, FsspecStore):
        yield place.store.fs.unstrip_protocol(f"{place.store.path}/{place.path}")


def _referents(value: Any) -> Iterable[Any]:
    if isinstance(value, _DEAD_ENDS) or library_of(value) == "distributed":
        return []
    if isinstance(value, np.ndarray):
        return [value.base, getattr(value, "filename", None)]
    if library_of(value) == "h5py" and hasattr(value, "file"):
        return [os.path.abspath(value.file.filename)] if value else []
    if isinstance(value, types.FunctionType):
        held = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        # A library's globals hold its caches of whatever else the program has opened.
        if value.__code__.co_filename.startswith(_LIBRARY_FOLDERS):
            return held
        return [*held, *_mentioned(value.__code__, value.__globals__)]
    return gc.get_referents(value)


def _mentioned(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """The globals and constants of a function, and of those within it."""
    yield from map(namespace.get, code.co_names)
    for constant in code.co_consts:
        is_code = isinstance(constant, types.CodeType)
        yield from _mentioned(constant, namespace) if is_code else [constant]
