"""Sources that are not Zarr: one file, or the files of a folder, a glob or a list."""

import glob
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardwise.copying.dataset import Dataset
from shardwise.errors import ArgumentError, NotFoundError
from shardwise.format.documents import NODE_KEYS
from shardwise.nodes.documents import JOURNAL_KEY
from shardwise.sources.formats import FORMAT_NAMES, Format, format_by_suffix, format_of, is_zip
from shardwise.sources.image import images_dataset, without_single_axes
from shardwise.sources.name_order import warn_of_gap
from shardwise.sources.stack import read_stack
from shardwise.stores import open_store
from shardwise.stores.base import Access
from shardwise.stores.strays import is_stray


def is_plain(source: str | os.PathLike[str]) -> bool:
    """Whether a local path means something other than Zarr."""
    path = Path(source).expanduser()
    if path.is_dir():
        is_zarr = any((path / key).exists() for key in (*NODE_KEYS, JOURNAL_KEY))
        return not is_zarr and any(
            format_of(file) for file in path.iterdir() if not is_stray(file.name)
        )
    if path.exists():
        return not is_zip(path)
    return glob.escape(str(path)) != str(path) and not any(map(Path.is_file, path.parents))


def names_a_data_file(url: str) -> bool:
    return format_by_suffix(Path(url)) is not None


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
    if others := [match for match in matches if not format_of(match)]:
        if len(others) == len(matches):
            raise ArgumentError(f"{source} matches no {FORMAT_NAMES} file.")
        _warn_of(others)
    return _open([match for match in matches if format_of(match)])


def _pattern(path: Path) -> str:
    """Folders that exist are meant as they are spelled, and an extension in either case."""
    folder = next(parent for parent in path.parents if parent.is_dir())
    suffix = "" if "[" in path.suffix else path.suffix
    either = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in suffix)
    rest = str(path.relative_to(folder)).removesuffix(suffix)
    return os.path.join(glob.escape(str(folder)), rest + either)


def _open_folder(folder: Path) -> Dataset:
    listing = _listing(folder)
    dataset = _open([path for path in listing if format_of(path)], folder)
    others = [path for path in listing if not format_of(path)]
    if left := [path for path in others if not path.is_file() or "" in dataset.arrays]:
        _warn_of(left)
    files = {path.name: (dataset.places[0], path.name) for path in others if path not in left}
    return replace(dataset, files=files)


def _open(paths: list[Path], folder: Path | None = None) -> Dataset:
    kinds: dict[Format, Path] = {}
    for path in paths:
        if (kind := format_of(path)) is None:
            raise ArgumentError(f"Cannot convert {path}: shardwise reads Zarr, {FORMAT_NAMES}.")
        kinds.setdefault(kind, path)
    if len(kinds) > 1:
        found = " and ".join(f"{kind.name} ({path})" for kind, path in kinds.items())
        raise ArgumentError(f"The source mixes {found}. Pick one kind with a glob such as '*.tif'.")
    warn_of_gap(paths)
    dataset = _read(next(iter(kinds)), [os.path.abspath(path) for path in paths])
    places = tuple(open_store(place, Access()) for place in ([folder] if folder else paths))
    return replace(dataset, places=places + dataset.places)


def _read(kind: Format, paths: list[str]) -> Dataset:
    if not kind.holds_images:
        dataset: Dataset = kind.load_reader()(paths)
        return dataset
    file = read_stack(paths, kind.load_reader())
    dataset = images_dataset(list(map(without_single_axes, file.images)), file.attributes)
    others = sorted(set(file.members) - set(paths))
    return replace(dataset, places=tuple(open_store(path, Access()) for path in others))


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


def _warn_of(paths: list[Path]) -> None:
    names = ", ".join(map(str, paths[:5]))
    more = f" and {len(paths) - 5} more" if len(paths) > 5 else ""
    warnings.warn(f"Not converted or copied: {names}{more}.", stacklevel=2)
