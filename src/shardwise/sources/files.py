"""Sources that are not Zarr: one file, or the files of a folder, a glob or a list."""

import glob
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from shardwise.copying.dataset import Dataset
from shardwise.errors import ArgumentError, NotFoundError
from shardwise.format.documents import NODE_KEYS
from shardwise.nodes.documents import JOURNAL_KEY
from shardwise.sources import fingerprints
from shardwise.sources.corrections import Corrections
from shardwise.sources.formats import (
    FORMAT_NAMES,
    HDF5,
    NETCDF,
    Format,
    format_by_suffix,
    format_of,
    is_zip,
)
from shardwise.sources.image import UNNAMED, ImageFile, SourceImage, images_dataset
from shardwise.sources.name_order import warn_of_gap
from shardwise.sources.planes import yokogawa
from shardwise.sources.planes.assemble import assemble
from shardwise.sources.planes.pattern import Pattern, place_by_pattern
from shardwise.sources.planes.places import FilePlaces
from shardwise.sources.recalibrate import corrected
from shardwise.sources.stack import read_stack
from shardwise.stores import open_store
from shardwise.stores.base import Access
from shardwise.stores.strays import is_stray
from shardwise.text import first_of

_UNPACKERS = {".gz": "gunzip", ".bz2": "bunzip2", ".xz": "unxz", ".zst": "unzstd"}


def is_plain(source: str | os.PathLike[str]) -> bool:
    """Whether a local path means something other than Zarr."""
    path = Path(source).expanduser()
    if _is_zarr(path):
        return False
    if path.is_dir():
        files = (path / name for name in _names(path))
        return any(_is_records(f.name) or format_of(f) for f in files) or bool(_file_below(path))
    if path.exists():
        return not is_zip(path)
    means_files = glob.escape(str(path)) != str(path) or bool(format_by_suffix(path))
    return means_files and not any(map(Path.is_file, path.parents))


def open_files(source: Any, corrections: Corrections) -> Dataset:
    if isinstance(source, list | tuple):
        return _open(_listed_in_order(source), corrections)
    path = Path(source).expanduser()
    if path.is_dir() or (_is_records(path.name) and path.exists()):
        return _open_folder(path if path.is_dir() else path.parent, corrections)
    if path.exists():
        return _open([path], corrections)
    known, others = _known_and_others(_in_order(_matches(path)))
    if not known:
        raise ArgumentError(f"{source} matches no {FORMAT_NAMES} file.{_unpack_hint(others)}")
    _warn_of(others)
    return _open(known, corrections)


def open_by_pattern(source: Any, pattern: Pattern, corrections: Corrections) -> Dataset:
    """A pattern with slashes reaches that many folders deep."""
    folder = None
    if isinstance(source, list | tuple):
        given = _listed(source)
    elif (path := Path(source).expanduser()).is_dir():
        if _is_zarr(path):
            raise ArgumentError(f"A pattern places image files, and {path} is Zarr.")
        folder, given = Path(os.path.abspath(path)), _below(path, pattern.depth)
    else:
        given = [path] if path.exists() else _matches(path)
    paths = sorted(map(os.path.abspath, given))
    home = folder or Path(os.path.commonpath(list(map(os.path.dirname, paths))))
    places = place_by_pattern(pattern, paths, home, corrections.labels)
    taken = places.paths()
    data, notes = _known_and_others([Path(path) for path in paths if path not in taken])
    if data:
        warnings.warn(f"The pattern {pattern.text!r} leaves out {first_of(data, 5)}.", stacklevel=2)
    if any(_is_records(note.name) for note in notes):
        warnings.warn(
            f"With a pattern, the pixel sizes and positions in {yokogawa.RECORDS} are not used. "
            "A Yokogawa folder needs no pattern.",
            stacklevel=2,
        )
    dataset = _assembled(places, corrections)
    if folder:
        return _in_folder(dataset, folder, taken, notes)
    _warn_of(notes)
    return _read_from(dataset, sorted(taken))


def _open_folder(folder: Path, corrections: Corrections) -> Dataset:
    names = _names(folder)
    if not any(map(_is_records, names)):
        known, others = _known_and_others(_in_order(folder / name for name in names))
        if not known:
            raise ArgumentError(
                f"{folder} has files only in its subfolders, such as {_file_below(folder)}. Give "
                "one of those folders, a glob, or a pattern such as '{well}/{c}.tif'."
            )
        return _in_folder(_read(known, corrections), folder, known, others)
    folder = Path(os.path.abspath(folder))
    places = yokogawa.place_by_records(folder, names)
    rest = sorted(set(names) - set(map(os.path.basename, places.paths())))
    if unlisted := [name for name in rest if yokogawa.PLANE_NAME.search(name)]:
        warnings.warn(
            f"{yokogawa.RECORDS} in {folder} does not list {first_of(unlisted)}, so that is left "
            "out.",
            stacklevel=2,
        )
    notes = [folder / name for name in rest if not yokogawa.PLANE_NAME.search(name)]
    return _in_folder(_assembled(places, corrections), folder, places.paths(), notes)


def _open(paths: list[Path], corrections: Corrections) -> Dataset:
    return _read_from(_read(paths, corrections), paths)


def _read(paths: list[Path], corrections: Corrections) -> Dataset:
    kind, whole = _one_format(paths), [os.path.abspath(path) for path in paths]
    warn_of_gap(paths)
    if not kind.holds_images:
        joining = {"along": corrections.along} if kind in (NETCDF, HDF5) else {}
        return corrected(kind.load_reader()(whole, **joining), corrections, str(paths[0]))
    file = read_stack(whole, kind.load_reader(), bool(corrections.axes))
    dataset = images_dataset(list(map(corrections.applied, file.images)), file.attributes)
    return _read_from(dataset, sorted(set(file.members) - set(whole)))


def _assembled(places: FilePlaces, corrections: Corrections) -> Dataset:
    kind = _one_format([Path(min(places.paths()))])
    read = kind.load_reader()
    return assemble(places, read if kind.holds_images else partial(_as_planes, read), corrections)


def _as_planes(read: Callable[[list[str]], Dataset], path: str) -> ImageFile:
    """A file of one array, whose last axes are taken for y and x."""
    levels = [node.cells for node in read([path]).arrays.values()]
    if len(levels) != 1 or len(levels[0].shape) < 2:
        raise ArgumentError(f"A pattern places images, and {path} is not one array of planes.")
    return ImageFile([SourceImage(path, levels, [*UNNAMED * (len(levels[0].shape) - 2), "y", "x"])])


def _one_format(paths: list[Path]) -> Format:
    kinds: dict[Format, Path] = {}
    for path in paths:
        if (kind := format_of(path)) is None:
            reads = f"shardwise reads Zarr, {FORMAT_NAMES}"
            raise ArgumentError(f"Cannot convert {path}: {reads}.{_unpack_hint([path])}")
        kinds.setdefault(kind, path)
    if len(kinds) > 1:
        found = " and ".join(f"{kind.name} ({path})" for kind, path in kinds.items())
        raise ArgumentError(f"The source mixes {found}. Pick one kind with a glob such as '*.tif'.")
    return next(iter(kinds))


def _unpack_hint(paths: list[Path]) -> str:
    for path in paths:
        if command := _UNPACKERS.get(path.suffix.lower()):
            return f" {path.name} is compressed: unpack it first, with {command}."
    return ""


def _read_from(dataset: Dataset, paths: Iterable[str | Path]) -> Dataset:
    places = tuple(open_store(path, Access()) for path in paths)
    return replace(dataset, places=places + dataset.places)


def _in_folder(
    dataset: Dataset, folder: Path, read: Collection[str | Path], others: list[Path]
) -> Dataset:
    """The folder's `others` are copied along, where the target has room for them."""
    dataset, nodes = _read_from(dataset, [folder]), {*dataset.arrays, *dataset.groups}
    has_room = "" not in dataset.arrays
    notes = {p for p in others if has_room and p.parent == folder and p.name not in nodes}
    notes = set(filter(Path.is_file, notes))
    _warn_of([path for path in others if path not in notes])
    files = {path.name: (dataset.places[0], path.name) for path in sorted(notes)}
    return replace(dataset, files=files, fingerprint=partial(fingerprints.of_files, read))


def _matches(path: Path) -> list[Path]:
    """Folders that exist are meant as they are spelled, and an extension in either case."""
    folder = next(parent for parent in path.parents if parent.is_dir())
    suffix = "" if "[" in path.suffix else path.suffix
    either = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in suffix)
    rest = str(path.relative_to(folder)).removesuffix(suffix)
    found = glob.glob(os.path.join(glob.escape(str(folder)), rest + either), recursive=True)
    if not (matches := [Path(match) for match in found if not is_stray(match)]):
        hint = " Give the folder, and the pattern by itself." * ("{" in path.name)
        raise NotFoundError(f"No file matches {path}.{hint}")
    return matches


def _listed(sources: Sequence[Any]) -> list[Path]:
    are_paths = all(isinstance(source, str | os.PathLike) for source in sources)
    given = [Path(s).expanduser() for s in sources if are_paths and not is_stray(os.fspath(s))]
    if not given:
        raise ArgumentError("A list as the source needs one or more paths of files.")
    if missing := [path for path in given if not path.is_file()]:
        raise NotFoundError(f"There is no file {missing[0]}.")
    return given


def _listed_in_order(sources: Sequence[Any]) -> list[Path]:
    if (paths := _in_order(given := _listed(sources))) != given:
        warnings.warn(
            f"The files are taken in natural order ({paths[0].name} first), not as listed.",
            stacklevel=2,
        )
    return paths


def _below(folder: Path, depth: int) -> list[Path]:
    """What lies at most `depth` names below a folder, but for the folders on the way."""
    found = []
    for path in (folder / name for name in _names(folder)):
        found += _below(path, depth - 1) if depth > 1 and path.is_dir() else [path]
    return found


def _file_below(folder: Path) -> Path | None:
    """A file that could be converted, from a short look into the subfolders."""
    below = (path for depth in ("*/*", "*/*/*") for path in islice(folder.glob(depth), 100))
    return next((path for path in below if format_by_suffix(path) and path.is_file()), None)


def _names(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if not is_stray(name)]


def _in_order(paths: Iterable[Path]) -> list[Path]:
    from natsort import natsorted, ns

    return natsorted(sorted(paths), alg=ns.PATH | ns.IGNORECASE)


def _known_and_others(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """Those that have one of the formats, and the rest."""
    known = {path for path in paths if format_of(path)}
    return [path for path in paths if path in known], [path for path in paths if path not in known]


def _is_zarr(folder: Path) -> bool:
    return any((folder / key).exists() for key in (*NODE_KEYS, JOURNAL_KEY))


def _is_records(name: str) -> bool:
    return name.lower() == yokogawa.RECORDS.lower()


def _warn_of(paths: list[Path]) -> None:
    if paths:
        warnings.warn(f"Not converted or copied: {first_of(paths, 5)}.", stacklevel=2)
