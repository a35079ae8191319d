"""Sources that are not Zarr: one file, or the files of a folder, a glob or a list."""

import glob
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardwise.copying.dataset import Dataset
from shardwise.errors import ArgumentError, NotFoundError, needs_extra
from shardwise.format.documents import NODE_KEYS
from shardwise.nodes.documents import JOURNAL_KEY
from shardwise.sources.name_order import warn_of_gap
from shardwise.sources.netcdf.series import open_series
from shardwise.sources.npy import open_npy
from shardwise.stores import open_store
from shardwise.stores.base import Access
from shardwise.stores.strays import is_stray

_SIGNATURES = {
    "TIFF": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "netCDF": (b"CDF\1", b"CDF\2", b"CDF\5"),
    "HDF5": (b"\x89HDF",),
    "NumPy": (b"\x93NUMPY",),
    "ZIP": (b"PK",),
}
# By these a file counts even if its start is damaged, and so is never passed over as a note.
_SUFFIXES = {
    "TIFF": (".tif", ".tiff", ".btf"),
    "netCDF": (".nc", ".nc4"),
    "HDF5": (".h5", ".hdf5", ".he5"),
    "NumPy": (".npy",),
    "ZIP": (".zip", ".ozx"),
}


def is_plain(source: str | os.PathLike[str]) -> bool:
    """Whether a local path means something other than Zarr."""
    path = Path(source).expanduser()
    if path.is_dir():
        is_zarr = any((path / key).exists() for key in (*NODE_KEYS, JOURNAL_KEY))
        return not is_zarr and any(map(_data_kind, _listing(path)))
    if path.exists():
        return _kind(path) != "ZIP"
    return glob.escape(str(path)) != str(path) and not any(map(Path.is_file, path.parents))


def names_a_data_file(url: str) -> bool:
    return _kind_by_suffix(Path(url)) not in (None, "ZIP")


def open_files(source: Any) -> Dataset:
    if isinstance(source, list | tuple):
        return _open(_listed(source))
    path = Path(source).expanduser()
    if path.is_dir():
        return _open_folder(path)
    if path.exists():
        return _open([path])
    if not (matches := _in_order(map(Path, glob.glob(_pattern(path), recursive=True)))):
        raise NotFoundError(f"No file matches {source}.")
    if others := [match for match in matches if not _data_kind(match)]:
        if len(others) == len(matches):
            raise ArgumentError(f"{source} matches no TIFF, netCDF, HDF5 or .npy file.")
        _warn_of(others)
    return _open([match for match in matches if _data_kind(match)])


def _pattern(path: Path) -> str:
    """Folders that exist are meant as they are spelled, and an extension in either case."""
    folder = next(parent for parent in path.parents if parent.is_dir())
    suffix = "" if "[" in path.suffix else path.suffix
    either = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in suffix)
    rest = str(path.relative_to(folder)).removesuffix(suffix)
    return os.path.join(glob.escape(str(folder)), rest + either)


def _open_folder(folder: Path) -> Dataset:
    listing = _listing(folder)
    dataset = _open([path for path in listing if _data_kind(path)], folder)
    others = [path for path in listing if not _data_kind(path)]
    if left := [path for path in others if not path.is_file() or "" in dataset.arrays]:
        _warn_of(left)
    files = {path.name: (dataset.places[0], path.name) for path in others if path not in left}
    return replace(dataset, files=files)


def _open(paths: list[Path], folder: Path | None = None) -> Dataset:
    kinds = {_data_kind(path): path for path in reversed(paths)}
    if None in kinds:
        raise ArgumentError(
            f"Cannot convert {kinds[None]}: shardwise reads Zarr, TIFF, netCDF, HDF5 and .npy."
        )
    if len(kinds) > 1:
        found = " and ".join(f"{kind} ({path})" for kind, path in kinds.items())
        raise ArgumentError(f"The source mixes {found}. Pick one kind with a glob such as '*.tif'.")
    warn_of_gap(paths)
    dataset = _read(next(iter(kinds)), [os.path.abspath(path) for path in paths])
    places = tuple(open_store(place, Access()) for place in ([folder] if folder else paths))
    return replace(dataset, places=places + dataset.places)


def _read(kind: str | None, paths: list[str]) -> Dataset:
    if kind == "TIFF":
        with needs_extra("tiff"):
            from shardwise.sources.tiff import open_tiff
        return open_tiff(paths)
    if kind == "netCDF":
        with needs_extra("xarray"):
            from shardwise.sources.netcdf.read_netcdf import read_netcdf
        return open_series(paths, read_netcdf)
    if kind == "HDF5":
        with needs_extra("hdf5"):
            from shardwise.sources.netcdf.read_hdf5 import read_hdf5
        return open_series(paths, read_hdf5)
    return open_npy(paths)


def _listed(sources: Sequence[Any]) -> list[Path]:
    if not sources or not all(isinstance(source, str | os.PathLike) for source in sources):
        raise ArgumentError("A list as the source needs one or more paths of files.")
    given = [Path(source).expanduser() for source in sources if not is_stray(os.fspath(source))]
    if missing := [path for path in given if not path.is_file()]:
        raise NotFoundError(f"There is no file {missing[0]}.")
    if (paths := _in_order(given)) != given:
        warnings.warn(
            f"The files are taken in natural order ({paths[0].name} first), not as listed.",
            stacklevel=2,
        )
    return paths


def _listing(folder: Path) -> list[Path]:
    return _in_order(folder.iterdir())


def _in_order(paths: Iterable[Path]) -> list[Path]:
    from natsort import natsorted, ns

    wanted = sorted(path for path in paths if not is_stray(path.name))
    return natsorted(wanted, alg=ns.PATH | ns.IGNORECASE)


def _data_kind(path: Path) -> str | None:
    return None if (kind := _kind(path)) == "ZIP" else kind


def _kind(path: Path) -> str | None:
    if path.is_dir():
        return None
    if (named := _kind_by_suffix(path)) or not path.is_file():
        return named
    with path.open("rb") as file:
        start = file.read(8)
    return next((kind for kind, marks in _SIGNATURES.items() if start.startswith(marks)), None)


def _kind_by_suffix(path: Path) -> str | None:
    return next((kind for kind, ends in _SUFFIXES.items() if path.suffix.lower() in ends), None)


def _warn_of(paths: list[Path]) -> None:
    names = ", ".join(map(str, paths[:5]))
    more = f" and {len(paths) - 5} more" if len(paths) > 5 else ""
    warnings.warn(f"Not converted or copied: {names}{more}.", stacklevel=2)
