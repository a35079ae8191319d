"""TIFF, OME-TIFF and ImageJ files become OME-Zarr images."""

import math
import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from posixpath import join
from typing import Any

import numpy as np
import tifffile

from shardwise.copying.dataset import ArrayNode, Dataset
from shardwise.errors import ArgumentError, CorruptDataError, MetadataError
from shardwise.format import ome
from shardwise.format.documents import Document
from shardwise.hierarchy.upgrade_ome import whole_window
from shardwise.sources.name_order import warn_of_several_series
from shardwise.sources.raw_array import check_size
from shardwise.sources.tiff.damage import strictly
from shardwise.sources.tiff.metadata import Calibration, calibration_of, description_of
from shardwise.sources.tiff.pages import Page, Planes, pages_of
from shardwise.stores import open_store
from shardwise.stores.base import Access

# tifffile's letters, where S is the samples of a pixel, such as red, green and blue.
_NAMES = {"T": "t", "C": "c", "S": "c", "Z": "z"}
_UNNAMED = "QI"


@dataclass(frozen=True)
class _Series:
    path: str
    levels: list[Planes]
    letters: str  # tifffile's names of the axes before y and x.
    calibration: Calibration
    name: str
    is_thumbnail: bool


def open_tiff(paths: list[str]) -> Dataset:
    """Several files are stacked along a new axis, unless OME-XML already joins them."""
    found, description = _read_file(paths[0])
    read = {page.path for series in found for page in series.levels[0].pages}
    if not read.issuperset(map(os.path.realpath, paths)):
        files = [found, *(_read_file(path)[0] for path in paths[1:])]
        found = [_stacked(list(map(_only, files)))]
        warn_of_several_series(list(map(Path, paths)))
        if more := [file[0].path for file in files if len(file) > 1 or len(file[0].levels) > 1]:
            warnings.warn(
                f"Thumbnails and coarser levels, as in {more[0]}, are left out of the stack.",
                stacklevel=2,
            )
    arrays: dict[str, ArrayNode] = {}
    groups: dict[str, Document] = {}
    for number, series in enumerate(found):
        path = str(number) if len(found) > 1 else ""
        groups[path], levels = _image(series)
        arrays |= {join(path, str(n)): level for n, level in enumerate(levels)}
    if len(found) > 1:
        groups["OME"] = {"ome": {"version": ome.VERSION, "series": list(groups)}}
        groups[""] = {"ome": {"version": ome.VERSION, "bioformats2raw.layout": 3}}
    groups[""] |= {"tiff": description} if description else {}
    places = tuple(open_store(path, Access()) for path in sorted(read - set(paths)))
    return Dataset(arrays, dict(sorted(groups.items())), places=places)


def _read_file(path: str) -> tuple[list[_Series], Document]:
    with strictly(path), tifffile.TiffFile(path) as file:
        # A file that ends within a page's list of tags can pass for one that has no more pages.
        check_size(path, (file.pages.next_page_offset or 0) + file.tiff.offsetsize)
        found = []
        for number, series in enumerate(file.series):
            planes, letters = _planes(series, path)
            coarser = [_planes(level, path)[0] for level in series.levels[1:]]
            calibration = calibration_of(file, number)
            levels, is_small = [planes, *coarser], series.keyframe.is_reduced
            found.append(_Series(path, levels, letters, calibration, series.name, is_small))
        if not found:
            raise CorruptDataError(f"{path} holds no image. It may be cut short.")
        # tifffile's own writer starts a series for each plane that is appended.
        is_appended = file.is_shaped and not any(series.name for series in found)
        if is_appended and len(found) > 1 and len(set(map(_summary, found))) == 1:
            found = [_stacked(found)]
        return found, description_of(file)


def _planes(series: Any, path: str) -> tuple[Planes, str]:
    """Without the axes of length 1."""
    pages = pages_of(series)
    separate, depth, length, width, samples = series.keyframe.shaped
    axes = [(letter, n) for letter, n in zip(series.axes, series.shape, strict=True) if n != 1]
    for n in (samples, width, length):
        if n != 1 and (not axes or axes.pop()[1] != n):
            raise MetadataError(f"{path}: the shape {series.shape} is no stack of its pages.")
    axes += [("S", samples)] if samples > 1 else []
    table = np.moveaxis(np.indices((len(pages), separate, depth, samples), np.int64), 0, -1)
    if table.size != 4 * math.prod(n for _, n in axes):
        raise CorruptDataError(f"{path}: {len(pages)} pages do not fill the shape {series.shape}.")
    table = table.reshape(*(n for _, n in axes), 4)
    planes = Planes(pages, table, (length, width), series.keyframe.dtype)
    return planes, "".join(letter for letter, _ in axes)


def _only(found: list[_Series]) -> _Series:
    found = [series for series in found if not series.is_thumbnail] or found
    first = found[0]
    if len(found) > 1:
        raise ArgumentError(
            f"Cannot stack {first.path} with other files, since it holds {len(found)} images. "
            "Convert it by itself."
        )
    if any(page.path != os.path.realpath(first.path) for page in first.levels[0].pages):
        raise ArgumentError(
            f"Cannot stack {first.path} with other files, since it is part of an OME-TIFF set "
            "that does not have them all. Convert it by itself, which takes in its whole set."
        )
    return first


def _stacked(stack: list[_Series]) -> _Series:
    first, pages, tables = stack[0], list[Page](), []
    for series in stack:
        if _summary(series) != _summary(first):
            raise ArgumentError(
                f"Cannot stack {series.path}, which is {_summary(series)}, "
                f"with {first.path}, which is {_summary(first)}."
            )
        tables.append(series.levels[0].table + np.array([len(pages), 0, 0, 0]))
        pages += series.levels[0].pages
    if odd := [s.path for s in stack if s.calibration.steps != first.calibration.steps]:
        warnings.warn(
            f"{odd[0]} has another pixel size; that of {first.path} is kept.", stacklevel=2
        )
    planes = replace(first.levels[0], pages=pages, table=np.stack(tables))
    return replace(first, levels=[planes], letters="Q" + first.letters, name="")


def _summary(series: _Series) -> str:
    return f"{series.levels[0].shape} {series.levels[0].dtype} with axes {series.letters}YX"


def _image(series: _Series) -> tuple[Document, list[ArrayNode]]:
    if (names := _axis_names(series)) is None:
        letters = f"{series.letters}YX"
        warnings.warn(
            f"{series.path}: OME-Zarr has no room for the axes {letters}, so they are kept in a "
            "plain array.",
            stacklevel=2,
        )
        return {}, [ArrayNode(level, attributes={"axes": letters}) for level in series.levels]
    levels = [_in_ome_order(level, names) for level in series.levels]
    order = [name for name in ome.AXIS_ORDER if name in (*names, "y", "x")]
    sizes, units = zip(*(series.calibration.steps.get(n, (1.0, None)) for n in order), strict=True)
    placed = [
        ome.Level("0", sizes, (0.0,) * len(order)).coarsened(
            str(number), list(map(ome.shrinkage, levels[0].shape, level.shape))
        )
        for number, level in enumerate(levels)
    ]
    keys = ome.dump_image(ome.Image(tuple(map(ome.new_axis, order, units)), tuple(placed)))
    keys["multiscales"][0] |= {"name": series.name} if series.name else {}
    channels = series.calibration.channels
    if len(channels) == (levels[0].shape[order.index("c")] if "c" in order else 1):
        window = {"window": whole_window({}, levels[0].dtype), "active": True}
        keys["omero"] = {"channels": [channel | window for channel in channels]}
    return {"ome": keys}, [ArrayNode(level, dimension_names=tuple(order)) for level in levels]


def _axis_names(series: _Series) -> list[str] | None:
    """Axes that the file does not name become z, then t, then c, as far as those are free."""
    known = [_NAMES.get(letter) for letter in series.letters]
    free = [name for name in "ztc" if name not in known][: known.count(None)]
    if len(free) < known.count(None) or max(map(known.count, "tz")) > 1:
        return None
    guesses = iter(sorted(free, key=ome.AXIS_ORDER.index))
    names = [name or next(guesses) for name in known]
    for letter, name in zip(series.letters, names, strict=True):
        if letter not in (*_NAMES, *_UNNAMED):
            meaning = tifffile.TIFF.AXES_NAMES.get(letter, letter)
            warnings.warn(f"{series.path}: its {meaning} axis becomes {name}.", stacklevel=2)
    return names


def _in_ome_order(planes: Planes, names: list[str]) -> Planes:
    """Channels and the samples of each become one axis."""
    groups = [[n for n, name in enumerate(names) if name == wanted] for wanted in ome.AXIS_ORDER]
    shape = [math.prod(planes.shape[axis] for axis in group) for group in groups if group]
    table = planes.table.transpose(*(axis for group in groups for axis in group), -1)
    return replace(planes, table=table.reshape(*shape, 4))
